"""A group-sequential test of a score difference, which adds seeds at planned looks.

Each look has its own significance level, and the levels sum to 5%. So the false alarm rate is at
most 5%, and the interval covers in at least 95%, whichever look the test stops at.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import count
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from faceprobe.reporting.statistics import ALPHA, Estimate, compute_t_critical_value
from faceprobe.reporting.variance import VarianceComponents

# By seed count. They do not depend on `max_seeds`, so that raising it continues the same test.
# Each later look doubles the seeds, and takes half of what is left of `ALPHA`.
_LOOK_ALPHAS = {4: 0.004, 8: 0.008, 16: 0.013, 32: 0.02}
_MIN_SEEDS_FOR_PROJECTION = 8  # With fewer, the variance components are too noisy to extrapolate.
_UNLIMITED_SEED_COUNT = 10**6
# More seeds are futile if unlimited seeds would leave this fraction of the standard error.
_FUTILE_ERROR_RATIO = 0.8


class Look(NamedTuple):
    """One planned analysis: after `seed_count` seeds in all, at the significance level `alpha`."""

    seed_count: int
    alpha: float


class StopReason(StrEnum):
    """Why a comparison needs no more seeds."""

    CLEAR = "clear"
    NEGLIGIBLE = "within the margin"
    NEEDS_IDENTITIES = "needs more identities"


def plan_looks(max_seeds: int) -> list[Look]:
    """Return the looks up to `max_seeds`. A last look that is cut short keeps its planned level."""
    looks: list[Look] = []
    for exponent in count(2):
        alpha = _LOOK_ALPHAS.get(2**exponent) or (ALPHA - sum(look.alpha for look in looks)) / 2
        looks.append(Look(min(2**exponent, max_seeds), alpha))
        if 2**exponent >= max_seeds:
            break
    return looks


def evaluate_look(
    mean: float, variance: VarianceComponents, look: Look, margin: float, comparison_count: int = 1
) -> tuple[Estimate, StopReason | None]:
    """Return the interval of a score difference at one look, and the reason to stop there, if any.

    Args:
        mean: The mean difference over the seeds so far, in percentage points.
        variance: The variance of `mean`.
        look: The look.
        margin: The largest absolute difference that is of no interest.
        comparison_count: The number of comparisons that share the look's level equally.
    """
    half_width = _compute_half_width(variance, look.alpha / comparison_count)
    estimate = Estimate(mean, mean - half_width, mean + half_width).clip(100)
    reason = _classify_interval(mean, half_width, margin)
    if reason or look.seed_count < _MIN_SEEDS_FOR_PROJECTION:
        return estimate, reason
    limit = variance.with_seed_count(_UNLIMITED_SEED_COUNT)
    min_half_width = _compute_half_width(limit, max(_LOOK_ALPHAS.values()) / comparison_count)
    is_futile = limit.total >= _FUTILE_ERROR_RATIO**2 * variance.total
    if is_futile and not _classify_interval(mean, min_half_width, margin):
        return estimate, StopReason.NEEDS_IDENTITIES
    return estimate, None


def include_failed_seeds(
    variance: VarianceComponents | None, differences: Sequence[float]
) -> VarianceComponents:
    """Return the variance of the mean of `differences`, which has one value for each seed.

    A failed run has no per-identity scores, so `variance` covers only the seeds without a failure,
    and is None if there are too few of them. Its seed component is replaced by that of all seeds.
    """
    seed_count = len(differences)
    variance = variance or VarianceComponents(0, 0, 0, 0, seed_count, inf)
    seed_variance = float(np.var(differences, ddof=1)) / seed_count
    return replace(variance, seed_variance=seed_variance, seed_count=seed_count)


def _compute_half_width(variance: VarianceComponents, alpha: float) -> float:
    if variance.is_zero:
        return 0.0
    return compute_t_critical_value(variance.degrees_of_freedom, alpha) * sqrt(variance.total)


def _classify_interval(mean: float, half_width: float, margin: float) -> StopReason | None:
    if abs(mean) > half_width + 1e-9:
        return StopReason.CLEAR
    return StopReason.NEGLIGIBLE if abs(mean) + half_width <= margin else None
