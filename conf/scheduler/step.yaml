_target_: faceprobe.training.schedulers.StepSchedule
_partial_: true
warmup: 0.0  # a fraction of all steps
milestones: [0.5, 0.75]  # fractions of the steps after the warm-up
gamma: 0.1
