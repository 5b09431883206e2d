name: balanced
images_per_person: 4
