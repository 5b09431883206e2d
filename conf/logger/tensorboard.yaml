_target_: pytorch_lightning.loggers.TensorBoardLogger
name: tensorboard  # its subdirectory in the job's directory
version: ''
default_hp_metric: false
purge_step: 0  # a resumed job logs its whole curve again
images: false  # whether face images are logged
