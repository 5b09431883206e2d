ema:
  _target_: faceprobe.training.ema.ExponentialMovingAverage
  decay: 0.999
