# @package _global_
# Dubey and Chakraborty, Tables III to VIII and X in one job.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
descriptors: [35R, 35AR, 35AR2, 35AR5, 33R, 33AR, 33AR2, 33AR5, 33AR_35, 33+35AR, 30R, 30AR,
  30AR_35, 35_sigmoid, 35_leaky_relu, 35_frelu]
