early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val_error
  mode: min
  patience: 5  # counted in validation runs
