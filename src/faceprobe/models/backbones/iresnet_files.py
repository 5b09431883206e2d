"""Recognizes the IResNet weights files of arcface_torch, AdaFace, CVLface and MagFace.

These projects name the same layers differently, and differ in their input and in small details of
the architecture.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from torch import Tensor

from faceprobe.errors import UserError, require
from faceprobe.models.weight_assignment import remove_wrapper_names
from faceprobe.models.weight_files import translate_read_errors

CVLFACE_FILENAME = "model.safetensors"
# The file that states a CVLface model's color space, by the suffix of the weights file beside it.
_CVLFACE_CONFIG_NAMES = {".safetensors": "config.json", ".pt": "model.yaml"}
_BLOCK_KEY_PATTERN = re.compile(r"(layer\d\.\d+\.conv1|body\.\d+\.res_layer\.1)\.weight$")
_ADAFACE_BLOCK_NAMES = {
    **{
        name: f"res_layer.{index}"
        for index, name in enumerate(("bn1", "conv1", "bn2", "prelu", "conv2", "bn3"))
    },
    **{"downsample.0": "shortcut_layer.0", "downsample.1": "shortcut_layer.1"},
}
_ADAFACE_LAYER_NAMES = {
    **{"conv1": "input_layer.0", "bn1": "input_layer.1", "prelu": "input_layer.2"},
    **{"bn2": "output_layer.0", "fc": "output_layer.3", "features": "output_layer.4"},
}


@dataclass(frozen=True)
class IResNetVariant:
    """The input and architecture that an IResNet's weights need. The defaults are arcface_torch's.

    Attributes:
        mean, deviation, channels: The input settings, documented in `Preprocessing`.
        is_channel_order_known: False if the file may need either order of the color channels.
        has_adaface_layout: Whether the modules have AdaFace's names, the first block's shortcut has
            no weights, and the last batch norm has no scale or shift.
        epsilon: The value that batch normalization adds to the variance.
        dropout: The dropout probability before the layer `fc`.
        embedding_size: The number of outputs.
        block_count: The number of residual blocks in the file, or None without a file.
    """

    mean: float = 127.5
    deviation: float = 127.5
    channels: str | None = None
    is_channel_order_known: bool = True
    has_adaface_layout: bool = False
    epsilon: float = 1e-5
    dropout: float = 0.0
    embedding_size: int = 512
    block_count: int | None = None

    def map_module_names(self, block_counts: Sequence[int]) -> dict[str, str]:
        """Return the file's name for each module, given the number of blocks in each stage."""
        if not self.has_adaface_layout:
            return {}
        blocks = [
            f"layer{number}.{index}"
            for number, block_count in enumerate(block_counts, 1)
            for index in range(block_count)
        ]
        return _ADAFACE_LAYER_NAMES | {
            f"{block}.{name}": f"body.{index}.{stored_name}"
            for index, block in enumerate(blocks)
            for name, stored_name in _ADAFACE_BLOCK_NAMES.items()
        }


_ADAFACE = IResNetVariant(channels="bgr", has_adaface_layout=True, dropout=0.4)
_MAGFACE = IResNetVariant(mean=0, deviation=255, channels="bgr", epsilon=2e-5, dropout=0.4)


def identify_variant(weights: Mapping[str, Tensor], path: Path) -> IResNetVariant:
    """Return the variant of IResNet that saved the tensors `weights` in the file at `path`."""
    tensors = {remove_wrapper_names(key): tensor for key, tensor in weights.items()}
    # Only the stem has a PReLU outside the residual blocks.
    stem_pattern = re.compile(r"(|.*[^\d]\.)(prelu|input_layer\.2)\.weight")
    matches = filter(None, map(stem_pattern.fullmatch, tensors))
    # A network at the top level precedes one under a prefix, such as a teacher.
    match = min(matches, key=lambda match: bool(match[1]), default=None)
    if not match:
        raise UserError(
            f"{path} is not an IResNet's weights file from arcface_torch, AdaFace, CVLface or "
            "MagFace: it has neither prelu.weight nor input_layer.2.weight."
        )
    prefix, variant = match[1], IResNetVariant()
    if match[2] != "prelu":
        variant = _ADAFACE
    elif prefix == "features.":
        variant = _MAGFACE
    if prefix in ("net.", "model.net."):
        channels = _read_cvlface_channels(path)
        variant = replace(variant, channels=channels, is_channel_order_known=bool(channels))
    fc_name = _ADAFACE_LAYER_NAMES["fc"] if variant.has_adaface_layout else "fc"
    fc_bias = tensors.get(f"{prefix}{fc_name}.bias")
    return replace(
        variant,
        embedding_size=variant.embedding_size if fc_bias is None else fc_bias.numel(),
        block_count=sum(bool(_BLOCK_KEY_PATTERN.search(key)) for key in tensors),
    )


def _read_cvlface_channels(weights: Path) -> str | None:
    """Return `rgb` or `bgr`, as the config beside the file `weights` states; None without one."""
    path = weights.with_name(_CVLFACE_CONFIG_NAMES.get(weights.suffix, "config.json"))
    if not path.is_file():
        return None
    with translate_read_errors(path, "a CVLface config with the setting color_space"):
        text = path.read_text(encoding="utf-8-sig")
        config = json.loads(text)["conf"] if path.suffix == ".json" else yaml.safe_load(text)
        channels = config["color_space"].lower()
    require(
        channels in ("rgb", "bgr"), f"color_space must be RGB or BGR in {path}, not {channels}."
    )
    return channels
