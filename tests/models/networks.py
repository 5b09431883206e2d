"""Small networks with the constructs that the model probes detect. Tests name them as targets."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from faceprobe.models.backbones.vgg import VGG16ImageNet


def build_block(in_channels, out_channels):
    convolution = nn.Conv2d(in_channels, out_channels, 3, 2, 1)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class TwoBlocks(nn.Module):
    size = 16

    def __init__(self):
        super().__init__()
        self.first, self.second = build_block(3, 8), build_block(8, 8)

    def forward(self, x):
        return self.second(self.first(x))


class ConstantBuffer(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.register_buffer("pixel_mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))


class SelfSeeded(TwoBlocks):
    def __init__(self):
        torch.manual_seed(7)
        super().__init__()


class SelfLoading(TwoBlocks):
    def __init__(self, path="first.pt", prefix=""):
        super().__init__()
        state = {prefix + key: tensor for key, tensor in torch.load(path).items()}
        self.first.load_state_dict(state, strict=False)


class DeclaredPretrained(TwoBlocks):
    is_pretrained = True


class NumpyInitialized(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.first[0].bias.data.copy_(torch.from_numpy(np.random.rand(8)))  # noqa: NPY002


class Transformer(nn.Module):
    size = 16

    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first, self.patches = batch_first, nn.Conv2d(3, 16, 4, 4)
        self.position, self.output_scale = (nn.Parameter(torch.rand(16, 16)) for _ in range(2))
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, nn.GELU(), batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.position
        if self.batch_first:
            return self.encoder(tokens) * self.output_scale
        return self.encoder(tokens.transpose(0, 1)).transpose(0, 1) * self.output_scale


class InPlaceResidual(nn.Module):
    size = 16

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.stem(x)
        return self.conv(self.relu(x)) + x


class Gated(TwoBlocks):
    """Has a squeeze-and-excitation gate and a position-bias network."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.ReLU())
        self.bias = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU())
        self.register_buffer("positions", torch.linspace(-1, 1, 16).view(1, 1, 4, 4))

    def forward(self, x):
        x = super().forward(x)
        return x * self.gate(x).sigmoid() + self.bias(self.positions)


def build_gated_with_neck():
    neck = nn.Sequential(nn.Flatten(), nn.Linear(128, 8), nn.ReLU())
    network = nn.Sequential(Gated(), neck)
    network.size = 16
    return network


class MostlyFunctional(TwoBlocks):
    def forward(self, x):
        return self.second(F.relu(self.first[:2](x)))


class Lazy(nn.Sequential):
    size = 16

    def __init__(self):
        layers = build_block(3, 8), nn.Flatten(), nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 16)
        super().__init__(*layers)


def build_lazy_sequence():
    network = nn.Sequential(*Lazy())
    network.size = 16
    return network


class UncalledLazy(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.spare = nn.LazyLinear(4, bias=False)


class Squeezing(TwoBlocks):
    def __init__(self, is_normalized=False):
        super().__init__()
        self.norm = nn.BatchNorm1d(8) if is_normalized else nn.Identity()

    def forward(self, x):
        return self.norm(F.adaptive_avg_pool2d(super().forward(x), 1).squeeze())


class NarrowShortcut(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.shortcut = nn.Conv2d(8, 8, 1, stride=2, bias=False)

    def forward(self, x):
        x = self.first(x)
        return self.second(x) + self.shortcut(x)


class Viewing(TwoBlocks):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


class BatchStatistics(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.second[1] = nn.BatchNorm2d(8, track_running_stats=False)


class AlwaysDropping(TwoBlocks):
    def forward(self, x):
        return F.dropout(super().forward(x))


class SequenceFirstOutput(TwoBlocks):
    def forward(self, x):
        return super().forward(x).flatten(2).permute(2, 0, 1)


class NanRejecting(TwoBlocks):
    def forward(self, x):
        assert x.isfinite().all()
        return super().forward(x)


class ModeDependent(TwoBlocks):
    """Calls `extra` only in the mode that `is_training` selects."""

    def __init__(self, is_training):
        super().__init__()
        self.is_training, self.extra = is_training, nn.ReLU()

    def forward(self, x):
        x = super().forward(x)
        return self.extra(x) if self.training == self.is_training else x


class MaskToken(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.mask_token = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return super().forward(x + self.mask_token if self.training else x)


class StochasticDepth(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.ReLU() for _ in range(6))

    def forward(self, x):
        x = super().forward(x)
        for branch in self.branches:
            x = x if self.training and torch.rand(()) < 0.5 else x + branch(x)
        return x


class CachedBias(TwoBlocks):
    """Caches a function of its weights in evaluation mode, until training mode clears it."""

    def __init__(self):
        super().__init__()
        self.bias, self.cache = nn.Parameter(torch.zeros(8, 1, 1)), None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cache is None:
            self.cache = 100 * self.bias
        return super().forward(x) + (100 * self.bias if self.training else self.cache)


class TinyVGG(VGG16ImageNet):
    widths, hidden_size, size = (4,) * 5, 8, 32
