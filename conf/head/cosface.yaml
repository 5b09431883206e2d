_target_: faceprobe.models.heads.margin.CosFaceHead
margin: 0.4
scale: 64.0
