"""Summarizes a table of per-sample scores as `results.csv` rows with 95% confidence intervals.

The rate at an estimated threshold, such as TAR@FAR, is not a mean of independent scores. Its table
therefore has a second column of jackknife pseudovalues, whose mean is the rate and whose variation
over identities includes the error of the threshold.
"""

from dataclasses import replace
from math import nan

import numpy as np
import pandas as pd

from faceprobe.evaluation.subgroups import estimate_mean
from faceprobe.runs.metric_specs import Metric
from faceprobe.runs.results import PSEUDOVALUE_SUFFIX, Row


def compute_pseudovalues(rate: float, influences: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (N,) pseudovalues in percent, whose mean with the given `weights` is `rate`.

    Args:
        rate: The estimated rate, as a fraction.
        influences: (N,) each sample's contribution to the rate's error. They sum to 0.
        weights: (N,) each sample's weight in the table of per-sample scores.
    """
    return 100 * (rate + influences * weights.sum() / weights)


def summarize_outcomes(outcomes: pd.DataFrame, metric: Metric) -> Row:
    """Return the `value`, `lower_bound` and `upper_bound` of `metric`, by resampling identities.

    The value is NaN if `outcomes` has no column for the metric, which is then not measurable.
    """
    row: Row = {"metric": metric.name}
    if metric.name not in outcomes:
        return row | {"value": nan}
    row |= estimate_mean(outcomes, metric)
    if (column := metric.name + PSEUDOVALUE_SUFFIX) in outcomes:
        # Pseudovalues are unbounded, so they get a t interval. That has no width if no sample is an
        # error, so it only extends the interval at a fixed threshold.
        unbounded = metric._replace(name=column, spec=replace(metric.spec, unit=None))
        estimate = estimate_mean(outcomes, unbounded)
        row["value"] = round(estimate["value"], 10)
        row["lower_bound"] = np.clip(estimate["lower_bound"], 0, row["lower_bound"])
        row["upper_bound"] = np.clip(estimate["upper_bound"], row["upper_bound"], 100)
    return row
