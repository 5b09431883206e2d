"""Logs images and tables to experiment trackers, such as Weights & Biases and TensorBoard.

Lightning's base `Logger` class has no method for either.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from PIL import Image

from faceprobe.errors import require


@runtime_checkable
class _ImageLogger(Protocol):
    def log_image(self, key: str, images: list[str]) -> None: ...


@runtime_checkable
class _TableLogger(Protocol):
    def log_table(self, key: str, columns: list[str], data: list[list[Any]]) -> None: ...


@runtime_checkable
class _SummaryLogger(Protocol):
    def log_summary(self, validations: pd.DataFrame) -> None: ...


@runtime_checkable
class _ExperimentLogger(Protocol):
    experiment: Any


@runtime_checkable
class _SummaryWriter(Protocol):
    def add_image(self, tag: str, image: np.ndarray, *, dataformats: str) -> None: ...

    def add_text(self, tag: str, text: str) -> None: ...


@dataclass(frozen=True)
class _TensorBoardAdapter:
    """Adapts a TensorBoard `SummaryWriter` to the `log_image` and `log_table` methods.

    Their signatures match those of Lightning's `WandbLogger`, so callers can treat both alike.
    """

    writer: _SummaryWriter

    def log_image(self, key: str, images: list[str]) -> None:
        for path in images:
            with Image.open(path) as image:
                self.writer.add_image(key, np.asarray(image), dataformats="HWC")

    def log_table(self, key: str, columns: list[str], data: list[list[Any]]) -> None:
        # TensorBoard renders text as Markdown, which leaves indented lines as they are.
        text = pd.DataFrame(data, columns=columns).to_string(index=False)
        self.writer.add_text(key, indent(text, "    "))


def log_image(loggers: Iterable[Any], path: Path) -> None:
    """Log the image file at `path`, under its file stem, to the `loggers` that support images.

    Raises:
        UserError: If none of the `loggers` supports images.
    """
    receivers = [logger for logger in _wrap_loggers(loggers) if isinstance(logger, _ImageLogger)]
    require(
        receivers,
        "logger.images=true needs a logger that takes images. Set logger=wandb or "
        "logger=tensorboard, or remove logger.images=true.",
    )
    for logger in receivers:
        logger.log_image(path.stem, [str(path)])


def log_table(loggers: Iterable[Any], key: str, table: pd.DataFrame) -> None:
    """Log a DataFrame to each experiment logger that supports tables.

    Args:
        loggers: The job's loggers. Those that do not support tables are skipped.
        key: The name to log it under.
        table: The data to log. Its index is omitted.
    """
    for logger in _wrap_loggers(loggers):
        if isinstance(logger, _TableLogger):
            logger.log_table(key, list(table), to_table_rows(table))


def log_summary(loggers: Iterable[Any], validations: pd.DataFrame) -> None:
    """Send the table of a finished job's `validations` to the `loggers` that keep a summary."""
    for logger in loggers:
        if isinstance(logger, _SummaryLogger):
            logger.log_summary(validations)


def to_table_rows(table: pd.DataFrame) -> list[list[Any]]:
    """Return the rows of `table` as lists, with None for each missing value."""
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


def _wrap_loggers(loggers: Iterable[Any]) -> Iterator[Any]:
    for logger in loggers:
        experiment = logger.experiment if isinstance(logger, _ExperimentLogger) else None
        yield _TensorBoardAdapter(experiment) if isinstance(experiment, _SummaryWriter) else logger
