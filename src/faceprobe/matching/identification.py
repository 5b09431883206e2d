"""1:N identification: searches a gallery for each probe, and scores the ranks of the probe's mates.

A mate is a gallery entry with the probe's identity. A probe that has none is non-mated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faceprobe.matching.distances import (
    Device,
    ValidatedVectors,
    iter_distance_bands,
    select_ranking_device,
)
from faceprobe.matching.groups import GroupColumns
from faceprobe.matching.screened_search import rank_mates
from faceprobe.matching.search import compute_relevant_ranks, select_nearest_columns

# Screening makes a pass for each mate, so it pays only in a large gallery with few mates a probe.
_MIN_SCREENED_SIZE = 20_000
_MAX_SCREENED_MATES = 8


@dataclass(frozen=True)
class GallerySearch:
    """The results of searching one gallery for Q probes.

    Attributes:
        mate_ranks: (Q, R) the 1-based ranks of each probe's mates, ascending and padded with
            infinity.
        nearest_indices: (Q,) the index in the gallery of each probe's nearest entry.
        nearest_distances: (Q,) float32, the distance to that entry.
    """

    mate_ranks: np.ndarray
    nearest_indices: np.ndarray
    nearest_distances: np.ndarray

    @property
    def is_mated(self) -> np.ndarray:
        """(Q,) bool, whether each probe has a mate in the gallery."""
        return np.isfinite(self.mate_ranks[:, 0])

    @property
    def hit_distances(self) -> np.ndarray:
        """(Q,) the distance to the nearest entry if that is a mate, and otherwise infinity."""
        return np.where(self.mate_ranks[:, 0] == 1, self.nearest_distances, np.inf)


def search_gallery(
    probes: np.ndarray,
    probe_labels: np.ndarray,
    gallery: np.ndarray,
    gallery_labels: np.ndarray,
    distance: str,
    gallery_groups: np.ndarray | None = None,
    device: Device = None,
) -> GallerySearch:
    """Rank the whole gallery for each probe, by exhaustive search.

    Args:
        probes: (Q, D) feature vectors.
        probe_labels: (Q,) int64, each probe's identity label, from 0.
        gallery: (N, D) feature vectors.
        gallery_labels: (N,) int64, each gallery entry's identity label.
        distance: The name of the distance function, one of `DISTANCES`.
        gallery_groups: (N,) an index that is equal for similar entries, which then take one rank
            together. None if there are none.
        device: The device to compute on. None means the CPU.
    """
    device = select_ranking_device(device, probes, gallery)
    probe_vectors = ValidatedVectors.from_array(probes, distance, "the probes", device)
    gallery_vectors = ValidatedVectors.from_array(gallery, distance, "the gallery", device)
    groups = None
    if gallery_groups is not None and len(np.unique(gallery_groups)) < len(gallery):
        groups = GroupColumns(gallery_groups)
    entries = groups.first_indices if groups else np.arange(len(gallery))
    gallery_labels = gallery_labels[entries]
    # Mates often precede distractors, so breaking ties by index would reward a constant embedding.
    permutation = np.random.RandomState(0).permutation(len(entries))
    tie_order = np.argsort(permutation)
    mate_counts = np.bincount(gallery_labels, minlength=probe_labels.max() + 1)[probe_labels]
    can_screen = distance == "cosine" and not (device or groups)
    has_few_mates = mate_counts.mean() <= _MAX_SCREENED_MATES
    if can_screen and has_few_mates and len(gallery) >= _MIN_SCREENED_SIZE:
        mates = _list_mates(probe_labels, gallery_labels, mate_counts)
        return GallerySearch(*rank_mates(probe_vectors, gallery_vectors, mates, tie_order))
    ranks = np.empty((len(probes), max(mate_counts.max(), 1)))
    indices, distances = np.empty(len(probes), np.int64), np.empty(len(probes), np.float32)
    band: Any
    for span, band in iter_distance_bands(probe_vectors, gallery_vectors, distance):
        band = groups.merge(band) if groups else band
        excluded = np.full(len(band), -1)
        ranks[span] = compute_relevant_ranks(
            band, tie_order, excluded, probe_labels[span], gallery_labels, ranks.shape[1]
        )
        indices[span] = permutation[select_nearest_columns(band, 1, tie_order, excluded)[:, 0]]
        nearest = band[np.arange(len(band)), indices[span]]
        distances[span] = nearest.cpu() if device else nearest
    return GallerySearch(ranks, entries[indices], distances)


def _list_mates(
    probe_labels: np.ndarray, gallery_labels: np.ndarray, mate_counts: np.ndarray
) -> np.ndarray:
    """Return the (Q, R) gallery indices of each probe's `mate_counts` mates, padded with -1."""
    order, offsets = np.argsort(gallery_labels), np.arange(max(mate_counts.max(), 1))
    starts = np.searchsorted(gallery_labels[order], probe_labels)
    mates = order.take(starts[:, None] + offsets, mode="clip")
    return np.where(offsets < mate_counts[:, None], mates, -1)


def compute_probe_scores(mate_ranks: np.ndarray, ks: Sequence[int]) -> dict[str, np.ndarray]:
    """Return the (Q,) scores of mated probes in percent, for each closed-set metric by name.

    `map` averages the precision at each mate. `trapezoidal_map` averages it with the precision one
    rank earlier, which is 1 before the first rank.

    Args:
        mate_ranks: (Q, R) the 1-based ranks of each probe's mates, padded with infinity.
        ks: The cutoffs of the metrics `rank_K`: whether a mate is among the K nearest entries.
    """
    hit_counts = np.arange(1, mate_ranks.shape[1] + 1)
    precisions = hit_counts / mate_ranks
    previous = np.where(mate_ranks == 1, 1, (hit_counts - 1) / np.maximum(mate_ranks - 1, 1))
    mate_counts = np.isfinite(mate_ranks).sum(axis=1)
    scores = {f"rank_{k}": mate_ranks[:, 0] <= k for k in ks}
    scores["map"] = precisions.sum(axis=1) / mate_counts
    scores["trapezoidal_map"] = (precisions + previous).sum(axis=1) / (2 * mate_counts)
    return {name: 100.0 * values for name, values in scores.items()}
