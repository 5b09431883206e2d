# @package _global_
# Trains only fc6, fc7 and the head, on five images per identity as the RBF paper does.
defaults:
  - override /backbone: vgg16_imagenet
  - override /activation: relu

command: train
backbone:
  freeze_until: pool5
split:
  train: 5
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 12
  num_sanity_val_steps: 0
checkpoints:
  keep: false
