# Needs the extra `timm`. The published weights are CC BY-NC-SA 4.0.
_target_: faceprobe.models.backbones.edgeface.EdgeFace
model: xxs  # or xs_gamma_06, s_gamma_05, base
pretrained: true
