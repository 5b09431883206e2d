name: synthetic
layout: synthetic
cropped: true
synthetic:
  people: 20
  images_per_person: 16
  seed: 0
