# Show a data set's contents, and which files were excluded and why
defaults:
  - shared/run
  - shared/dataset
  - shared/model
  - _self_
  - dataset: att
  - crop: null
  - illumination: null
  - backbone: null  # shows the crops that this backbone would get
  - logger: wandb

command: inspect
