# @package _global_
# Dubey and Chakraborty, Table VI: ARR at 10 for the thirteen descriptors.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
ks: [10]
