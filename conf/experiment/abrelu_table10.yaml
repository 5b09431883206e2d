# @package _global_
# Dubey and Chakraborty, Table X: ARP at 10 by activation at layer 35.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
descriptors: [35_sigmoid, 35R, 35_leaky_relu, 35_frelu, 35AR]
ks: [10]
