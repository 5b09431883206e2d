# @package _global_
# For the commands that run a model. A checkpoint provides the backbone, activation, crop and
# illumination.
checkpoint: null
backbone:
  weights: null  # a file; default: the backbone's own, downloaded on first use
  channels_last: null  # the faster memory format; default: true if the network supports it
activation: {}
crop:
  method: null  # default: yunet if the backbone needs alignment, else the data set's choice
  choose: null  # which of several faces; default: central
  refine: null  # whether to refine YuNet's landmarks; default: the stored model's, or true
  detection_size: null  # the longest image side for the first detection pass; default: 1280
illumination: {}
