# ArcFace as InsightFace's arcface_torch trains it.
_target_: faceprobe.models.heads.margin.ArcFaceHead
margin: 0.5  # radians
scale: 64.0
init_std: 0.01
straight_through: true  # the margin has derivative 1
