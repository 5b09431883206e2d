_target_: faceprobe.training.schedulers.ConstantSchedule
_partial_: true
warmup: 0.0  # a fraction of all steps
