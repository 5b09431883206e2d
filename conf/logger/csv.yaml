_target_: pytorch_lightning.loggers.CSVLogger
name: csv  # its subdirectory in the job's directory
version: ''
