"""Records all metrics that a training run logs, and preserves them when the run is resumed."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from faceprobe.runs.metric_specs import HELD_OUT_PREFIX
from faceprobe.runs.results import Row, write_csv
from faceprobe.runs.tracking import log_image, log_summary
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.lightning_internals import get_pending_epoch_metrics
from faceprobe.training.progress import is_partial_validation

EPOCHS_FILENAME, STEPS_FILENAME = "epochs.csv", "steps.csv"
_TRAINING_SUBSET_METRICS = ("train_loss", "train_error")
_MIN_WRITE_INTERVAL_SECONDS = 1.0


class History(Logger, LowOverheadCallback):
    """A Lightning logger and callback that writes logged metrics to `epochs.csv` and `steps.csv`.

    It also sends the trainer's other loggers, such as wandb, the job's configuration, the metrics
    of the validation before training (as epoch 0) and, on resuming, all metrics logged before the
    checkpoint. Each logger therefore has the metrics of the entire run.

    Args:
        directory: The directory to write the CSV files to.
        job_config: The job's resolved configuration, which is logged as hyperparameters.
        images: Image files to send to the trainer's other loggers when training starts.

    Attributes:
        validations: One dict of metric values for each validation so far.
    """

    name = version = ""

    def __init__(
        self, directory: Path, job_config: dict[str, Any], images: Sequence[Path] = ()
    ) -> None:
        self.path, self.validations = directory / EPOCHS_FILENAME, list[Row]()
        self._job_config, self._images = job_config, images
        self._logged: list[tuple[int | None, Row]] = []  # (step, metrics)
        self._pending: list[tuple[int | None, Row]] = []
        self._is_validating, self._last_write_time = False, -_MIN_WRITE_INTERVAL_SECONDS

    def log_hyperparams(self, params: Any, *arguments: Any, **options: Any) -> None:
        """Ignore the hyperparameters, which are already saved in the job's `config.yaml`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._logged.append((step, row := round_metrics(metrics)))
        if self._is_validating:
            if self.has_validation(row["epoch"]):  # A callback has changed the weights since.
                row = self.validations.pop() | row
            self.validations.append(row)
            if time.monotonic() - self._last_write_time >= _MIN_WRITE_INTERVAL_SECONDS:
                self._write_epochs()

    def has_validation(self, epoch: float) -> bool:
        """Return whether the latest validation was at the fractional `epoch`."""
        return any(
            row["epoch"] == round_metrics({"epoch": epoch})["epoch"]
            for row in self.validations[-1:]
        )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loggers = [logger for logger in trainer.loggers if logger is not self]
        for logger in loggers:
            logger.log_hyperparams(self._job_config)
        for path in self._images:
            log_image(loggers, path)
        for logger in loggers:
            for step, metrics in self._logged:
                logger.log_metrics(metrics, step)
        self._write_epochs()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validating = True  # Lightning logs a validation between this hook and the next.

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking and not is_partial_validation(trainer):
            for logger in trainer.loggers:
                logger.log_metrics(round_metrics(trainer.callback_metrics), step=0)
        self._is_validating = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pending = []

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning sends an epoch's own metrics to the loggers only after its checkpoint.
        step, metrics = get_pending_epoch_metrics(trainer)
        if metrics:
            self._pending = [(step, round_metrics({"epoch": trainer.current_epoch, **metrics}))]

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._write_epochs()

    @rank_zero_only
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_epochs()
        log_summary(trainer.loggers, pd.DataFrame(self.validations))
        steps = [{"step": (step or 0) + 1} | row for step, row in self._logged if "lr" in row]
        write_csv(self.path.with_name(STEPS_FILENAME), pd.DataFrame(steps or {"step": []}))

    def state_dict(self) -> dict[str, Any]:
        return {"logged": self._logged + self._pending, "validations": self.validations}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._logged = state_dict["logged"]
        # A checkpoint of 0.2.0 has no list of validations, but each of them has an error.
        with_error = [row for _, row in self._logged if "val_error" in row]
        self.validations = state_dict.get("validations", with_error)

    @rank_zero_only
    def _write_epochs(self) -> None:
        if self.validations:
            write_csv(self.path, pd.DataFrame(self.validations))
            self._last_write_time = time.monotonic()


def round_metrics(metrics: Mapping[str, Any]) -> Row:
    """Return `metrics` rounded to 7 significant digits, which is the precision of float32.

    The keys are sorted by name, except that `epoch` comes first. A whole `epoch` becomes an int.
    """
    values = {name: float(f"{float(metrics[name]):.7g}") for name in sorted(metrics)}
    if (epoch := values.pop("epoch", None)) is None:
        return values
    return {"epoch": int(epoch) if epoch.is_integer() else epoch} | values


def build_result_rows(epochs: pd.DataFrame) -> list[Row]:
    """Convert `epochs`, which has a row per validation and a column per metric, to long format.

    Returns one `results.csv` row for each non-missing value, with the keys `metric`, `value`,
    `subset` (`train`, `val` or `held_out`) and `epoch`.
    """
    rows = []
    for scores in epochs.to_dict("records"):
        epoch = scores.pop("epoch")
        for key, value in scores.items():
            metric = str(key).removeprefix(HELD_OUT_PREFIX)
            subset = "train" if key in _TRAINING_SUBSET_METRICS else "val"
            subset = subset if metric == key else "held_out"
            if pd.notna(value):
                rows.append({"metric": metric, "value": value, "subset": subset, "epoch": epoch})
    return rows
