# Create the wandb workspace for a project
defaults:
  - shared/run
  - _self_
  - logger: wandb

command: dashboard
group_by: [dataset.name, activation.name, head.name]
