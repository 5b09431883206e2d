_target_: torch.nn.GELU
