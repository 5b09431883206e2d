# @package _global_
# Arora, Vishwakarma and Garg, Figure 3: error against the fraction of DCT coefficients kept.
command: classify
dataset:
  duplicates: keep  # as the paper did
split:
  train: 5
pipelines: [dct_rbf]
dct_fractions: [0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: att,yale
