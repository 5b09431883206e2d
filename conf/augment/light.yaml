defaults: [flip, _self_]

name: light
transforms:
  pose:
    _target_: albumentations.Affine
    scale: [0.92, 1.08]
    translate_percent: [-0.04, 0.04]
    rotate: [-8, 8]
    keep_ratio: true
    border_mode: 1  # replicates the edge pixels
    p: 0.8
  light: {_target_: albumentations.RandomBrightnessContrast, p: 0.5}
