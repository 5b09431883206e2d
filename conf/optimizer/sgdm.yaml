_target_: torch.optim.SGD
_partial_: true
momentum: 0.95
weight_decay: 1.0e-4
