# AdaFace's recipe (Kim et al. 2022): three degradations, each with probability 0.2, then a flip.
name: adaface
transforms:
  crop: {_target_: faceprobe.data.adaface_augmentations.MaskOutsideCrop, p: 0.2}
  resolution: {_target_: faceprobe.data.adaface_augmentations.LowResolution, p: 0.2}
  color:
    _target_: albumentations.ColorJitter
    brightness: [0.5, 1.5]
    contrast: [0.5, 1.5]
    saturation: [0.5, 1.5]
    hue: [0, 0]
    p: 0.2
  flip: {_target_: albumentations.HorizontalFlip, p: 0.5}
