"""The IResNet backbone, which loads the weights of arcface_torch, AdaFace, CVLface and MagFace."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from faceprobe.errors import require
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.iresnet_files import (
    CVLFACE_FILENAME,
    IResNetVariant,
    identify_variant,
)
from faceprobe.models.weight_assignment import are_unused_tensors_allowed, assign_weights
from faceprobe.models.weight_files import read_state_dict

_BLOCK_COUNTS_BY_DEPTH = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    200: (6, 26, 60, 6),
}
_DEPTHS_BY_BLOCK_COUNT: dict[int | None, int] = {
    sum(counts): depth for depth, counts in _BLOCK_COUNTS_BY_DEPTH.items()
}
_STAGE_WIDTHS = (64, 128, 256, 512)


class _ResidualBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, stride: int, variant: IResNetVariant
    ) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels, variant.epsilon)
        self.conv1 = _make_conv(in_channels, out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels, variant.epsilon)
        self.prelu = nn.PReLU(out_channels)
        self.conv2 = _make_conv(out_channels, out_channels, stride)
        self.bn3 = nn.BatchNorm2d(out_channels, variant.epsilon)
        self.downsample: nn.Module
        if stride == 1:
            self.downsample = nn.Identity()
        elif variant.has_adaface_layout and in_channels == out_channels:
            self.downsample = nn.MaxPool2d(1, stride)
        else:
            shortcut = _make_conv(in_channels, out_channels, stride, kernel_size=1)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(out_channels, variant.epsilon))

    def forward(self, x: Tensor) -> Tensor:
        y = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(y)) + self.downsample(x)


class _Float32Linear(nn.Linear):
    """An `nn.Linear` that computes in the dtype of its weights, even under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


def _make_conv(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)


class IResNet(Backbone):
    """A ResNet that maps aligned 112 x 112 face images to embeddings.

    Args:
        weights: A file from arcface_torch, AdaFace, CVLface or MagFace, the directory of a CVLface
            model, or None for random weights. The file determines the normalization and the order
            of the color channels.
        depth: The number of layers: 18, 34, 50, 100 or 200.
        embedding_size: The number of outputs. Default: that of the file, or 512.
        float32_fc: Whether `fc` and the batch norm after it stay in float32 under mixed precision.
    """

    size = 112
    mean = deviation = 127.5
    aligned = mirrored = True
    licence = "the file's own"

    def __init__(
        self,
        weights: Path | None,
        depth: int = 18,
        embedding_size: int | None = None,
        float32_fc: bool = False,
    ) -> None:
        require(
            depth in _BLOCK_COUNTS_BY_DEPTH,
            f"backbone.depth must be 18, 34, 50, 100 or 200, not {depth}.",
        )
        require(
            embedding_size is None or (isinstance(embedding_size, int) and embedding_size > 0),
            f"backbone.embedding_size must be a positive integer, not {embedding_size}.",
        )
        state, variant = {}, IResNetVariant()
        if weights:
            weights = weights / CVLFACE_FILENAME if weights.is_dir() else weights
            state = read_state_dict(weights, "IResNet weights")
            variant = identify_variant(state, weights)
        stored_depth = _DEPTHS_BY_BLOCK_COUNT.get(variant.block_count, depth)
        require(
            stored_depth == depth or (stored_depth > depth and are_unused_tensors_allowed()),
            f"{weights} has the weights of an IResNet-{stored_depth}, but backbone.depth is "
            f"{depth}. Set backbone.depth={stored_depth}.",
        )
        variant = replace(variant, embedding_size=embedding_size or variant.embedding_size)
        self.mean, self.deviation = variant.mean, variant.deviation
        self.channel_order = variant.channels
        self.is_channel_order_known = variant.is_channel_order_known
        block_counts = _BLOCK_COUNTS_BY_DEPTH[depth]
        super().__init__(_build_layers(block_counts, variant, float32_fc))
        if weights:
            assign_weights(self.layers, state, weights, variant.map_module_names(block_counts))
            return
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                # The learning rates of arcface_torch's recipe assume this initialization.
                nn.init.normal_(module.weight, std=0.1)


def _build_layers(
    block_counts: tuple[int, ...], variant: IResNetVariant, float32_fc: bool
) -> dict[str, nn.Module]:
    epsilon, embedding_size = variant.epsilon, variant.embedding_size
    layers = {"conv1": _make_conv(3, 64), "bn1": nn.BatchNorm2d(64, epsilon), "prelu": nn.PReLU(64)}
    in_channels = 64
    for number, (width, block_count) in enumerate(zip(_STAGE_WIDTHS, block_counts, strict=True), 1):
        # The order of construction determines the weights that a seed gives.
        later_blocks = [_ResidualBlock(width, width, 1, variant) for _ in range(block_count - 1)]
        first_block = _ResidualBlock(in_channels, width, 2, variant)
        layers[f"layer{number}"] = nn.Sequential(first_block, *later_blocks)
        in_channels = width
    features = nn.BatchNorm1d(embedding_size, epsilon, affine=not variant.has_adaface_layout)
    if features.affine:
        features.weight.requires_grad_(False)  # Its scale is not trained.
    return layers | {
        "bn2": nn.BatchNorm2d(512, epsilon),
        **({"dropout": nn.Dropout(variant.dropout)} if variant.dropout else {}),
        "flatten": nn.Flatten(),
        "fc": (_Float32Linear if float32_fc else nn.Linear)(512 * 7 * 7, embedding_size),
        "features": features,
    }
