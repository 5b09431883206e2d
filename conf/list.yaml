# Show the runs in output_dir, with their state and main score
defaults:
  - shared/run
  - _self_
  - logger: wandb

command: list
