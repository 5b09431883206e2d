_target_: faceprobe.models.heads.margin.AdaFaceHead
margin: 0.4
scale: 64.0
