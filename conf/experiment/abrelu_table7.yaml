# @package _global_
# Dubey and Chakraborty, Table VII: F-score at 10 for the thirteen descriptors.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
ks: [10]
