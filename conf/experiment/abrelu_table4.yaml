# @package _global_
# Dubey and Chakraborty, Table IV: ARP at 5 for the thirteen descriptors.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
ks: [5]
