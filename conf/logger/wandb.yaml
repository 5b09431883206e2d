_target_: faceprobe.training.loggers.WandbLogger
mode: ${oc.env:WANDB_MODE,offline}  # or online, or disabled
project: ${oc.env:WANDB_PROJECT,faceprobe}
entity: null
tags: []
images: false  # whether face images are logged
