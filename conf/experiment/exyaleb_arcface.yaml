# @package _global_
# Does fine-tuning on some of ExYaleB's identities improve retrieval of the others?
defaults:
  - override /dataset: exyaleb
  - override /backbone: mobilefacenet
  - override /head: arcface
  - override /sampler: balanced
  - override /augment: flip

command: train
split:
  held_out: 0.3
trainer:
  max_epochs: 5
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
