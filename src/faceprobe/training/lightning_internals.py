"""Wrappers for private PyTorch Lightning APIs that have no public equivalent.

pyproject.toml caps Lightning's version, and tests/test_private_apis.py fails when a private name
that is used here changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.connectors.logger_connector.result import _Metadata


class SrunEnvironment(SLURMEnvironment):
    """A `SLURMEnvironment` that does not require srun's `--ntasks-per-node` option.

    Lightning's check is disabled because `configure_processes` validates the process count itself.
    """

    @staticmethod
    def _validate_srun_variables() -> None:
        pass


@dataclass
class _LoggedScalar:
    """A final value, with the attributes that Lightning reads from the metrics that `log` makes."""

    meta: _Metadata
    _computed: torch.Tensor
    _forward_cache: torch.Tensor
    has_reset: bool = False
    is_tensor: bool = True

    def reset(self) -> None:
        self.has_reset = True


def log_scalars(
    trainer: Trainer, values: Mapping[str, float | torch.Tensor], prog_bar: bool = False
) -> None:
    """Log final values from a training step's hooks, or from `on_validation_epoch_end`.

    This has the effect of `LightningModule.log_dict`, which takes half a millisecond for each value
    to update a running mean, and copies a Python number to the GPU.

    Args:
        trainer: The running trainer.
        values: Numbers or scalar CPU tensors, by metric name. They are not reduced over processes.
        prog_bar: Whether the progress bar shows them too.
    """
    results: Any = trainer._results
    for name, value in values.items():
        meta = _Metadata(
            __name__, name, prog_bar, on_step=results.training, on_epoch=not results.training
        )
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(float(value))
        results[f"{__name__}.{name}"] = _LoggedScalar(meta, tensor, tensor)


def is_logged_step(trainer: Trainer) -> bool:
    """Return whether Lightning will send the current step's metrics to the loggers."""
    return trainer._logger_connector.should_update_logs


def get_pending_epoch_metrics(trainer: Trainer) -> tuple[int, Mapping[str, Any]]:
    """Return (step number, metrics) that Lightning will log after `on_train_epoch_end` returns.

    These are the epoch-level training metrics, which the loggers have not received yet.
    """
    step = trainer.fit_loop.epoch_loop._batches_that_stepped - 1
    return step, trainer._logger_connector.metrics["log"]


def get_next_epoch_index(trainer: Trainer) -> int:
    """Return the 0-based index of the epoch that `trainer` is training or is about to start.

    Unlike `trainer.current_epoch`, this is also correct directly after a checkpoint is restored.
    """
    progress: Any = trainer.fit_loop.epoch_progress.current
    return progress.processed


def count_completed_batches(trainer: Trainer) -> int:
    """Return the number of batches of the current epoch that have been trained on."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.processed


def schedule_validation_now(trainer: Trainer) -> None:
    """Make Lightning validate after the current batch, by setting the interval to one batch.

    The configured validation interval is not restored, so call this only at the end of training.
    """
    trainer.check_val_every_n_epoch, trainer.val_check_batch = None, 1
    trainer._val_check_time_interval = None  # type: ignore[attr-defined]


def run_validation(trainer: Trainer) -> None:
    """Run one more validation from `on_train_end`, with its usual hooks and logging.

    `trainer.validate` would start new processes and a new stage, with its own callback setup.
    """
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def set_start_method(strategy: DDPStrategy, start_method: Literal["popen", "spawn"]) -> None:
    """Set how `strategy` starts its processes, unless it forks them. Call it before `Trainer`."""
    if strategy._start_method != "fork":
        strategy._start_method = start_method


@contextmanager
def uncount_current_batch(trainer: Trainer) -> Iterator[None]:
    """Temporarily decrement Lightning's count of started batches, for saving a checkpoint.

    A checkpoint saved in `on_train_batch_start` resumes at the current batch, which would otherwise
    be counted twice.
    """
    progress = trainer.fit_loop.epoch_loop.batch_progress.total
    progress.ready -= 1
    try:
        yield
    finally:
        progress.ready += 1


def kill_spawned_processes(trainer: Trainer) -> None:
    """Kill the distributed training processes that `trainer` started, if there are any.

    Lightning leaves them running when the parent process is interrupted or fails.
    """
    for process in getattr(trainer.strategy.launcher, "procs", ()):
        process.kill()
