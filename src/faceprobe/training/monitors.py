"""Callbacks that log activation statistics and learned scalars, and display training progress."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from torch import Tensor, nn

from faceprobe.models.backbones.sites import Site
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.lightning_internals import log_scalars
from faceprobe.training.module import FaceModule

_SAMPLED_GRID_SIDE = 14  # A larger feature map is sampled on a grid of about this side.


def find_learned_values(module: FaceModule, sites: Sequence[str]) -> dict[str, nn.Parameter]:
    """Return, by name, the trainable parameters of `module` whose values are logged in training.

    These are the parameters of the backbone's activation modules that `sites` names, and all
    single-element parameters outside the backbone, such as a learned logit scale.
    """
    of_sites = {
        f"{site}.{name}": parameter
        for site in sites
        for name, parameter in _get_activation(module, site).named_parameters()
    }
    scalars = {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.numel() == 1 and not name.startswith("backbone.")
    }
    return {name: value for name, value in (of_sites | scalars).items() if value.requires_grad}


class ModelMonitor(LowOverheadCallback):
    """A callback that logs activation statistics and learned parameter values at each validation.

    `active/NAME` is the percentage of activation module NAME's outputs that are positive on the
    validation images. `learned/NAME` is the mean of a trainable activation parameter, or the value
    of a trainable scalar outside the backbone.

    Args:
        sites: The names of the backbone's activation modules to monitor.
    """

    def __init__(self, sites: Sequence[str]) -> None:
        self._sites, self._hooks = sites, ExitStack()
        self._counts: dict[str, tuple[Any, int]] = {}  # (outputs above zero, all outputs)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        assert isinstance(pl_module, FaceModule)
        for site in self._sites if dataloader_idx == 0 else ():
            hook = partial(self._count_active_outputs, site)
            self._hooks.enter_context(_get_activation(pl_module, site).register_forward_hook(hook))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._hooks.close()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        counts, self._counts = self._counts, {}
        values = {
            f"active/{site}": 100 * active / total for site, (active, total) in counts.items()
        }
        for name, parameter in find_learned_values(pl_module, self._sites).items():
            values[f"learned/{name}"] = parameter.detach().float().mean()
        if values:
            means = trainer.strategy.reduce(torch.stack(list(values.values()))).cpu()
            log_scalars(trainer, dict(zip(values, means, strict=True)))

    def _count_active_outputs(self, site: str, _: nn.Module, __: Any, output: Tensor) -> None:
        if output.ndim == 4:
            step = max(1, output.shape[2] // _SAMPLED_GRID_SIDE)
            output = output[:, :, step // 2 :: step, step // 2 :: step]
        active, total = self._counts.get(site, (0, 0))
        self._counts[site] = active + (output > 0).count_nonzero(), total + output.numel()


def _get_activation(module: FaceModule, site: str) -> nn.Module:
    activation = module.backbone.get_module(site)
    return activation.activation if isinstance(activation, Site) else activation


class TransientProgressBar(TQDMProgressBar):
    """A training progress bar that is erased from the terminal when training ends.

    A sweep uses it so that its output has only one line for each job.
    """

    def init_train_tqdm(self) -> Any:
        bar = super().init_train_tqdm()
        bar.leave = False
        return bar
