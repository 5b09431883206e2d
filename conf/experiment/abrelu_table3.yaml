# @package _global_
# Dubey and Chakraborty, Table III: ARP at 1 for the thirteen descriptors.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
ks: [1]
