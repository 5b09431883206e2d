"""Builds a replacement activation so that it fits its site in a backbone."""

from typing import Any

from torch import nn

from faceprobe.models.activations import ABReLU
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.sites import WriteBack
from faceprobe.models.components import ComponentSpec, get_signature, require_module


def build_activation(
    spec: ComponentSpec, backbone: Backbone, site: str, writes_back: bool = True
) -> nn.Module:
    """Build the activation module that will replace the module named `site` in `backbone`.

    ReLU and AB-ReLU (average-biased ReLU) run in place where that is safe, to save time and memory.
    If the constructor has a parameter `channels` without a value, it receives the number of output
    channels of the replaced module.

    Args:
        spec: The activation's class and keyword arguments.
        backbone: The network that will contain the activation. It is not modified.
        site: The name of the module to replace.
        writes_back: Whether to wrap the activation in `WriteBack` if `site` is one of
            `backbone.write_back_sites`.
    """
    is_inplace = spec.factory in (nn.ReLU, ABReLU) and backbone.can_overwrite_input(site)
    defaults: dict[str, Any] = {"inplace": True} if is_inplace else {}
    channels = get_signature(spec.factory).parameters.get("channels")
    if channels and channels.default in (channels.empty, None):
        shape = backbone.compute_output_shape(site)
        defaults["channels"] = shape[-1] if len(shape) == 2 else shape[0]  # (tokens, channels)
    activation = spec.build(**defaults)
    require_module(activation, spec)
    is_wrapped = writes_back and site in backbone.write_back_sites
    return WriteBack(activation) if is_wrapped else activation
