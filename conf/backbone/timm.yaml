_target_: faceprobe.models.backbones.timm.TimmBackbone
model: null  # such as resnet18.a1_in1k
pretrained: true
