# @package _global_
# Arora, Vishwakarma and Garg, Table 2: the six pipelines.
command: classify
dataset:
  duplicates: keep  # as the paper did
split:
  train: 5
pipelines: [dct_rbf, pixels_rbf, pca_nn, pca_rbf, pca_dct_rbf, pca_dct_nn]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: att,yale
