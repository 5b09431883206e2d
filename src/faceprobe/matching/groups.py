"""Makes a group of similar images count as one image, in averages, samples and rankings.

Throughout, `groups` is the (N,) integer group index of each image of a data set. None means that
every image is in a group of its own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def compute_group_weights(groups: np.ndarray | None, indices: np.ndarray) -> np.ndarray:
    """Return a float64 weight for each image in `indices`, such that each group's sum is 1."""
    if groups is None:
        return np.ones(len(indices))
    _, inverse, sizes = np.unique(groups[indices], return_inverse=True, return_counts=True)
    return 1 / sizes[inverse]


def compute_group_mean(groups: np.ndarray | None, indices: ArrayLike, scores: ArrayLike) -> float:
    """Return the mean `scores` of the images `indices`, with a weight of 1 for each group."""
    weights = compute_group_weights(groups, np.asarray(indices))
    return float(np.average(np.asarray(scores), weights=weights))


def build_weight_column(groups: np.ndarray | None, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `weight` column of a table with a row for each image in `indices`.

    The result is empty if `groups` is None, because a table without the column is unweighted.
    """
    return {} if groups is None else {"weight": compute_group_weights(groups, indices)}


def draw_one_per_group(
    groups: np.ndarray | None, indices: np.ndarray, seed: Sequence[int]
) -> np.ndarray:
    """Return one random image of each group among `indices`, in the order of `indices`.

    Args:
        groups: The group index of each image of the data set, or None.
        indices: The indices of the images to draw from.
        seed: The non-negative integers that determine the draw.
    """
    if groups is None:
        return indices
    shuffled = np.random.default_rng(seed).permutation(len(indices))
    first_positions = np.unique(groups[indices[shuffled]], return_index=True)[1]
    return indices[np.sort(shuffled[first_positions])]


class GroupColumns:
    """Merges the N columns of a distance matrix into G columns, one for each group of images.

    Args:
        groups: (N,) the group index of each column's image.

    Attributes:
        first_indices: (G,) the first image of each group.
        columns: (N,) the merged column of each image.
    """

    def __init__(self, groups: np.ndarray) -> None:
        _, self.first_indices, self.columns, sizes = np.unique(
            groups, return_index=True, return_inverse=True, return_counts=True
        )
        order, starts = np.argsort(self.columns, kind="stable"), np.cumsum(sizes) - sizes
        # The second image of each group that has one, then the third, and so on.
        self._later_indices = [order[starts[sizes > n] + n] for n in range(1, sizes.max(initial=0))]

    def merge(self, band: Any) -> Any:
        """Return the (Q, G) mean distance to each group, given the (Q, N) array or tensor `band`.

        The minimum would give a group one more chance of a high rank for each of its images.
        """
        first = self.first_indices
        # Indexing an array's columns would return them in column-major order.
        means = band.take(first, axis=1) if isinstance(band, np.ndarray) else band[:, first]
        for count, indices in enumerate(self._later_indices, 2):
            columns = self.columns[indices]
            means[:, columns] += (band[:, indices] - means[:, columns]) / count
        return means
