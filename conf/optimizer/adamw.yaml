_target_: torch.optim.AdamW
_partial_: true
weight_decay: 1.0e-4
