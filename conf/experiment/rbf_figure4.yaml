# @package _global_
# Arora, Vishwakarma and Garg, Figure 4: error against the number of training images.
command: classify
dataset:
  duplicates: keep  # as the paper did
split:
  train: 5
pipelines: [pca_rbf]
training_images: [1, 2, 3, 4, 5, 6, 7, 8, 9]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: att,yale
