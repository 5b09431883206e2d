defaults: [light, _self_]

name: strong
transforms:
  gamma: {_target_: albumentations.RandomGamma, gamma_limit: [50, 200], p: 0.5}
  blur: {_target_: albumentations.GaussianBlur, sigma_limit: [0.3, 1.5], p: 0.2}
  occlusion:
    _target_: albumentations.CoarseDropout
    num_holes_range: [1, 1]
    hole_height_range: [0.1, 0.3]
    hole_width_range: [0.1, 0.4]
    p: 0.3
