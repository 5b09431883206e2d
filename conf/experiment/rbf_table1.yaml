# @package _global_
# Arora, Vishwakarma and Garg, Table 1 and Figures 5 and 6: error against PCA dimensions.
command: classify
dataset:
  duplicates: keep  # as the paper did
split:
  train: 5
pipelines: [pca_nn, pca_rbf]
dimensions: [50, 55, 60, 65, 70, 75, 80, 85, 90, 95, 100, 105, 110]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: att,yale
