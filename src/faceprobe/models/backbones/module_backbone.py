"""An adapter that gives any `nn.Module` the interface of faceprobe's `Backbone` class."""

from torch import nn

from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.preprocessing import PREPROCESSING_ATTRIBUTES
from faceprobe.storage.catalog import is_built_in


class ModuleBackbone(Backbone):
    """Adapts any `network` that takes normalized (B, 3, size, size) images to the `Backbone` API.

    The network's modules keep their names. If it has an attribute `size`, `mean`, `deviation`,
    `aligned`, `mirrored`, `channel_order` or `is_pretrained`, the value overrides that default. The
    children of an `nn.Sequential` become separate layers, which can be run one at a time; any other
    network is treated as a single layer.
    """

    def __init__(self, network: nn.Module) -> None:
        for name in (*PREPROCESSING_ATTRIBUTES, "is_pretrained"):
            value = getattr(network, name, None)
            if isinstance(value, int | float | tuple | list | str):
                setattr(self, name, value)
        # `named_children` would omit the second use of a shared module.
        modules = network.named_modules(remove_duplicate=False)
        children = {name: module for name, module in modules if name and "." not in name}
        if type(network) is nn.Sequential and "input" not in children:
            super().__init__(children)
        else:
            super().__init__({"network": network})
            self.path_prefix = "network."


def has_external_code(backbone: Backbone, config_name: str) -> bool:
    """Return whether the layers of `backbone` were written by the user or by another library.

    `config_name` is the name of the config that built it, such as `timm`.
    """
    return isinstance(backbone, ModuleBackbone) or not is_built_in("backbone", config_name)
