"""Builds the optimizer, its parameter groups and the learning rate scheduler."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from faceprobe.errors import require
from faceprobe.models.activations import ACTIVATION_TYPES
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.components import ComponentSpec

# Libraries add normalization layers that share no base class with torch's.
_NORM_CLASS_SUFFIXES = ("Norm", "Norm1d", "Norm2d", "Norm3d")


@dataclass(frozen=True)
class OptimizationConfig:
    """The optimizer and learning rate scheduler settings of a training run.

    Attributes:
        optimizer: The optimizer's class and options. It is called with the parameter groups, each
            of which has the keys `params` and `param_names`.
        head_lr: The learning rate of all parameters outside the backbone. If None, they use the
            optimizer's `lr`.
        layer_decay: The ratio of each backbone layer's learning rate to the next layer's. If None,
            all backbone layers have the same learning rate.
        no_decay: The kinds of parameters without weight decay: `norm`, `bias` or `activation`.
        scheduler: The scheduler's class and options, or None for a constant learning rate. It is
            called with the optimizer, and with `total_steps` if it has that parameter.
        interval: Whether the scheduler steps after each optimizer `step` or each `epoch`.
        monitor: The name of the validation metric that a `ReduceLROnPlateau` scheduler reads.
    """

    optimizer: ComponentSpec
    head_lr: float | None = None
    layer_decay: float | None = None
    no_decay: Collection[str] = ()
    scheduler: ComponentSpec | None = None
    interval: str = "step"
    monitor: str | None = None

    def configure(self, module: Any, replaced_sites: Collection[str]) -> dict[str, Any]:
        """Build the optimizer and the scheduler, as a dict for Lightning's `configure_optimizers`.

        Args:
            module: The `FaceModule` to optimize, which must be attached to a trainer.
            replaced_sites: The names of the backbone modules that were replaced with another
                activation function. Their parameters count as `activation` for `no_decay`.
        """
        trainer, spec = module.trainer, self.optimizer
        # Lightning cannot clip a fused optimizer's gradients under mixed precision, and fused SGD
        # starts from uninitialized momentum if float16's loss scaler skips the first step.
        can_fuse = not trainer.gradient_clip_val and trainer.precision != "16-mixed"
        is_fused = can_fuse and spec.has_parameter("fused") and "foreach" not in spec.options
        groups = self._build_parameter_groups(module, replaced_sites)
        optimizer = spec.build(groups, **({"fused": True} if is_fused else {}))
        require(
            isinstance(optimizer, Optimizer),
            f"The _target_ of optimizer={spec.name} must build a torch.optim.Optimizer, but it "
            f"returned an object of type {type(optimizer).__name__}.",
        )
        if self.scheduler is None:
            return {"optimizer": optimizer}
        arguments = {}
        if self.scheduler.has_parameter("total_steps"):
            is_per_step = self.interval == "step"
            steps = trainer.estimated_stepping_batches if is_per_step else trainer.max_epochs or 0
            require(
                0 < steps < float("inf"),
                f"scheduler={self.scheduler.name} needs the total length of training, but "
                f"trainer.max_epochs={trainer.max_epochs}. Set trainer.max_epochs to a positive "
                "number or, if scheduler.interval=step, set trainer.max_steps.",
            )
            arguments["total_steps"] = steps
        scheduler = self.scheduler.build(optimizer, **arguments)
        # `FaceModule` steps a plateau scheduler itself.
        config = {"scheduler": scheduler, "interval": self.interval, "reduce_on_plateau": False}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _build_parameter_groups(
        self, module: Any, replaced_sites: Collection[str]
    ) -> list[dict[str, Any]]:
        backbone = module.backbone
        sites = [backbone.get_module(site) for site in (*backbone.sites, *replaced_sites)]
        no_decay = self._get_no_decay_parameters(list(module.modules()), sites)
        depths = compute_layer_depths(backbone) if self.layer_decay else {}
        groups: dict[tuple[float | None, bool], dict[str, nn.Parameter]] = defaultdict(dict)
        # The last layer comes first, so that the first group has the rate that is logged.
        for name, parameter in sorted(module.named_parameters(), key=lambda p: depths.get(p[1], 0)):
            rate = None if name.startswith("backbone.") else self.head_lr
            if self.layer_decay and (depth := depths.get(parameter)):
                rate = self.optimizer.options["lr"] * self.layer_decay**depth
            if parameter.requires_grad:
                groups[rate, parameter in no_decay][name] = parameter
        return [
            {"params": list(parameters.values()), "param_names": list(parameters)}
            | ({} if rate is None else {"lr": rate})
            | ({"weight_decay": 0.0} if has_no_decay else {})
            for (rate, has_no_decay), parameters in groups.items()
        ]

    def _get_no_decay_parameters(
        self, modules: list[nn.Module], sites: list[nn.Module]
    ) -> set[nn.Parameter]:
        activations = [*sites, *(m for m in modules if isinstance(m, ACTIVATION_TYPES))]
        norms = [m for m in modules if type(m).__name__.endswith(_NORM_CLASS_SUFFIXES)]
        named = [item for module in modules for item in module.named_parameters(recurse=False)]
        by_kind = {
            "activation": {p for module in activations for p in module.parameters()},
            "norm": {p for module in norms for p in module.parameters()},
            "bias": {parameter for name, parameter in named if name.endswith("bias")},
        }
        return {parameter for kind in self.no_decay for parameter in by_kind[kind]}


def compute_layer_depths(backbone: Backbone) -> dict[nn.Parameter, int]:
    """Map each parameter of `backbone` to the number of trainable layers that run after its layer.

    This number is the exponent for layer-wise learning rate decay. A layer is a child module of the
    network with a trainable parameter of two or more dimensions, such as a convolution or a
    residual block; `nn.Sequential` and `nn.ModuleList` are flattened first. A normalization or
    activation module belongs to the preceding layer. A parameter outside all layers, such as a
    position embedding, belongs to the first layer.
    """
    positions = {backbone.get_module(name): i for i, name in enumerate(backbone.execution_order)}
    network = backbone.layers.get_submodule(backbone.path_prefix.removesuffix("."))
    executed = (layer for layer in _iter_layers(network) if layer in positions)
    layer_count, layer_indices = 0, dict[nn.Parameter, int]()
    for layer in sorted(executed, key=positions.__getitem__):
        layer_count += any(p.ndim > 1 and p.requires_grad for p in layer.parameters())
        layer_indices |= dict.fromkeys(layer.parameters(), max(layer_count, 1))
    return {p: max(layer_count, 1) - layer_indices.get(p, 1) for p in backbone.parameters()}


def _iter_layers(network: nn.Module) -> Iterator[nn.Module]:
    for child in network.children():
        if type(child) in (nn.Sequential, nn.ModuleList):
            yield from _iter_layers(child)
        else:
            yield child
