# @package _global_
# Dubey and Chakraborty, Table VIII: ANMRR for the thirteen descriptors.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
ks: [10]
