# @package _global_
# The experiment that the RBF paper lacks: does a learned spread beat a fixed one?
command: classify
dataset:
  duplicates: keep  # as the paper did
split:
  train: 5
pipelines: [pca_rbf]
spreads: [variance, dmax, haykin, per_dimension, loo, fixed]
sigmas: [1, 10, 100, 1000]  # pixel values range from 0 to 1
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: att,yale
