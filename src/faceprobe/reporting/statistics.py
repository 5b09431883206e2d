"""Confidence intervals and hypothesis tests for paired differences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd

ALPHA = 0.05
# The sign-flip test enumerates all subsets up to this sample size, and samples them above it.
_MAX_EXACT_SAMPLE_SIZE = 15
_PERMUTATION_COUNT = 19_999


@dataclass(frozen=True)
class Estimate:
    """A mean, with the bounds of its 95% confidence interval and a two-sided p-value.

    The null hypothesis is that the true mean is 0. A bound or p-value that was not computed is
    None.
    """

    mean: float
    lower_bound: float | None = None
    upper_bound: float | None = None
    p_value: float | None = None

    def clip(self, limit: float) -> Estimate:
        """Return the estimate with its interval cut to the possible range, -`limit` to `limit`.

        The true mean lies in that range, so the interval contains it as often as before.
        """
        if self.lower_bound is None or self.upper_bound is None:
            return self
        lower_bound, upper_bound = max(self.lower_bound, -limit), min(self.upper_bound, limit)
        return replace(self, lower_bound=lower_bound, upper_bound=upper_bound)


def average_estimates(rows: pd.DataFrame) -> Estimate:
    """Return the mean of `rows.value`, with the means of their `lower_bound` and `upper_bound`.

    The result has no interval if the `rows` of `results.csv` have none.
    """
    mean, *bounds = rows.reindex(columns=["value", "lower_bound", "upper_bound"]).mean()
    return Estimate(mean) if np.isnan(bounds).any() else Estimate(mean, *bounds)


def compute_t_interval(mean: float, standard_error: float, degrees_of_freedom: float) -> Estimate:
    """Return `mean` with its 95% Student's t interval, and the two-sided p-value for a mean of 0.

    Args:
        mean: The sample mean.
        standard_error: The standard error of `mean`. It must be positive.
        degrees_of_freedom: The degrees of freedom of the t distribution, which may be fractional.
    """
    # This import takes 0.17 s, which commands that only print tables avoid.
    from scipy import special

    margin = compute_t_critical_value(degrees_of_freedom) * standard_error
    p_value = 2 * float(special.stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return Estimate(mean, mean - margin, mean + margin, p_value)


def compute_t_critical_value(degrees_of_freedom: float, alpha: float = ALPHA) -> float:
    """Return the critical value of a two-sided t-test at significance level `alpha`."""
    from scipy import special

    return float(special.stdtrit(degrees_of_freedom, 1 - alpha / 2))


def compute_corrected_t_interval(
    values: Sequence[float] | np.ndarray, test_to_train: float
) -> Estimate:
    """Return the mean of `values`, with a 95% interval and p-value from a corrected t-test.

    The correction (Nadeau and Bengio, 2003) increases the variance, because train/test splits of
    the same data overlap and so are not independent.

    Args:
        values: The (n,) score differences between two methods, one for each train/test split.
        test_to_train: The test set size divided by the training set size. The variance of the mean
            is `(1/n + test_to_train) * sample_variance`, so 0 gives the uncorrected t-test.
    """
    sample = np.asarray(values, float)
    mean, count = float(sample.mean()), len(sample)
    if count < 2:
        return Estimate(mean)
    standard_error = float(np.sqrt((1 / count + test_to_train) * sample.var(ddof=1)))
    if standard_error < 1e-9:
        # Error counts are discrete, so all splits can agree by chance. Use a sign test instead.
        return Estimate(mean, p_value=2.0 ** (1 - count) if abs(mean) > 1e-9 else 1.0)
    return compute_t_interval(mean, standard_error, count - 1)


def compute_sign_flip_interval(differences: Sequence[float] | np.ndarray) -> Estimate:
    """Return the mean of the (n,) paired `differences`, with a 95% interval and a p-value.

    The p-value is that of a two-sided sign-flip permutation test. The confidence interval contains
    every hypothesized mean that this test does not reject. Both are computed from the means of
    subsets of `differences` (Hartigan, 1969), and both are None if n is less than 6.
    """
    sample = np.asarray(differences, float)
    mean, count = float(sample.mean()), len(sample)
    if count <= _MAX_EXACT_SAMPLE_SIZE:
        mask_batches = iter([np.array(list(product((False, True), repeat=count)))])
    else:
        rng = np.random.default_rng(0)
        batch_sizes = np.diff([*range(0, _PERMUTATION_COUNT, 1000), _PERMUTATION_COUNT])
        mask_batches = (rng.integers(2, size=(size, count), dtype=bool) for size in batch_sizes)
    nonempty_batches = (masks[masks.any(axis=1)] for masks in mask_batches)
    subset_means = np.sort(
        np.concatenate([masks @ sample / masks.sum(axis=1) for masks in nonempty_batches])
    )
    subset_count = len(subset_means) + 1  # The empty subset is the observed sample.
    tail_count = 1 + min((subset_means <= 1e-9).sum(), (subset_means >= -1e-9).sum())
    p_value = min(1.0, 2 * float(tail_count) / subset_count)
    rank = int(ALPHA / 2 * subset_count)
    if not rank:  # With fewer than six values, no shift can be rejected.
        return Estimate(mean)
    return Estimate(mean, float(subset_means[rank - 1]), float(subset_means[-rank]), p_value)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Adjust the `p_values` by Holm's method, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    multipliers = np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * multipliers)
    return adjusted.clip(max=1).tolist()
