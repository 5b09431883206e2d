"""Defines `Result`: the output directory, scores and printable summary that a command returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from faceprobe.reporting.tables import Table
from faceprobe.runs.failures import JobFailure


@dataclass(frozen=True)
class Result:
    """The outcome of one job, or of a sweep.

    Attributes:
        folder: The job's output directory, or the sweep's, which has a subdirectory for each job.
        results: The job's `results.csv`, with one row per score. For a sweep, the rows of all its
            finished jobs.
        summary: The tables and lines that the command line prints.
        best: The best trial's directory after an optimizing sweep, such as Optuna's; else None.
        failures: The jobs of a sweep that failed.
        notes: Caveats about the job's scores, which `summary` also contains.
        was_finished: Whether an identical job had already finished, so that its results were read
            from disk instead of computed.
    """

    folder: Path
    results: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    summary: Sequence[Table | str] = field(default=(), repr=False)
    best: Path | None = None
    failures: Sequence[JobFailure] = ()
    notes: Sequence[str] = ()
    was_finished: bool = False

    def __str__(self) -> str:
        return "\n".join(
            item if isinstance(item, str) else item.to_markdown() for item in self.summary
        )
