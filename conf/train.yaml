# Fine-tune; validation error and retrieval scores each epoch
# With no arguments this is the AB-ReLU paper's recipe: VGGFace, AB-ReLU, softmax and SGDM.
defaults:
  - shared/run
  - shared/dataset
  - shared/model
  - shared/question
  - _self_
  - dataset: att  # or a list, for their union; datasets.NAME.KEY then sets one member's KEY
  - crop: null
  - illumination: null
  - augment: none
  - backbone: null  # default: the checkpoint's, or vggface
  - activation: null  # default: the checkpoint's; ab_relu for a VGG, else native
  - head: null  # default: the checkpoint's, or softmax
  - module: null  # default: FaceModule, or a subclass with your own compute_loss
  - optimizer: sgdm
  - scheduler: constant
  - sampler: shuffle
  - callbacks: null
  - logger: wandb
  - experiment: null

command: train
optimized_metric: null  # what the job returns to a sweeper; default: val_error

backbone:
  freeze_until: null  # the last module that is not trained
  batch_norm: null  # default: the checkpoint's; frozen for a pretrained network, else train
head: {}  # head.init is class_means or random; default: the head's own
module: {}
dropout: null  # the backbone's; default: on, but off with the RBF head
optimizer:
  lr: null  # default: the backbone's own
  head_lr: null  # default: the same
  layer_decay: null  # each backbone layer's learning rate over the next one's
  no_decay: []  # any of norm, bias and activation
callbacks: {}

split:
  train: 0.5  # images per identity, their fraction, or all
  held_out: 0.0  # the fraction of identities never trained on
  seed: null  # default: seed. Fix it to repeat on one split
  folds: null  # for k-fold, in place of train
  fold: null  # the index of the validation fold, from 0
  test: null  # the fraction of images to lock as a test set, whatever the seed
  validate_on: null  # test scores that set in place of the validation images
batch_size: 16  # over all devices
workers: null  # default: none on a CPU, up to 8 beside a GPU
ks: [1, 5, 10]
distance: cosine
pairs: []  # lists to verify on at each validation, such as [lfw.bin,cfp_fp.bin]

# For speed on a GPU; see docs/gpu.md
compile: false  # run the step through torch.compile: true, or auto for long jobs and sweeps
preload: false  # keep the inputs on the device if they fit
gpu_ranking: false  # compute the retrieval scores there
spread_gpus: false  # give each parallel job of a sweep the least used GPU

trainer:  # any argument of Lightning's Trainer
  max_epochs: 100
  accelerator: auto
  devices: 1
  precision: auto  # bf16-mixed where bfloat16 is faster, else 32-true
  num_sanity_val_steps: -1  # all of the validation set, which is logged as epoch 0
  log_every_n_steps: 10
  enable_progress_bar: null  # default: in a terminal or a notebook
  enable_model_summary: false
checkpoints:
  keep: true  # false deletes them once the job has its results
  every_seconds: 300
  monitor: null  # the metric that selects best.ckpt; default: val_error
  mode: null  # min or max; default: that metric's direction
