"""Builds the ROC table of a job, and the notes on false accept rates that it cannot measure."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import pandas as pd

from faceprobe.formatting import format_count
from faceprobe.matching.thresholds import is_far_measurable

ROC_FILENAME = "roc.csv"
_MAX_ROC_POINT_COUNT = 500


def build_roc_table(
    method: str, genuine_distances: np.ndarray, impostor_distances: np.ndarray
) -> pd.DataFrame:
    """Return a method's rows of `roc.csv`: true accept rates at log-spaced false accept rates.

    Both rates are in percent. The lowest false accept rate is the lowest measurable one.

    Args:
        method: The name of the evaluated descriptor.
        genuine_distances: The distances of the pairs that show one identity.
        impostor_distances: The distances of the pairs that show two identities.
    """
    impostor_count = len(impostor_distances)
    counts = np.unique(np.geomspace(1, impostor_count, _MAX_ROC_POINT_COUNT).round().astype(int))
    thresholds = np.append(np.sort(impostor_distances)[counts[:-1]], np.inf)
    true_accept_counts = np.searchsorted(np.sort(genuine_distances), thresholds)
    return pd.DataFrame(
        {
            "method": method,
            "false_accept_rate": 100 * counts / impostor_count,
            "true_accept_rate": 100 * true_accept_counts / len(genuine_distances),
        }
    )


def describe_unmeasurable_rates(
    rates: Sequence[float], impostor_count: int, noun: str
) -> list[str]:
    """Return a note for each false accept rate that is too low to measure.

    Args:
        rates: The requested false accept rates, as fractions.
        impostor_count: The number of impostor trials.
        noun: The singular name of a trial, such as `impostor pair`.
    """
    return [
        f"A false accept rate of {rate:g} is not measurable with "
        f"{format_count(impostor_count, noun)}: it needs at least {ceil(1 / rate - 1e-9):,}."
        for rate in rates
        if not is_far_measurable(rate, impostor_count)
    ]
