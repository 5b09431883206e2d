# @package _global_
# ReLU or AB-ReLU, softmax or RBF? A small sweep on generated faces that ends in a report.
defaults:
  - smoke
  - _self_

command: train
trainer:
  max_epochs: 6
  precision: 32-true  # bfloat16 is no faster for so small a network
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      activation: relu,ab_relu
      head: softmax,rbf
      seed: 0,1,2,3
