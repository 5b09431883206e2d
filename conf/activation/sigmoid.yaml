_target_: torch.nn.Sigmoid
