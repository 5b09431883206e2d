# Score 1:1 verification on a list of pairs
defaults:
  - shared/run
  - shared/dataset
  - shared/inference
  - shared/question
  - shared/subsets
  - _self_
  - dataset: lfw
  - crop: null
  - illumination: null
  - backbone: null  # default: the checkpoint's, or mobilefacenet
  - activation: null  # default: as the weights were trained
  - logger: wandb
  - experiment: null

command: verify
optimized_metric: null  # default: accuracy; for IJB, true_accepts_at_0.0001
include_trained: false  # score a checkpoint on its own training images too

pairs: null  # one or more pair lists, such as [lfw,cfp,agedb_30.bin]; default: the data set's own
descriptors: [embedding]
false_accept_rates: null  # default: [0.01, 0.001]; for IJB, each power of ten from 1e-6 to 0.1
gpu_ranking: false  # compute distances on the GPU; see docs/gpu.md
