"""A backbone that wraps any model from the timm (PyTorch Image Models) library."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from faceprobe.errors import UserError, format_single_line, format_suggestion, import_extra, require
from faceprobe.models.backbones.module_backbone import ModuleBackbone
from faceprobe.models.weight_assignment import assign_weights
from faceprobe.models.weight_files import read_state_dict

# These options of `timm.create_model` select files or downloads, or change the kind of output. A
# checkpoint stores the options, so it could otherwise choose what is read.
_RESERVED_OPTIONS = {
    *("model_name", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"),
    *("features_only", "feature_cfg", "device", "dtype"),
}
# The activation classes that timm defines outside `timm.layers.activations`.
_MODEL_ACTIVATIONS = {
    ("timm.models.nfnet", "GammaAct"),
    ("timm.models.metaformer", "SquaredReLU"),
    ("timm.models.metaformer", "StarReLU"),
}


class TimmBackbone(ModuleBackbone):
    """A backbone made of a timm model without its classification layer.

    The normalization, and the input size unless `img_size` is given, come from the model's
    `pretrained_cfg` in timm.

    Args:
        weights: The path of a state dict to load instead of timm's pretrained weights, or None.
        model: The model's name in timm, such as `resnet18.a1_in1k`.
        pretrained: Whether timm loads its pretrained weights if `weights` is None.
        **options: Further arguments of `timm.create_model`, such as `img_size` or `drop_path_rate`.
    """

    licence = "see the model's card"
    loads_weights_internally = True
    random_init_options: ClassVar[Mapping[str, Any] | None] = {"pretrained": False}

    def __init__(
        self, weights: Path | None, model: str | None, pretrained: bool = True, **options: Any
    ) -> None:
        timm = import_extra("timm", "timm")
        require(
            model,
            "backbone=timm requires backbone.model, the name of a timm model. For example, add "
            "backbone.model=resnet18.a1_in1k to the command.",
        )
        # A prefix such as hf-hub: is rejected, or a checkpoint could select the download source.
        require(
            timm.is_model(model) and ":" not in str(model),
            f"Invalid backbone.model: timm has no model named '{model}'."
            f"{format_suggestion(str(model), timm.list_models())}",
        )
        for key in options:
            require(
                key not in _RESERVED_OPTIONS,
                f"backbone.{key} is not passed to timm. Remove it; backbone.model and "
                "backbone.weights select the network and its weights.",
            )
        size = options.get("img_size")
        sides = set(size) if isinstance(size, list) else {size}
        require(len(sides) == 1, f"backbone.img_size={size} must describe a square image.")
        arguments = {"num_classes": 0} | options
        try:
            network = timm.create_model(model, pretrained=pretrained and not weights, **arguments)
        except TypeError as error:
            raise UserError(
                f"timm's {model} does not accept the backbone options {options}: "
                f"{format_single_line(error)}"
            ) from error
        except Exception as error:  # The hub's exceptions have no narrower base class.
            raise UserError(
                f"timm could not load the model {model} ({format_single_line(error)[:200]}). Set "
                "backbone.weights=FILE to load local weights, or backbone.pretrained=false to "
                "start from random weights."
            ) from error
        config = network.pretrained_cfg
        if weights:
            names = config.get("classifier") or ()
            classifiers = [names] if isinstance(names, str) else names
            assign_weights(network, read_state_dict(weights), weights, classifier_names=classifiers)
        self.size = sides.pop() or config["input_size"][-1]
        self.mean = [255 * value for value in config["mean"]]
        self.deviation = [255 * value for value in config["std"]]
        super().__init__(network)

    @staticmethod
    def is_activation(module: nn.Module) -> bool:
        """Return whether `module` is an activation of PyTorch or timm, other than a sigmoid."""
        module_type = type(module)
        if module_type.__module__.startswith("timm.layers.activations"):
            return "Sigmoid" not in module_type.__name__
        is_declared = (module_type.__module__, module_type.__name__) in _MODEL_ACTIVATIONS
        return is_declared or ModuleBackbone.is_activation(module)

    @staticmethod
    def is_auxiliary(name: str) -> bool:
        """Return whether `name` is the kernel of EfficientViT's linear attention.

        The attention divides by a sum of the kernel's outputs, which must not be negative.
        """
        return name.endswith(".kernel_func")
