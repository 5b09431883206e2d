# @package _global_
# For the commands that run a model without training it.
defaults: [model, _self_]

mirror: null  # add the horizontally flipped image's features; default: each descriptor's setting
precision: float32  # or bfloat16
device: auto
