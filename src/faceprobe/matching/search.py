"""Exact nearest-neighbor search and ranking of feature vectors, on the CPU or a GPU."""

from typing import Any

import numpy as np
import torch

from faceprobe.errors import require
from faceprobe.matching import kernels, ranking_kernels, tensor_ranking
from faceprobe.matching.distances import (
    Device,
    ValidatedVectors,
    iter_distance_bands,
    select_ranking_device,
)


def nearest(
    queries: Any, gallery: Any, k: int, distance: str = "cosine", device: Device = None
) -> tuple[Any, Any]:
    """Find the `k` gallery vectors nearest to each query vector, by exhaustive search.

    Gallery vectors at equal distance are ordered by their index in `gallery`.

    Args:
        queries: (Q, D) query vectors, as an array or a tensor.
        gallery: (N, D) vectors to search, as an array, a memory map or a tensor.
        k: The number of neighbors for each query. A value above N returns all N.
        distance: The distance to rank by: chi_square, euclidean, cosine, l1, d1 or emd.
        device: The device to compute on, such as `cuda`. None means the CPU.

    Returns:
        Distances (float32) and indices (int64), each (Q, min(k, N)), nearest first. They are
        tensors on the queries' device if `queries` is a tensor, and arrays otherwise.
    """
    device = select_ranking_device(device, queries, gallery)
    query_vectors = ValidatedVectors.from_array(queries, distance, "the queries", device)
    gallery_vectors = query_vectors
    if gallery is not queries:
        gallery_vectors = ValidatedVectors.from_array(gallery, distance, "the gallery", device)
    require(k >= 1, f"The number of nearest neighbors k must be 1 or more, not {k}.")
    k = min(k, len(gallery_vectors))
    indices = np.empty((len(query_vectors), k), np.int64)
    distances = np.empty(indices.shape, np.float32)
    tie_order = np.arange(len(gallery_vectors))
    for span, band in iter_distance_bands(query_vectors, gallery_vectors, distance):
        indices[span] = select_nearest_columns(band, k, tie_order, np.full(len(band), -1))
        nearest_distances = band[np.arange(len(band))[:, None], indices[span]]
        distances[span] = nearest_distances.cpu() if device else nearest_distances
    if isinstance(queries, torch.Tensor):
        device = queries.device
        return torch.from_numpy(distances).to(device), torch.from_numpy(indices).to(device)
    return distances, indices


def select_nearest_columns(
    band: np.ndarray | torch.Tensor, k: int, tie_order: np.ndarray, excluded: np.ndarray
) -> np.ndarray:
    """Select the `k` columns with the smallest distances in each row of a distance matrix.

    Args:
        band: (Q, N) non-negative float32 distances from Q queries to N gallery vectors.
        k: The number of columns to select. It must not exceed the number of non-excluded columns.
        tie_order: (N,) int64 permutation that breaks ties: of two columns at equal distance, the
            one with the lower `tie_order` entry comes first.
        excluded: (Q,) int64, the index of a column to skip in each row, or -1 to skip none.

    Returns:
        A (Q, k) int64 array with `tie_order[j]` for each selected column j, nearest first.
    """
    if isinstance(band, torch.Tensor):
        return tensor_ranking.select_nearest_columns(band, k, tie_order, excluded)
    out = np.empty((len(band), k), np.int64)

    def select_columns(span: slice) -> None:
        ranking_kernels.select_smallest(band[span], tie_order, excluded[span], out[span])

    if k:
        kernels.map_slices_in_threads(select_columns, *band.shape)
    return out


def compute_relevant_ranks(
    band: np.ndarray | torch.Tensor,
    tie_order: np.ndarray,
    excluded: np.ndarray,
    query_labels: np.ndarray,
    gallery_labels: np.ndarray,
    max_relevant_count: int,
) -> np.ndarray:
    """Return, for each query, the ranks by distance of the gallery vectors that have its label.

    Args:
        band: (Q, N) non-negative float32 distances from Q queries to N gallery vectors.
        tie_order: (N,) int64 permutation that breaks ties: of two columns at equal distance, the
            one with the lower `tie_order` entry ranks first.
        excluded: (Q,) int64, the index of a column to skip in each row, or -1 to skip none.
        query_labels: (Q,) int64, the identity label of each query.
        gallery_labels: (N,) int64, the identity label of each gallery vector.
        max_relevant_count: An upper bound on the number of non-excluded gallery vectors that have
            any one query's label.

    Returns:
        (Q, max_relevant_count) float64 1-based ranks, ascending, and padded with infinity.
    """
    if isinstance(band, torch.Tensor):
        return tensor_ranking.compute_relevant_ranks(
            band, tie_order, excluded, query_labels, gallery_labels, max_relevant_count
        )
    out = np.full((len(band), max_relevant_count), np.inf)

    def rank_columns(span: slice) -> None:
        ranking_kernels.rank_relevant_columns(
            band[span], tie_order, excluded[span], query_labels[span], gallery_labels, out[span]
        )

    kernels.map_slices_in_threads(rank_columns, *band.shape)
    return out
