"""A two-way random-effects model for the variance of a mean score over seeds and identities.

A measured score difference between two methods has two sources of variance. The variance due to the
random seed decreases with more seeds. The variance due to which identities the data set contains
does not.

In array shapes, S is the number of seeds and P the number of identities.
"""

from dataclasses import dataclass, replace
from math import sqrt
from typing import Self

import numpy as np

from faceprobe.reporting.statistics import (
    ALPHA,
    Estimate,
    compute_t_critical_value,
    compute_t_interval,
)

_MAX_SEED_COUNT = 1000
_POWER_QUANTILE = 0.84  # The standard normal quantile for a statistical power of 80%.
# The variance floor assumes one image that only the challenger gets wrong, and one that only the
# baseline gets wrong.
_FLOOR_IMAGE_COUNT = 2
# An identity also affects the scores of the identities that are confused with it. Its own images
# do not show that effect, so its variance component is raised by this fraction, set by simulation.
_IDENTITY_VARIANCE_INFLATION = 0.25


@dataclass(frozen=True)
class VarianceComponents:
    """The variance of a mean score over random seeds and identities, split by its source.

    With equal weights, the first three attributes are based on the mean squares of a two-way ANOVA,
    divided by the number of seeds times the number of identities.

    Attributes:
        seed_variance: The component estimated from the variation among the per-seed means.
        identity_variance: The component estimated from the variation among the per-identity means.
        residual_variance: The component that neither the seed nor the identity explains. It is
            included in both `seed_variance` and `identity_variance`.
        variance_floor: A constant added to the total variance, to account for errors so rare that
            the test set may contain none. It is 0 unless each image scores either 0 or 100.
        seed_count: The number of seeds.
        effective_identity_count: The number of equally weighted identities that would give the same
            precision as the actual, unequally weighted ones.
    """

    seed_variance: float
    identity_variance: float
    residual_variance: float
    variance_floor: float
    seed_count: int
    effective_identity_count: float

    @classmethod
    def from_scores(
        cls, values: np.ndarray, weights: np.ndarray, image_count: int | None = None
    ) -> Self:
        """Estimate the variance components of the weighted mean score, `(weights * values).sum()`.

        Args:
            values: (seeds, identities) float, each identity's mean score in each seed's run, in
                percentage points.
            weights: (seeds, identities) float, the weight of each value. Each row sums to 1 /
                seeds. A weight is 0 where a run did not test an identity.
            image_count: The number of distinct test images if each scores either 0 or 100. It
                determines `variance_floor`, which is 0 if this is None.
        """
        seed_count, identity_weights = len(values), weights.sum(0)
        centered = values - (weights * values).sum()
        residual_variance = _estimate_residual_variance(centered, weights)
        identity_variance = _estimate_identity_variance(centered, weights)
        excess_variance = max(identity_variance - residual_variance, 0)
        seed_sum_of_squares = ((weights * centered).sum(1) ** 2).sum()
        return cls(
            seed_variance=seed_sum_of_squares * seed_count / max(seed_count - 1, 1),
            identity_variance=identity_variance + _IDENTITY_VARIANCE_INFLATION * excess_variance,
            residual_variance=residual_variance,
            variance_floor=_FLOOR_IMAGE_COUNT * (100 / image_count) ** 2 if image_count else 0.0,
            seed_count=seed_count,
            effective_identity_count=1 / (identity_weights**2).sum(),
        )

    @property
    def total(self) -> float:
        """The variance of the mean score, combining the seed, identity and residual components."""
        return (
            max(self.seed_variance - self.residual_variance, 0)
            + max(self.identity_variance, self.residual_variance)
            + self.variance_floor
        )

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of the total variance, by Satterthwaite's approximation."""
        has_seed_effect = self.seed_count > 1 and self.seed_variance > self.residual_variance
        seed_term = self.seed_variance**2 / (self.seed_count - 1) if has_seed_effect else 0
        variance = max(self.identity_variance, self.residual_variance) + self.variance_floor
        identity_term = variance**2 / (self.effective_identity_count - 1)
        return max(self.total**2 / (seed_term + identity_term), 1)

    @property
    def is_zero(self) -> bool:
        """Whether the total variance is zero, apart from floating-point rounding error."""
        return self.total < 1e-18

    def compute_interval(self, mean: float) -> Estimate:
        """Return `mean` with a 95% t interval and p-value from the total variance.

        If the total variance is zero, the interval bounds and the p-value are None.
        """
        if self.is_zero:
            return Estimate(mean)
        return compute_t_interval(mean, sqrt(self.total), self.degrees_of_freedom)

    def with_seed_count(self, seed_count: int) -> Self:
        """Return the variance components expected if the experiment had `seed_count` seeds.

        The tested identities are assumed to stay the same.
        """
        ratio = self.seed_count / seed_count
        irreducible_variance = max(self.identity_variance - self.residual_variance, 0)
        residual_variance = self.residual_variance * ratio
        return replace(
            self,
            seed_variance=self.seed_variance * ratio,
            identity_variance=irreducible_variance + residual_variance,
            residual_variance=residual_variance,
            seed_count=seed_count,
        )

    def estimate_required_seed_count(self, difference: float, alpha: float = ALPHA) -> int | None:
        """Estimate the total number of seeds needed to detect a true score `difference`.

        The estimate is for a two-sided t-test with significance level `alpha` and 80% power. It is
        None if about 1,000 seeds would not be enough.
        """
        seed_count = self.seed_count
        while seed_count < _MAX_SEED_COUNT:
            seed_count += max(1, seed_count // 10)
            expected = self.with_seed_count(seed_count)
            critical_value = compute_t_critical_value(expected.degrees_of_freedom, alpha)
            if abs(difference) >= (critical_value + _POWER_QUANTILE) * sqrt(expected.total):
                return seed_count
        return None


def estimate_random_effects_mean(
    totals: np.ndarray, counts: np.ndarray, image_count: int | None = None
) -> tuple[Estimate, VarianceComponents]:
    """Estimate a mean score and its uncertainty, treating seeds and identities as random effects.

    Scores are averaged over the images of each seed's run, and then over the seeds.

    Args:
        totals: (seeds, identities) float, the sum of each identity's image scores in each run.
        counts: (seeds, identities), the number of images in each sum. No row or column may be all
            zero.
        image_count: The number of distinct test images if each scores either 0 or 100, else None.

    Returns:
        The mean with its 95% confidence interval and p-value, and the components of its variance.
    """
    values = totals / np.maximum(counts, 1e-12)
    weights = counts / counts.sum(1, keepdims=True) / len(counts)
    variance = VarianceComponents.from_scores(values, weights, image_count)
    return variance.compute_interval(float((weights * values).sum())), variance


def _estimate_identity_variance(centered: np.ndarray, weights: np.ndarray) -> float:
    """Estimate the variance of a weighted mean score that is due to the sampling of identities.

    `centered` has the (seeds, identities) scores minus their weighted mean. The result is the
    larger of two estimates, which are equal for equal `weights`. The leave-one-identity-out
    jackknife allows each identity a different variance, but is too small if the identities with the
    most images happen to score near the mean. The pooled-variance estimate covers that case.
    """
    identity_weights, sums = weights.sum(0), (weights * centered).sum(0)
    jackknife = ((sums / (1 - identity_weights)) ** 2).sum() * (1 - 1 / len(identity_weights))
    concentration = (identity_weights**2).sum()
    pooled = (sums**2 / identity_weights).sum() * concentration / (1 - concentration)
    return max(jackknife, pooled)


def _estimate_residual_variance(centered: np.ndarray, weights: np.ndarray) -> float:
    """Estimate the variance of a weighted mean score that neither seed nor identity explains.

    It is computed from the (seeds, identities) scores in `centered`, after subtracting each seed's
    mean and each identity's mean.
    """
    cell_count = np.count_nonzero(weights)
    degrees_of_freedom = cell_count - sum(weights.shape) + 1
    if degrees_of_freedom < 1:
        return 0.0
    residuals = centered
    weight_sums = [weights.sum(axis, keepdims=True) for axis in (0, 1)]
    for _ in range(10):  # One iteration is exact, unless the runs tested different identities.
        for axis, weight_sum in enumerate(weight_sums):
            residuals = residuals - (residuals * weights).sum(axis, keepdims=True) / weight_sum
    return float(((weights * residuals) ** 2).sum() * cell_count / degrees_of_freedom)
