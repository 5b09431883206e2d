"""A callback that measures convergence speed as the area under the validation error curve."""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from faceprobe.matching.groups import compute_group_mean
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.lightning_internals import log_scalars
from faceprobe.training.module import FaceModule
from faceprobe.training.progress import is_partial_validation

ERROR_AREA_KEY = "val_error_area"

# One validation: its epoch, and each image's (N,) error and (N,) area up to that epoch.
type _CurvePoint = tuple[float, Tensor, Tensor]


class ErrorAreaCallback(LowOverheadCallback):
    """Logs `val_error_area`, the area under `val_error` so far, divided by the epochs it spans.

    The area follows the trapezoidal rule from the first validation, where the metric equals
    `val_error`. Each image's own area is added to `FaceModule.validation_outcomes`, from which a
    report computes the confidence interval.

    Args:
        similarity_groups: The data set's (N,) index that is equal for similar images, or None.
    """

    def __init__(self, similarity_groups: np.ndarray | None) -> None:
        self._similarity_groups = similarity_groups
        self._first_epoch = 0.0
        # The last two validations, because a repeated validation replaces the last one. None if
        # the run resumed from a checkpoint that lacks them, so that the area is unknown.
        self._points: list[_CurvePoint] | None = []

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        pl_module.collect_validation_outcomes()
        outcomes, epoch = pl_module.validation_outcomes, float(pl_module.count_epochs())
        if self._points is None or not outcomes or is_partial_validation(trainer):
            return
        errors = outcomes["val_error"].double()
        earlier = [point for point in self._points if point[0] < epoch][-1:]
        if earlier:
            [(previous_epoch, previous_errors, areas)] = earlier
            areas = areas + (epoch - previous_epoch) * (errors + previous_errors) / 2
            outcomes[ERROR_AREA_KEY] = areas / (epoch - self._first_epoch)
        else:
            self._first_epoch, areas = epoch, torch.zeros_like(errors)
            outcomes[ERROR_AREA_KEY] = errors
        self._points = [*earlier, (epoch, errors, areas)]
        mean = compute_group_mean(
            self._similarity_groups, outcomes["row"], outcomes[ERROR_AREA_KEY]
        )
        log_scalars(trainer, {ERROR_AREA_KEY: mean})

    def state_dict(self) -> dict[str, Any]:
        return {"first_epoch": self._first_epoch, "points": self._points}

    def on_load_checkpoint(self, *_: Any) -> None:
        self._points = None  # `load_state_dict` follows if the checkpoint has this state.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_epoch, self._points = state_dict["first_epoch"], state_dict["points"]
