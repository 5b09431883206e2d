"""Builds the Lightning strategy for training on several devices."""

from typing import Any

import torch
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

from faceprobe.errors import require, require_choice
from faceprobe.models.backbones.hooks import use_eval_mode
from faceprobe.resources import get_global_rank
from faceprobe.training.lightning_internals import set_start_method
from faceprobe.training.module import FaceModule


def build_strategy(requested: Any, module: FaceModule) -> DDPStrategy:
    """Return the DDP strategy for `module` that `requested`, a name or an instance, selects."""
    strategy = requested
    if requested in ("auto", "ddp", "ddp_spawn"):
        strategy = DDPStrategy(find_unused_parameters=_may_leave_parameters_unused(module))
    elif isinstance(requested, str) and requested.startswith("ddp"):
        require_choice("trainer.strategy", requested, StrategyRegistry.available_strategies())
        strategy = StrategyRegistry.get(requested)
    require(
        isinstance(strategy, DDPStrategy),
        f"trainer.strategy={requested} is not supported on several devices. Use a DDP strategy, "
        "or remove trainer.strategy.",
    )
    # Lightning's default would rerun the command line, and with it a whole sweep, per rank.
    set_start_method(strategy, "spawn" if get_global_rank() is None else "popen")
    return strategy


def _may_leave_parameters_unused(module: FaceModule) -> bool:
    """Return whether a trainable parameter may get no gradient, which DDP has to be told.

    A subclass's loss cannot run outside training, so it counts as such.
    """
    if type(module) is not FaceModule:
        return True
    head, size = module.head, module.backbone.size
    # Neither a head that is yet to be fitted nor one that is too large for one device can run here.
    skips_head = head.fits == "every_epoch" or head.uses_partial_fc
    network = module.backbone if skips_head else module
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with use_eval_mode(module):
        output = network(torch.zeros(2, size, size, 3, dtype=torch.uint8))
    return not output.requires_grad or any(
        gradient is None
        for gradient in torch.autograd.grad(output.sum(), parameters, allow_unused=True)
    )
