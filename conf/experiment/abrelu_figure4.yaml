# @package _global_
# Dubey and Chakraborty, Figure 4: validation error with ReLU and with AB-ReLU at every site.
command: train
dataset:
  duplicates: keep  # as the paper did
checkpoints:
  keep: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      activation: relu,ab_relu
      seed: 0,1,2
