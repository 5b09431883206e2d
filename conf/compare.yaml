# Tune methods alike, then test their difference on fresh seeds
# It takes the settings of train. Comma-separated values name the methods.
defaults:
  - train
  - _self_

command: compare

tuning:
  trial_count: null  # for each method; default: two learning rates per decade, times the other values
  seed_count: 2  # for each trial
  space: {}  # further settings, or your own learning rates: tuning.space.head.margin=0.2,0.4
  rate_key: optimizer.lr  # the setting that is the learning rate
  max_extensions: 3  # trials added while a method's best learning rate is at the edge of the range
max_seeds: 32
margin: 0.5  # the largest difference of no interest, in percentage points

hydra:
  mode: MULTIRUN
