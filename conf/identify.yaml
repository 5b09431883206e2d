# Score 1:N identification of probes against a gallery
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

command: identify
optimized_metric: rank_1
include_trained: false  # score a checkpoint on its own training images too

split:  # for a data set that defines no gallery and probes
  gallery: 1  # the enrolled images of each identity; the rest are probes
  held_out: 0.0  # the fraction of identities that are not enrolled; above 0 is an open set
  seed: null  # default: seed
descriptors: [embedding]
ks: [1, 5, 10, 20]
false_accept_rates: null  # the FPIRs at which to report TPIR; default: [0.01, 0.1] in an open set
gpu_ranking: false  # compute distances and ranks on the GPU; see docs/gpu.md
