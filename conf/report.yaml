# Turn runs=DIR or runs=[a,b] into a verdict, tables and figures
defaults:
  - shared/run
  - shared/question
  - _self_
  - logger: wandb

command: report
runs: null  # directories that contain runs or sweeps, or the names of runs in output_dir
name: auto  # the report's directory in output_dir; auto: the run's own, or report-a+b for several
