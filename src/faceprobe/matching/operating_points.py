"""The true accept rate at a fixed false accept rate, and how much each sample influences it.

The threshold is estimated from the impostors, so the rate varies with the sampled impostors as well
as with the genuine comparisons. At a low false accept rate, a few impostors decide the threshold
and cause most of the variance.
"""

from dataclasses import dataclass
from math import ceil, sqrt
from typing import Self

import numpy as np

from faceprobe.matching.thresholds import compute_threshold_at_far


@dataclass(frozen=True)
class OperatingPoint:
    """One point of an ROC curve. A comparison is accepted if its distance is below `threshold`.

    Attributes:
        threshold: The distance threshold.
        true_accept_rate: The fraction of the genuine comparisons that are accepted.
        false_accept_rate: The fraction of the impostor comparisons that are accepted.
        slope: The increase in `true_accept_rate` for each additional false accept.
    """

    threshold: float
    true_accept_rate: float
    false_accept_rate: float
    slope: float

    @classmethod
    def from_distances(
        cls, genuine: np.ndarray, weights: np.ndarray, impostor: np.ndarray, max_rate: float
    ) -> Self:
        """Return the point with the highest threshold whose false accept rate is within a limit.

        Args:
            genuine: The distances of the genuine comparisons.
            weights: The weight of each genuine comparison.
            impostor: The distances of the impostor comparisons, in ascending order.
            max_rate: The limit, as a fraction. It must be measurable with that many impostors.
        """
        threshold = compute_threshold_at_far(impostor, max_rate)
        count = int(np.searchsorted(impostor, impostor.dtype.type(threshold)))
        # The slope is measured over two standard deviations of the count on each side.
        margin = ceil(2 * sqrt(max(count, 1)))
        low, high = max(count - margin, 0), min(count + margin, len(impostor) - 1)
        low_rate, rate, high_rate = (
            np.average(genuine < impostor[index], weights=weights) for index in (low, count, high)
        )
        return cls(threshold, rate, count / len(impostor), (high_rate - low_rate) / (high - low))

    def compute_genuine_influences(self, distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return each genuine comparison's contribution to the error of `true_accept_rate`.

        `distances` and `weights` are those that `from_distances` received. The result sums to 0.
        """
        return ((distances < self.threshold) - self.true_accept_rate) * weights / weights.sum()

    def compute_impostor_influences(
        self, false_accept_counts: np.ndarray, comparison_counts: np.ndarray | int
    ) -> np.ndarray:
        """Return each impostor's first-order contribution to the error of `true_accept_rate`.

        One with more `false_accept_counts` than expected for its `comparison_counts` contributes
        negatively, because it lowers the threshold for all. The result sums to 0.
        """
        return self.slope * (self.false_accept_rate * comparison_counts - false_accept_counts)
