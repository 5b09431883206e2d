# Write a descriptor as an ONNX file
defaults:
  - shared/run
  - shared/inference
  - _self_
  - crop: null
  - illumination: null
  - backbone: null  # default: the checkpoint's, or vggface
  - activation: null
  - descriptor: embedding
  - logger: wandb

command: export
file: null  # default: descriptor.onnx in the job's directory
