# @package _global_
# Dubey and Chakraborty, Table IX: ARP at 10 by distance.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
descriptors: [35R, 35AR]
distances: [euclidean, cosine, l1, d1, chi_square, emd]
ks: [10]
