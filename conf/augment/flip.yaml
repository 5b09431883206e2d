name: flip
transforms:
  flip: {_target_: albumentations.HorizontalFlip, p: 0.5}
