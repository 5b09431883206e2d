"""The MobileFaceNet backbone (Chen et al. 2018).

Its default weights come from github.com/foamliu/MobileFaceNet, and were trained on MS-Celeb-1M.
"""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.meta_device import use_meta_device
from faceprobe.models.backbones.sites import Site
from faceprobe.models.hardware import is_eager_cpu_float32
from faceprobe.models.weight_assignment import assign_weights
from faceprobe.models.weight_files import read_state_dict
from faceprobe.storage.downloads import Download
from faceprobe.torch_internals import (
    can_fuse_activation,
    pack_onednn_weight,
    run_onednn_convolution,
)

WEIGHTS_DOWNLOAD = Download(
    "https://github.com/foamliu/MobileFaceNet/raw/a6cc9032a659b615f477833e1a70b5e7931bcccc/"
    "weights/mobilefacenet.pt",
    "sha256:90a00ba1d8b0b688af3deb731ed53dca582e6106805d1bc3cfdef55f570493f4",
    "mobilefacenet.pt",
)
# Each stage's expansion factor, output channels, block count, and the stride of its first block.
_STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))
_BLOCK_COUNT = sum(block_count for _, _, block_count, _ in _STAGES)
_BLOCK_UNITS = (("expand", "0.0", "0.1"), ("filter", "1.0", "1.1"), ("project", "2", "3"))
# oneDNN converts a weight that was packed for another batch size on every call, which doubles the
# time for one image. Batches of this size or more share one packed weight, to limit memory.
_MAX_PACKED_BATCH_SIZE = 8
# For each `_ConvNormActivation`, the names of its convolution and batch norm in the weights file.
_WEIGHT_FILE_MODULE_NAMES = {
    "conv1": ("conv1.0", "conv1.1"),
    "depthwise1": ("dw_conv.depthwise", "dw_conv.bn1"),
    "pointwise1": ("dw_conv.pointwise", "dw_conv.bn2"),
    **{
        f"block{i + 1}.{unit}": (f"features.{i}.conv.{conv}", f"features.{i}.conv.{norm}")
        for i in range(_BLOCK_COUNT)
        for unit, conv, norm in _BLOCK_UNITS
    },
    "conv2": ("conv2.0", "conv2.1"),
    "gdconv": ("gdconv.depthwise", "gdconv.bn"),
    "conv3": ("conv3", "bn"),
}


class _ConvNormActivation(nn.Sequential):
    """A convolution followed by batch normalization and an optional activation.

    After `fold_batch_norm`, float32 inference on a CPU runs them as one oneDNN operation if
    possible.
    """

    conv: nn.Conv2d
    norm: nn.Module
    relu: Site

    def __init__(self, conv: nn.Conv2d, activation: type[nn.ReLU | nn.ReLU6] | None = None) -> None:
        super().__init__(OrderedDict(conv=conv, norm=nn.BatchNorm2d(conv.out_channels)))
        if activation:
            self.add_module("relu", Site(activation(inplace=True)))
        self.packed_weights: dict[int, Tensor] = {}  # In oneDNN's layout for each batch size.

    def fold_batch_norm(self) -> None:
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        activation = self.relu.activation if hasattr(self, "relu") else None
        can_fuse = isinstance(self.norm, nn.Identity) and can_fuse_activation(activation)
        if not (can_fuse and is_eager_cpu_float32(x) and torch.backends.mkldnn.is_available()):
            return super().forward(x)
        batch_size = min(len(x), _MAX_PACKED_BATCH_SIZE)
        if batch_size not in self.packed_weights:
            self.packed_weights[batch_size] = pack_onednn_weight(self.conv, x.shape)
        return run_onednn_convolution(x, self.conv, self.packed_weights[batch_size], activation)


def _make_pointwise_conv(in_channels: int, out_channels: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 1, bias=bias)


def _make_depthwise_conv(channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)


class _InvertedResidual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, expansion: int, stride: int) -> None:
        super().__init__()
        width = in_channels * expansion
        self.expand = _ConvNormActivation(_make_pointwise_conv(in_channels, width), nn.ReLU6)
        self.filter = _ConvNormActivation(_make_depthwise_conv(width, stride), nn.ReLU6)
        self.project = _ConvNormActivation(_make_pointwise_conv(width, out_channels))
        self.is_residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.filter(self.expand(x)))
        return y.add_(x) if self.is_residual else y


class MobileFaceNet(Backbone):
    """A small network that maps aligned 112 x 112 face images to 128-dimensional embeddings.

    `weights` is the path of the pretrained state dict. With None, the network is built on the meta
    device, where its modules can be inspected but have no values.
    """

    size = 112
    licence = "Apache-2.0; trained on MS-Celeb-1M, a research data set"
    learning_rates: ClassVar[Mapping[str, float]] = {"sgdm": 1e-4, "adamw": 1e-4}
    default_weights_sha256 = WEIGHTS_DOWNLOAD.checksum.removeprefix("sha256:")
    aligned = True
    mirrored = True
    supports_meta_init = True
    last_chunked_layer = "block6"
    chunk_size = 16

    def __init__(self, weights: Path | None) -> None:
        with use_meta_device():
            super().__init__(self._build_layers())
        if weights:
            self._load_weights(weights)

    @classmethod
    def fetch_default_weights(cls, model_dir: Path) -> Path:
        """Return the path of the pretrained weights, downloading them to `model_dir` if needed."""
        return WEIGHTS_DOWNLOAD.fetch(model_dir)

    def fold_batch_norms(self) -> None:
        """Merge each batch normalization into the preceding convolution, to speed up inference.

        Do not train the network after calling this.
        """
        for module in list(self.modules()):
            if isinstance(module, _ConvNormActivation):
                module.fold_batch_norm()

    def _load_weights(self, weights: Path) -> None:
        stored_names = {
            f"{unit}.{child}": stored_name
            for unit, names in _WEIGHT_FILE_MODULE_NAMES.items()
            for child, stored_name in zip(("conv", "norm"), names, strict=True)
        }
        state = read_state_dict(weights, "MobileFaceNet weights")
        assign_weights(self.layers, state, weights, stored_names)

    @staticmethod
    def _build_layers() -> dict[str, nn.Module]:
        layers: dict[str, nn.Module] = {
            "conv1": _ConvNormActivation(nn.Conv2d(3, 64, 3, 2, 1, bias=False), nn.ReLU6),
            "depthwise1": _ConvNormActivation(_make_depthwise_conv(64), nn.ReLU),
            "pointwise1": _ConvNormActivation(_make_pointwise_conv(64, 64), nn.ReLU),
        }
        blocks = [
            (expansion, channels, stride if index == 0 else 1)
            for expansion, channels, block_count, stride in _STAGES
            for index in range(block_count)
        ]
        in_channels = 64
        for number, (expansion, channels, stride) in enumerate(blocks, 1):
            layers[f"block{number}"] = _InvertedResidual(in_channels, channels, expansion, stride)
            in_channels = channels
        return layers | {
            "conv2": _ConvNormActivation(_make_pointwise_conv(in_channels, 512), nn.ReLU6),
            "gdconv": _ConvNormActivation(nn.Conv2d(512, 512, 7, groups=512, bias=False)),
            "conv3": _ConvNormActivation(_make_pointwise_conv(512, 128, bias=True)),
        }
