"""Reads the main score of a job, without pandas, which would take most of a listing's time."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from math import isnan
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from faceprobe.errors import CorruptFileError
from faceprobe.runs.metric_specs import HELD_OUT_PREFIX, Metric, ResultSpec
from faceprobe.runs.results import RESULTS_FILENAME, ROW_SETTINGS, SUBSET_KIND_COLUMNS

type _Row = dict[str, str]


class MainScores(NamedTuple):
    """A job's main `metric`, and in `values` its score for each combination of `ROW_SETTINGS`."""

    metric: Metric
    values: dict[tuple[str, ...], float]


def read_main_scores(job_directory: Path, spec: ResultSpec) -> MainScores | None:
    """Return a job's scores on the first headline metric of `spec`, or None if it has none.

    A score is the last epoch's, or else the mean over splits or folds. Subgroups do not count.

    Raises:
        CorruptFileError: If the `results.csv` in `job_directory` is missing or malformed.
    """
    path = job_directory / RESULTS_FILENAME
    try:
        lines = path.read_text("utf-8").splitlines(keepends=True)
        if not lines[-1].endswith("\n"):
            raise CorruptFileError(path)
        # A long training has thousands of rows, of which few have the usual main metric.
        candidates = [line for line in lines[1:] if f",{spec.main_key}," in line]
        main_rows = _parse_rows(lines[0], candidates, spec.main_key)
        return _select_main_scores(main_rows or _parse_rows(lines[0], lines[1:]), spec)
    except (OSError, ValueError, LookupError, TypeError, csv.Error) as error:
        raise CorruptFileError(path) from error


def _parse_rows(header: str, lines: Sequence[str], metric_key: str | None = None) -> list[_Row]:
    """Return the measured scores of the whole test set, for `metric_key` or else all metrics."""
    return [
        row
        for row in csv.DictReader([header, *lines])
        if metric_key in (None, _get_metric_key(row))
        and not isnan(float(row["value"] or "nan"))
        and not (row.get("subset") and row.keys() & SUBSET_KIND_COLUMNS)
    ]


def _get_metric_key(row: _Row) -> str:
    return HELD_OUT_PREFIX * (row.get("subset") == "held_out") + row["metric"]


def _select_main_scores(rows: list[_Row], spec: ResultSpec) -> MainScores | None:
    available = [spec.get_metric(key) for key in dict.fromkeys(map(_get_metric_key, rows))]
    if not (metrics := spec.select_headline_metrics(available)):
        return None
    rows = [row for row in rows if _get_metric_key(row) == metrics[0].key]
    if "epoch" in rows[0]:
        last_row = max(rows, key=lambda row: float(row["epoch"]))
        return MainScores(metrics[0], {(): float(last_row["value"])})
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.get(key, "") for key in ROW_SETTINGS)].append(float(row["value"]))
    return MainScores(metrics[0], {key: fmean(values) for key, values in groups.items()})
