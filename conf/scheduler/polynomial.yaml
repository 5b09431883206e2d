_target_: faceprobe.training.schedulers.PolynomialSchedule
_partial_: true
warmup: 0.0  # a fraction of all steps
power: 1.0
