# @package _global_
# Retrieval under ExYaleB's lighting, with no network: Tan-Triggs pixels by cosine.
defaults:
  - override /dataset: exyaleb
  - override /illumination: tan_triggs

command: retrieve
descriptors: [pixels]
