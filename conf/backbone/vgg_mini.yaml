_target_: faceprobe.models.backbones.vgg.VGGMini
