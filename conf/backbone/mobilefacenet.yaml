_target_: faceprobe.models.backbones.mobilefacenet.MobileFaceNet
