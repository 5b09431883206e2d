_target_: faceprobe.models.heads.margin.ArcFaceHead
margin: 0.5  # radians
scale: 32.0
