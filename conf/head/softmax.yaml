_target_: faceprobe.models.heads.base.SoftmaxHead
label_smoothing: 0.0
