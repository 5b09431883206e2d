_target_: faceprobe.training.schedulers.CosineSchedule
_partial_: true
warmup: 0.0  # a share of all steps
