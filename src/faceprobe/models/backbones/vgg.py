"""VGG-16 backbones: with VGGFace weights, with ImageNet weights, and a small untrained one."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from faceprobe.errors import UserError, require
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.meta_device import use_meta_device
from faceprobe.models.backbones.sites import Site
from faceprobe.models.backbones.vgg_files import CONVOLUTION_NAMES, read_vgg_weights
from faceprobe.models.backbones.wide_linear import WideLinear
from faceprobe.models.weight_assignment import assign_weights
from faceprobe.storage.downloads import Download

VGGFACE_DOWNLOAD = Download(
    "http://www.vlfeat.org/matconvnet/models/vgg-face.mat",
    "md5:3d6cd504bf9c98af4a561aad059565d1",
    "vgg-face.mat",
)


class VGG(Backbone):
    """The VGG-16 network without its final classification layer, fc8.

    The paper on average-biased ReLU (AB-ReLU) refers to layers by index, and so do the names in
    `default_descriptors`: 30 is relu5_3, 31 is pool5, 33 is relu6 and 35 is relu7.

    Attributes:
        widths: The number of channels in each of the five convolutional blocks.
        hidden_size: The number of outputs of each fully connected layer, fc6 and fc7.
        dropout: The dropout probability after each fully connected layer.
    """

    widths: Sequence[int] = (64, 128, 256, 512, 512)
    hidden_size = 4096
    dropout = 0.5
    training_activation = "ab_relu"
    default_descriptors = (
        *("35R", "35AR", "35AR2", "35AR5", "33R", "33AR", "33AR2", "33AR5"),
        *("33AR_35", "33+35AR", "30R", "30AR", "30AR_35"),
    )
    classify_descriptor = "pool5"
    supports_meta_init: ClassVar[bool] = True
    last_chunked_layer: ClassVar[str | None] = "pool2"

    def __init__(self, weights: Path | None) -> None:
        # The meta device saves the second that initializing 134 million weights would take.
        with use_meta_device() if self.supports_meta_init else nullcontext():
            super().__init__(self._build_layers())
        if weights:
            assign_weights(self.layers, read_vgg_weights(weights), weights)

    def _build_layers(self) -> dict[str, nn.Module]:
        layers: dict[str, nn.Module] = {}
        channels = 3
        for block, width in enumerate(self.widths, 1):
            for name in (name for name in CONVOLUTION_NAMES if name.startswith(f"conv{block}")):
                layers[name] = nn.Conv2d(channels, width, 3, padding=1)
                layers[name.replace("conv", "relu")] = Site(nn.ReLU(inplace=True))
                channels = width
            layers[f"pool{block}"] = nn.MaxPool2d(2)
        layers["flatten"] = nn.Flatten()
        flattened_size = channels * (self.size // 32) ** 2
        for number, in_features in ((6, flattened_size), (7, self.hidden_size)):
            layers[f"fc{number}"] = WideLinear(in_features, self.hidden_size)
            layers[f"relu{number}"] = Site(nn.ReLU(inplace=True))
            layers[f"drop{number}"] = nn.Dropout(self.dropout)
        return layers


class VGGFace(VGG):
    """VGG-16 trained on the VGGFace data set."""

    mean = (129.1863, 104.7624, 93.5940)
    deviation = (1.0, 1.0, 1.0)
    licence = "CC BY-NC 4.0 (Parkhi, Vedaldi and Zisserman 2015)"
    learning_rates: ClassVar[Mapping[str, float]] = {"sgdm": 1e-6, "adamw": 1e-6}

    @classmethod
    def fetch_default_weights(cls, model_dir: Path) -> Path:
        """Return the path of `vgg-face.mat`, downloading it to `model_dir` if necessary."""
        try:
            return VGGFACE_DOWNLOAD.fetch(model_dir)
        except UserError as error:
            raise UserError(
                f"{error}\nOr give backbone.weights=FILE with the path of your own VGGFace "
                "weights, or use backbone=vgg16_imagenet, which has ImageNet weights."
            ) from error


class VGG16ImageNet(VGG):
    """VGG-16 trained on ImageNet."""

    licence = "BSD-3-Clause (torchvision's weights, trained on ImageNet)"
    learning_rates: ClassVar[Mapping[str, float]] = {"sgdm": 3e-4, "sgdm+rbf": 3e-3, "adamw": 1e-5}

    @classmethod
    def fetch_default_weights(cls, model_dir: Path) -> Path:
        """Return the path of the ImageNet weights, downloading them if necessary.

        A file `vgg16_imagenet.safetensors` in `model_dir` is preferred to the Hugging Face Hub.
        """
        local_path = model_dir / "vgg16_imagenet.safetensors"
        if local_path.is_file():
            return local_path
        import huggingface_hub as hub

        repository, filename = "timm/vgg16.tv_in1k", "model.safetensors"
        if isinstance(cached_path := hub.try_to_load_from_cache(repository, filename), str):
            return Path(cached_path)
        try:
            return Path(hub.hf_hub_download(repository, filename))
        except Exception as error:  # The hub's exceptions have no narrower base class.
            raise UserError(
                f"Could not download {filename} from huggingface.co/{repository} "
                f"({type(error).__name__}). Download it manually and save it as {local_path}."
            ) from error


class VGGMini(VGG):
    """A randomly initialized VGG-16 with few channels, which trains in seconds for smoke tests."""

    size = 64
    widths = (8, 16, 32, 32, 32)
    hidden_size = 128
    dropout = 0.1
    licence = "no weights"
    # Untrained features are nearly parallel, so an RBF head fitted to them has large gradients.
    learning_rates: ClassVar[Mapping[str, float]] = {
        "sgdm": 2e-3,
        "sgdm+rbf": 2e-4,
        "adamw": 5e-4,
        "adamw+rbf": 1e-4,
    }
    supports_meta_init = False
    last_chunked_layer = None

    def __init__(self, weights: Path | None) -> None:
        require(
            weights is None,
            "backbone=vgg_mini is always randomly initialized and cannot load a weights file. "
            f"Remove backbone.weights={weights} from the command or config.",
        )
        super().__init__(None)
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                self._initialize_layer(layer)

    @staticmethod
    @torch.no_grad()
    def _initialize_layer(layer: nn.Conv2d | nn.Linear) -> None:
        """Initialize `layer` with Kaiming normal weights and a zero bias.

        A convolution with equal input and output channel counts instead starts close to the
        identity function. Otherwise, the 15 random layers, which have no normalization, would map
        all faces to nearly the same embedding.
        """
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        layer.get_parameter("bias").zero_()
        if isinstance(layer, nn.Conv2d) and layer.in_channels == layer.out_channels:
            layer.weight.mul_(0.1).add_(nn.init.dirac_(torch.empty_like(layer.weight)))
