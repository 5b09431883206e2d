# @package _global_
# The recipe of InsightFace's arcface_torch, with the activation as the swept setting. Set
# dataset.root, and pairs=[lfw.bin,cfp_fp.bin,agedb_30.bin] with their paths.
defaults:
  - override /dataset: recordio
  - override /backbone: iresnet
  - override /head: arcface_torch
  - override /augment: flip
  - override /scheduler: polynomial

command: train
backbone:
  depth: 50
  float32_fc: true
head:  # also for another margin head
  scale: 64.0
  init_std: 0.01
batch_size: 128
sampler:
  drop_last: true
callbacks:
  clip_backbone:
    _target_: faceprobe.training.clipping.BackboneGradientClipping
    max_norm: 5.0
optimizer:
  lr: 0.02  # 0.1 for a batch of 1,024
  momentum: 0.9
  weight_decay: 5.0e-4
trainer:
  max_epochs: 20
  num_sanity_val_steps: 0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      activation: native,relu,ab_relu
