# Write a data set as InsightFace's .rec, or a list of pairs as its .bin
defaults:
  - shared/run
  - shared/dataset
  - _self_
  - dataset: lfw
  - crop: null
  - logger: wandb

command: pack
file: null  # required: DIR/train.rec or NAME.bin
overwrite: false  # replace that file and its sidecar files if they exist

image_size: 112
image_format: jpeg  # or png, which is lossless
jpeg_quality: null  # default: 95, and an uncropped JPEG of image_size is copied unchanged
crop:
  method: null  # default: yunet for image files; none for RecordIO, WebDataset and a Dataset
  choose: null  # which of several faces; default: central
  refine: null  # whether to refine YuNet's landmarks; default: true
  detection_size: null  # the longest image side for the first detection pass; default: 1280

pairs: null  # for a .bin: the pair list; default: the data set's own
disjoint_from: []  # for a .rec: pair lists whose identities are excluded, by name
splits: [train]  # for a .rec: which predefined splits to pack, if the data set has them
