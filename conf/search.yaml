# Look up query=PATH in gallery=FILE
defaults:
  - shared/run
  - _self_
  - logger: wandb

command: search
gallery: null
query: null  # a photo, or a directory of photos
person: null  # instead of query: a name, whose photos are listed
k: 5  # the number of matches listed; it does not change the identification
threshold: null  # default: the gallery's own
backbone:
  weights: null  # the path of the gallery's pretrained weights, if they have moved
device: auto
