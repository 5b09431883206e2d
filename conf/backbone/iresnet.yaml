# backbone.weights may be a file of arcface_torch, AdaFace, CVLface or MagFace.
# Further options: embedding_size (default: the file's, or 512) and float32_fc (default: false).
_target_: faceprobe.models.backbones.iresnet.IResNet
depth: 18  # or 34, 50, 100, 200
