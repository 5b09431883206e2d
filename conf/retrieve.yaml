# Score descriptors and distances on a data set
defaults:
  - shared/run
  - shared/dataset
  - shared/inference
  - shared/question
  - _self_
  - dataset: att
  - crop: null
  - illumination: null
  - backbone: null  # default: the checkpoint's, or vggface
  - activation: null  # default: as the weights were trained
  - logger: wandb
  - experiment: null

command: retrieve
optimized_metric: map
include_trained: false  # score a checkpoint on its own training images too

descriptors: null  # default: the paper's thirteen for a pretrained VGG, else embedding
distances: null  # default: each descriptor's own
scored_split: null  # of a predefined split: train, val, test or all; default: test, else val
ks: [1, 5, 10]
gpu_ranking: false  # compute distances and ranks on the GPU; see docs/gpu.md
signals: false  # also draw the activations, and one face's signals at layer 35
