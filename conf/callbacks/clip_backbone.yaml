clip_backbone:
  _target_: faceprobe.training.clipping.BackboneGradientClipping
  max_norm: 5.0
