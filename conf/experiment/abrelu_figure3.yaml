# @package _global_
# Dubey and Chakraborty, Figures 1 to 3: the activations, and one face's signals at layer 35.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
descriptors: [35R, 35AR, 35AR2, 35AR5]
signals: true
