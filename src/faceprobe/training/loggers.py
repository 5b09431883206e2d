"""Subclasses of Lightning's CSV and Weights & Biases (wandb) loggers."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from pytorch_lightning import loggers
from pytorch_lightning.loggers.logger import rank_zero_experiment
from pytorch_lightning.utilities import rank_zero_only

from faceprobe.runs.results import escape_formula
from faceprobe.runs.tracking import to_table_rows
from faceprobe.runs.wandb_logger import WandbJobLogger
from faceprobe.training.history import round_metrics


class CSVLogger(loggers.CSVLogger):
    """A Lightning `CSVLogger` whose header holds no text that a spreadsheet would execute.

    A metric's name can start with the name of a user's file, such as `=pairs/accuracy`.
    """

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        super().log_metrics({escape_formula(name): metrics[name] for name in metrics}, step)


class WandbLogger(loggers.WandbLogger):
    """A Lightning `WandbLogger` that finishes its wandb run when training ends.

    Lightning's class leaves the run open, so all jobs of a sweep would log to the first job's run.
    This class delegates to a `WandbJobLogger`, and takes the same constructor arguments.
    """

    def __init__(
        self, save_dir: str, job_config: dict[str, Any], job_name: str, **options: Any
    ) -> None:
        super().__init__(save_dir=save_dir, name=job_name)
        self.job_logger = WandbJobLogger(save_dir, job_config, job_name, **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # The run starts in the process that logs, so there is none to pickle.

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `wandb.Run`, which is started on first access, with `epoch` as its charts' x-axis."""
        if self.job_logger.run is None:
            self.job_logger.get_run().define_metric("*", step_metric="epoch")
        return self.job_logger.run

    @property
    def version(self) -> str | None:
        """The id of the wandb run, or None if no run is active."""
        return self.job_logger.run and self.job_logger.run.id

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log `metrics` to wandb, rounded to 7 significant digits if all the values are numbers.

        Checkpoints store metrics with the same rounding, so the values that a resumed job logs
        again are identical to the original ones.
        """
        assert self.experiment
        if all(isinstance(value, int | float) for value in metrics.values()):
            metrics = round_metrics(metrics)
        self.job_logger.log_metrics(metrics, step)

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        assert self.experiment
        self.job_logger.log_hyperparams(params)

    @rank_zero_only
    def log_summary(self, validations: pd.DataFrame) -> None:
        """Add the table of `validations`, and their lowest `val_error`, to the run's summary."""
        import wandb

        summary, rows = self.experiment.summary, to_table_rows(validations)
        summary["results"] = wandb.Table(list(validations), rows, allow_mixed_types=True)
        if "val_error" in validations:
            summary["best_val_error"] = float(validations.val_error.min())

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """Finish the wandb run, and mark it as failed unless `status` is `success`."""
        self.job_logger.finalize(status)
