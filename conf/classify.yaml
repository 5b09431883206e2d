# Score feature and classifier pipelines over repeated splits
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

command: classify
optimized_metric: error
include_trained: false  # score a checkpoint on its own training images too

pipelines: null  # default: deep_rbf and deep_nn if a model is selected, else the paper's six
repeats: 20
split:
  train: 0.5  # the number or the fraction of images per identity
  held_out: 0.0  # the fraction of identities that act as impostors
  seed: null  # default: seed
  folds: null  # for k-fold, instead of train: each repeat then tests every fold
  fold: null  # tests only this fold, indexed from 0
false_accept_rate: null  # lets RBF pipelines answer "unknown"

# Every combination of these lists is tried, on the same splits.
training_images: null  # several values of split.train
dimensions: [80]
dct_fractions: [0.85]
spreads: [variance]
sigmas: []  # for the spread `fixed`
centres: [all]
centres_per_class: 3
