_target_: faceprobe.models.backbones.vgg.VGG16ImageNet
