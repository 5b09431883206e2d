"""Saves training checkpoints atomically, with a minimum time interval between saves."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan, lcm
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from faceprobe.errors import UserError, require
from faceprobe.models.weight_files import load_torch_file
from faceprobe.resources import count_free_gpu_bytes
from faceprobe.runs.jobs import BEST_CHECKPOINT_FILENAME, LAST_CHECKPOINT_FILENAME
from faceprobe.storage.atomic import write_atomically
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.history import History
from faceprobe.training.lightning_internals import uncount_current_batch
from faceprobe.training.module import FaceModule
from faceprobe.training.progress import is_last_epoch
from faceprobe.training.seeding import RESEED_INTERVAL


@dataclass(frozen=True)
class CheckpointPolicy:
    """Settings for how often training saves checkpoints, and how it selects the best one.

    Attributes:
        every_seconds: The minimum time between two periodic saves, in seconds.
        keep: Whether to also save checkpoints when training ends, regardless of `every_seconds`.
        monitor: The name of the validation metric that selects the weights for `best.ckpt`. If
            None, `best.ckpt` is not written.
        is_maximized: Whether higher values of `monitor` are better.
    """

    every_seconds: float
    keep: bool
    monitor: str | None
    is_maximized: bool


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Lightning plugin that writes each checkpoint to a temporary file and then renames it.

    A failed write therefore leaves the previous checkpoint intact, which Lightning's default plugin
    does not guarantee.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        try:
            with write_atomically(Path(path)) as partial, partial.open("wb") as file:
                torch.save(_to_builtin_types(checkpoint), file)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
            cause = getattr(error.__context__ or error, "strerror", None) or error
            note = "The previous checkpoint is intact. " if Path(path).exists() else ""
            raise UserError(
                f"Could not write the checkpoint {path} ({cause}).\n{note}Check the free disk "
                "space and the directory's permissions, then run the same command again."
            ) from error


def _to_builtin_types(value: Any) -> Any:
    """Recursively convert NumPy scalars to Python scalars, and `Path` objects to strings.

    A custom callback or module may add such values to a checkpoint, and
    `torch.load(weights_only=True)` cannot load them.
    """
    if type(value) is dict:
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_builtin_types, value))
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else value


class TimedCheckpoint(Checkpoint, LowOverheadCallback):
    """A callback that saves `last.ckpt` and `best.ckpt` at a time interval, even mid-epoch.

    The weights with the best validation score are kept in memory until the next save. Lightning's
    `ModelCheckpoint` would write them at every improvement, which for VGG-16 takes longer than an
    epoch with frozen layers.

    Args:
        directory: The directory to write the checkpoints to.
        history: Provides the metrics of all validations so far, to determine which is the best.
        policy: The save interval, and the metric that selects `best.ckpt`.
    """

    def __init__(self, directory: Path, history: History, policy: CheckpointPolicy) -> None:
        self._directory, self._history, self._policy = directory, history, policy
        self._unsaved_best: dict[str, Any] | None = None
        self._last_save_time, self._has_stopped = time.monotonic(), False

    @property
    def state_key(self) -> str:
        """The key under which a checkpoint stores this callback's state.

        It differs from the class name so that existing checkpoints remain loadable.
        """
        return "SpacedCheckpoint"

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning does not restore an early stop, and would train a resumed run past it.
        trainer.should_stop = self._has_stopped

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_save_time = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        if not trainer.strategy.broadcast(trainer.is_global_zero and self._is_latest_best(trainer)):
            return
        self._unsaved_best = None  # Frees the previous copy first.
        state = self._copy_validated_state(pl_module)  # A sharded head needs every process.
        if trainer.is_global_zero:
            epoch = self._history.validations[-1]["epoch"]
            self._unsaved_best = pl_module.build_checkpoint_entries("best", state) | {
                "epoch": epoch
            }

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        can_resume = batch_idx % lcm(RESEED_INTERVAL, trainer.accumulate_grad_batches) == 0
        if batch_idx and can_resume and self._is_due(trainer):
            with uncount_current_batch(trainer):
                self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        self._has_stopped = trainer.should_stop
        if is_last_epoch(trainer):
            self._save_final(trainer, pl_module)
        elif self._is_due(trainer):
            self._save(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"has_stopped": self._has_stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._has_stopped = state_dict["has_stopped"]

    def _copy_validated_state(self, module: FaceModule) -> dict[str, torch.Tensor]:
        return copy_tensors(module.build_checkpoint_entries("best")["state_dict"], module.device)

    def _is_latest_best(self, trainer: Trainer) -> bool:
        """Return whether the latest validation has the best value so far of the monitored metric.

        A tie with an earlier validation does not count as an improvement.
        """
        monitor, rows = self._policy.monitor, self._history.validations
        if not (monitor and rows) or (trainer.sanity_checking and monitor not in rows[-1]):
            return False
        require(
            monitor in rows[-1],
            "checkpoints.monitor must name a metric that is logged during validation "
            f"({', '.join(rows[-1])}), not {monitor}.",
        )
        scored = [row for row in rows if monitor in row and not isnan(row[monitor])]
        select = max if self._policy.is_maximized else min
        return select(scored, key=lambda row: row[monitor], default=None) is rows[-1]

    def _is_due(self, trainer: Trainer) -> bool:
        elapsed = time.monotonic() - self._last_save_time
        return trainer.strategy.broadcast(elapsed >= self._policy.every_seconds)

    def _save(self, trainer: Trainer) -> None:
        if best := self._unsaved_best:  # First, because the history in last.ckpt refers to it.
            best["state_dict"] = {key: value.cpu() for key, value in best["state_dict"].items()}
            path = self._directory / BEST_CHECKPOINT_FILENAME
            trainer.strategy.checkpoint_io.save_checkpoint(best, path)
            self._unsaved_best = None
        trainer.save_checkpoint(self._directory / LAST_CHECKPOINT_FILENAME, weights_only=False)
        self._last_save_time = time.monotonic()

    def _save_final(self, trainer: Trainer, module: FaceModule) -> None:
        self._has_stopped = trainer.should_stop
        if self._policy.keep:
            if trainer.ckpt_path and trainer.is_global_zero:
                self._refresh_best_metadata(module)
            self._save(trainer)

    def _refresh_best_metadata(self, module: FaceModule) -> None:
        """Schedule a rewrite of the existing `best.ckpt` with the current metadata of `module`.

        When a finished run is resumed with more epochs and does not improve, `best.ckpt` would
        otherwise keep the metadata of the shorter run. Its weights do not change.
        """
        path = self._directory / BEST_CHECKPOINT_FILENAME
        if not self._unsaved_best and path.exists():
            best = load_torch_file(path)
            self._unsaved_best = best | module.build_checkpoint_entries("best", best["state_dict"])


def copy_tensors(state: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, Any]:
    """Return a copy of the state dict `state`, in GPU memory if it is small, or else on the CPU.

    The copy is on `device` if that is a GPU and the tensors need at most 5% of its free memory.
    """
    byte_count = sum(tensor.nbytes for tensor in state.values())
    if device.type != "cuda" or byte_count > 0.05 * count_free_gpu_bytes(device):
        device = torch.device("cpu")
    return {key: tensor.to(device, copy=True) for key, tensor in state.items()}


def delete_checkpoints(directory: Path) -> None:
    """Delete `last.ckpt` and `best.ckpt` from `directory`, if they exist."""
    for filename in (LAST_CHECKPOINT_FILENAME, BEST_CHECKPOINT_FILENAME):
        (directory / filename).unlink(missing_ok=True)
