# @package _global_
# Fine-tunes MobileFaceNet's last three blocks, and scores retrieval of held-out identities.
defaults:
  - override /backbone: mobilefacenet
  - override /head: arcface
  - override /sampler: balanced

command: train
backbone:
  freeze_until: block12
split:
  held_out: 0.3
trainer:
  max_epochs: 5
  check_val_every_n_epoch: 5
checkpoints:
  keep: false
