# @package _global_
dataset:
  root: null  # default: <data_dir>/<dataset>
  min_images: null  # identities with fewer images are excluded; default: 1
  duplicates: null  # drop, the default, or keep
  cropped: null  # whether an image with no detected face is used whole; default: inferred
  find_named_face: null  # whether recognition selects the labeled face in a group photo; default: true
  person_level: null  # the depth under the root of the identities' directories; default: inferred
  people: null  # or the directories under the root whose subdirectories are identities
