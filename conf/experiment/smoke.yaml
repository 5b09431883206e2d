# @package _global_
# A complete training job in seconds, with no download.
defaults:
  - override /dataset: synthetic
  - override /backbone: vgg_mini

command: train
trainer:
  max_epochs: 12
  precision: 32-true
