_target_: faceprobe.ABReLU
alpha: 0.1
