# @package _global_
# The settings of every command. In all these files, null selects a derived default;
# `faceprobe COMMAND --cfg job` prints the resolved values.
defaults:
  - _self_
  - override /hydra/job_logging: console
  - override /hydra/hydra_logging: none

seed: 0
name: null  # the run directory's name; default: the time and the command
output_dir: outputs
data_dir: null  # default: $FACEPROBE_DATA, or your user data directory
model_dir: null  # default: $FACEPROBE_MODELS, or your user data directory
cache_dir: null  # default: $FACEPROBE_CACHE, or your user cache directory
cache_limit_gb: 20

# Jobs create their own directories, so Hydra writes only a sweep's multirun.yaml.
hydra:
  run:
    dir: .
  sweep:
    dir: ${output_dir}/${name}
    subdir: .
  output_subdir: null
