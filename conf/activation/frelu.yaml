_target_: faceprobe.models.activations.FReLU
bias: 0.2
