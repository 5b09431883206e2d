# @package _global_
# ReLU against AB-ReLU and softmax against RBF, training only fc6, fc7 and the head.
defaults:
  - override /backbone: vgg16_imagenet

command: train
backbone:
  freeze_until: pool5
trainer:
  max_epochs: 12
checkpoints:
  keep: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      head: softmax,rbf
      activation: relu,ab_relu
