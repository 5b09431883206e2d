# @package _global_
# Does AB-ReLU make a better descriptor in a network that was trained on faces?
defaults:
  - override /backbone: mobilefacenet

command: retrieve
descriptors: [conv2R, conv2AR, conv2AR2, conv2AR5, embedding, conv2AR_embedding]
