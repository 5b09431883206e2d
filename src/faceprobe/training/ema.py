"""A callback that validates and saves an exponential moving average (EMA) of the model weights."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from faceprobe.errors import require
from faceprobe.training.module import FaceModule

_WARMUP_STEPS = 10


class ExponentialMovingAverage(Callback):
    """Updates an EMA of the trainable parameters and batch norm statistics at each optimizer step.

    The averaged weights replace the model's weights from the start of each validation until the
    next training batch. Validation scores, `best.ckpt` and the final `last.ckpt` therefore use the
    averaged weights. A head that is fitted in closed form every epoch, such as the RBF head, is
    refitted whenever the weights are swapped.

    Args:
        decay: The factor in `average = decay * average + (1 - decay) * weights`. At step t it is
            capped at `(1 + t) / (10 + t)`, so that the initial weights do not dominate a short run.
    """

    def __init__(self, decay: float = 0.999) -> None:
        require(
            0 <= decay < 1,
            "The decay of the exponential moving average (callbacks.ema.decay) must be at least 0 "
            f"and below 1, not {decay}.",
        )
        self.decay = decay
        self._module_tensors: list[Tensor] = []
        self._other_tensors: list[Tensor] = []  # The average, or while swapped the raw weights.
        self._is_swapped, self._last_step = False, 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not self._module_tensors:
            self._module_tensors = _list_averaged_tensors(pl_module)
            initial = self._other_tensors or self._module_tensors
            self._other_tensors = [
                torch.empty_like(tensor).copy_(value)
                for tensor, value in zip(self._module_tensors, initial, strict=True)
            ]
        if self._is_swapped:
            self._swap_tensors(pl_module)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if (step := trainer.global_step) > self._last_step:  # Not while gradients accumulate.
            decay, self._last_step = min(self.decay, (1 + step) / (_WARMUP_STEPS + step)), step
            get_ema_multi_avg_fn(decay)(self._other_tensors, self._module_tensors, None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module_tensors and not self._is_swapped:
            self._swap_tensors(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {
            "tensors": self._other_tensors,
            "is_swapped": self._is_swapped,
            "last_step": self._last_step,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._other_tensors = state_dict["tensors"]
        self._is_swapped, self._last_step = state_dict["is_swapped"], state_dict["last_step"]

    def _swap_tensors(self, module: LightningModule) -> None:
        assert isinstance(module, FaceModule)
        with torch.inference_mode(False), torch.no_grad():
            for tensor, other in zip(self._module_tensors, self._other_tensors, strict=True):
                previous = tensor.clone()
                tensor.copy_(other)
                other.copy_(previous)
        self._is_swapped = not self._is_swapped
        module.refit_head()


def _list_averaged_tensors(module: LightningModule) -> list[Tensor]:
    assert isinstance(module, FaceModule)
    statistics = [
        buffer
        for norm in module.backbone.batch_norms
        if norm.training
        for buffer in norm.buffers()
        if buffer.is_floating_point()
    ]
    return [p.detach() for p in module.parameters() if p.requires_grad] + statistics
