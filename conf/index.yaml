# Keep gallery=FILE up to date with a photo directory
# An existing gallery provides the model, descriptor, crop and illumination.
defaults:
  - shared/run
  - shared/dataset
  - shared/inference
  - _self_
  - dataset: folder
  - crop: null
  - illumination: null
  - backbone: null  # default: the checkpoint's, or mobilefacenet
  - activation: null
  - descriptor: null  # default: embedding
  - logger: wandb

command: index
gallery: null
forget: null  # a directory whose photos are removed from the gallery
named: null  # whether subdirectories are identities; default: the gallery's, or true
false_accept_rate: null  # per search; default: the gallery's, or 0.01
