# Needs backbone.weights=FILE.
_target_: faceprobe.models.backbones.onnx.OnnxBackbone
mean: null  # default: 127.5, or 0 for a file that normalizes its input
deviation: null  # the standard deviation; default: 127.5, or 1 for such a file
channels: rgb
size: 112  # if the file's input size is dynamic
