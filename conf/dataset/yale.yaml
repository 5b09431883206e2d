# Belhumeur, Hespanha and Kriegman 1997; for research use.
name: yale
pattern: '(?P<identity>subject\d+)\.(?P<photo>[a-z]+)(\.{image})?'
cropped: true  # one face fills every image, so a missed detection excludes none
paper_counts: [165, 15]
obtain: Unpack http://vision.ucsd.edu/datasets/yale_face_dataset_original/yalefaces.zip there.
