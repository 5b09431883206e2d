# Score descriptors by an evaluation protocol of your own
defaults:
  - shared/run
  - shared/dataset
  - shared/inference
  - shared/question
  - shared/subsets
  - _self_
  - protocol: null  # a file in your --config-dir; see docs/extending.md
  - dataset: att
  - crop: null
  - illumination: null
  - backbone: null  # default: the checkpoint's, or mobilefacenet
  - activation: null  # default: as the weights were trained
  - logger: wandb
  - experiment: null

command: evaluate
optimized_metric: null  # default: the protocol's headline metric
include_trained: false  # score a checkpoint on its own training images too

protocol: {}
descriptors: [embedding]
