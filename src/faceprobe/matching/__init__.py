"""Numerical code for comparing feature vectors and scoring the comparisons.

It covers distances, nearest-neighbor search, retrieval metrics, ROC thresholds, PCA, the discrete
cosine transform and the radial basis function (RBF) network.
"""
