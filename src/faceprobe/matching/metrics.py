"""Retrieval metrics, computed from the ranks of each query's relevant images.

An image is relevant to a query if it is another image of the same identity. A group of similar
images counts as one image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faceprobe.errors import UserError, require
from faceprobe.matching.distances import (
    Device,
    ValidatedVectors,
    iter_distance_bands,
    select_ranking_device,
)
from faceprobe.matching.groups import GroupColumns, compute_group_weights
from faceprobe.matching.metric_specs import RETRIEVAL_METRIC_SPECS
from faceprobe.matching.search import compute_relevant_ranks, select_nearest_columns
from faceprobe.runs.metric_specs import find_metric_spec

TOP_MATCH_COUNT = 10


class NoRelevantImagesError(UserError):
    """Raised if retrieval cannot be scored because no query's identity has a second image."""


@dataclass(frozen=True)
class RetrievalScores:
    """Per-query retrieval scores, for the Q query images whose identity has another image.

    Attributes:
        query_indices: (Q,) the row index of each query in the feature matrix that was scored.
        labels: (Q,) the identity label of each query, numbered from 0.
        weights: (Q,) each query's weight in a mean. The weights of one group's images sum to 1.
        per_query: Maps each metric's name to the (Q,) scores of the queries, in percent.
        match_indices: (Q, up to `TOP_MATCH_COUNT`) the row indices of each query's nearest
            neighbors in the feature matrix, nearest first.
        unmatched_query_count: The number of queries that were not scored because their identity has
            no other image.
    """

    query_indices: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    per_query: dict[str, np.ndarray]
    match_indices: np.ndarray
    unmatched_query_count: int

    def compute_means(self) -> dict[str, float]:
        """Return a dict from each metric's name to its mean over the queries, in percent.

        A macro-averaged metric weights all identities equally; any other uses `weights`.
        """
        macro_weights = self.weights / np.bincount(self.labels, self.weights)[self.labels]
        means = {}
        for name, values in self.per_query.items():
            is_macro_averaged = find_metric_spec(RETRIEVAL_METRIC_SPECS, name).is_macro_averaged
            weights = macro_weights if is_macro_averaged else self.weights
            means[name] = float(np.average(values, weights=weights))
        return means


def score_retrieval(
    features: Any,
    labels: Any,
    ks: Sequence[int],
    distance: str,
    query_indices: np.ndarray | None = None,
    description: str = "the features",
    device: Device = None,
    groups: np.ndarray | None = None,
) -> RetrievalScores:
    """Rank all other images by distance from each query image, and return per-query metrics.

    A retrieved image counts as correct if it has the same identity label as the query.

    Args:
        features: (N, D) feature vectors, one for each image, as an array, a memory map or a tensor.
        labels: (N,) the identity label of each image.
        ks: The values of K for the metrics that score the top K results, such as `arp_at_K`
            (precision at K).
        distance: The name of the distance function, one of `DISTANCES`.
        query_indices: (Q,) the row indices of the images to use as queries. If None, every image is
            a query.
        description: What error messages call `features`, such as "descriptor fc7".
        device: The device to compute on. None means the CPU.
        groups: (N,) an index that is equal for similar images of one identity, or None. A group
            takes one rank, by its mean distance, and is not retrieved for its own images.

    Raises:
        NoRelevantImagesError: No query's identity has a second image.
    """
    require(
        len(ks) and min(ks) >= 1,
        f"ks, the cutoffs of the top-K retrieval metrics, must list one or more integers that are "
        f"each at least 1, not {list(ks)}.",
    )
    device = select_ranking_device(device, features)
    gallery = ValidatedVectors.from_array(features, distance, description, device)
    labels = np.unique(np.asarray(labels), return_inverse=True)[1]
    require(
        len(labels) == len(gallery),
        f"features has {len(gallery)} vectors, but labels has {len(labels)} entries. Pass one "
        "identity label for each vector.",
    )
    if query_indices is None:
        query_indices, queries = np.arange(len(gallery)), gallery
    else:
        queries = ValidatedVectors.from_array(
            gallery.array[query_indices], distance, description, device
        )
    columns = GroupColumns(np.arange(len(gallery)) if groups is None else groups)
    column_labels = labels[columns.first_indices]
    relevant_counts = np.bincount(column_labels)[labels[query_indices]] - 1
    if not relevant_counts.any():
        raise NoRelevantImagesError(
            "Retrieval cannot be scored, because no query image has another image of its identity "
            "to retrieve. Use data in which an identity has two or more images."
        )

    # Images are sorted by identity, so breaking ties by index would reward a constant descriptor.
    # RandomState's stream is the same in every NumPy version.
    permutation = np.random.RandomState(0).permutation(len(column_labels))
    tie_order = np.argsort(permutation)
    max_relevant_count = int(relevant_counts.max())
    match_count = min(TOP_MATCH_COUNT, len(column_labels) - 1)
    band_scores, band_matches = [], []
    for span, band in iter_distance_bands(queries, gallery, distance):
        indices, has_relevant = query_indices[span], relevant_counts[span] > 0
        distances = band if groups is None else columns.merge(band)
        excluded = columns.columns[indices]
        ranks = compute_relevant_ranks(
            distances, tie_order, excluded, labels[indices], column_labels, max_relevant_count
        )
        band_scores.append(compute_scores_from_ranks(ranks[has_relevant], ks, max_relevant_count))
        matches = permutation[select_nearest_columns(distances, match_count, tie_order, excluded)]
        band_matches.append(columns.first_indices[matches[has_relevant]])
    scored_indices = query_indices[relevant_counts > 0]
    return RetrievalScores(
        query_indices=scored_indices,
        labels=labels[scored_indices],
        weights=compute_group_weights(groups, scored_indices),
        per_query={
            name: np.concatenate([scores[name] for scores in band_scores])
            for name in band_scores[0]
        },
        match_indices=np.concatenate(band_matches),
        unmatched_query_count=len(query_indices) - len(scored_indices),
    )


def compute_scores_from_ranks(
    ranks: np.ndarray, ks: Sequence[int], max_relevant_count: int
) -> dict[str, np.ndarray]:
    """Return a dict from each retrieval metric's name to its (Q,) per-query scores, in percent.

    Args:
        ranks: (Q, R) for each query, the 1-based ranks of its relevant images (the other images of
            its identity), in ascending order and padded with infinity.
        ks: The values of K for the metrics that score the top K results, such as `arp_at_K`
            (precision at K).
        max_relevant_count: The largest number of relevant images of any query. The `anmrr` metric
            treats every rank above twice this number as a miss.
    """
    relevant_counts = np.isfinite(ranks).sum(axis=1)
    image_counts = relevant_counts + 1  # The paper counts the query among its identity's images.
    scores = {}
    for k in ks:
        hit_counts = (ranks[:, :k] <= k).sum(axis=1)
        capped_counts = np.minimum(k, relevant_counts)
        scores[f"arp_at_{k}"] = hit_counts / k
        scores[f"arr_at_{k}"] = hit_counts / image_counts
        scores[f"f_score_at_{k}"] = 2 * hit_counts / (k + image_counts)
        scores[f"anmrr_at_{k}"] = _compute_nmrr(ranks[:, :k], capped_counts, 4 * capped_counts)
    rank_limits = np.minimum(4 * relevant_counts, 2 * max_relevant_count)
    scores["anmrr"] = _compute_nmrr(ranks, relevant_counts, rank_limits)
    precisions = np.arange(1, ranks.shape[1] + 1) / ranks
    is_within_r = ranks <= relevant_counts[:, None]
    scores["map"] = precisions.sum(axis=1) / relevant_counts
    scores["map_at_r"] = (precisions * is_within_r).sum(axis=1) / relevant_counts
    return {name: 100 * values for name, values in scores.items()}


def _compute_nmrr(ranks: np.ndarray, counts: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return each query's MPEG-7 normalized modified retrieval rank: 0 is best and 1 is worst.

    Args:
        ranks: (Q, R) the 1-based ranks of each query's relevant images, in ascending order.
        counts: (Q,) the number of leading ranks to average in each row.
        limits: (Q,) each query's rank limit. A rank above it is replaced by 1.25 times the limit.
    """
    penalties = 1.25 * limits
    penalized_ranks = np.where(ranks > limits[:, None], penalties[:, None], ranks)
    is_counted = np.arange(ranks.shape[1]) < counts[:, None]
    mean_ranks = (penalized_ranks * is_counted).sum(axis=1) / counts
    ideal_mean_ranks = (1 + counts) / 2
    return (mean_ranks - ideal_mean_ranks) / (penalties - ideal_mean_ranks)
