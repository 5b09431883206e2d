"""Pools image embeddings into templates, and computes the distances of listed template pairs."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numba import njit

from faceprobe.matching.distances import (
    Device,
    ValidatedVectors,
    iter_distance_bands,
    select_ranking_device,
)

if TYPE_CHECKING:
    from scipy import sparse


def build_pooling_matrix(
    template_indices: np.ndarray, media_ids: np.ndarray, weights: np.ndarray
) -> sparse.csr_array:
    """Return the sparse (T, N) matrix that averages within each medium, and sums over the media.

    A video therefore counts as much as one photo, however many frames it has.

    Args:
        template_indices: (N,) the index of each image's template, from 0 to T - 1.
        media_ids: (N,) the ID of each image's photo or video.
        weights: (N,) a factor for each image's embedding.
    """
    from scipy import sparse  # Only sets of templates need this slow import.

    _, media_indices = np.unique(media_ids, return_inverse=True)
    keys = template_indices.astype(np.int64) * len(media_ids) + media_indices
    _, key_indices, frame_counts = np.unique(keys, return_inverse=True, return_counts=True)
    values = (weights / frame_counts[key_indices]).astype(np.float32)
    return sparse.csr_array((values, (template_indices, np.arange(len(values)))))


def pool_templates(pooling_matrix: sparse.csr_array, vectors: np.ndarray) -> np.ndarray:
    """Return the (T, D) unit-length templates of the (N, D) float32 image embeddings `vectors`."""
    sums = torch.from_numpy(pooling_matrix @ vectors)
    return torch.nn.functional.normalize(sums, eps=torch.finfo().tiny, out=sums).numpy()


def compute_listed_distances(
    references: np.ndarray,
    first: np.ndarray,
    probes: np.ndarray,
    second: np.ndarray,
    distance: str,
    device: Device = None,
) -> np.ndarray:
    """Return the (P,) float32 distances between `references[first]` and `probes[second]`.

    A benchmark lists a large fraction of all pairs of its gallery and probe templates. Computing
    that whole matrix and selecting from it is much faster than gathering two vectors for each pair.

    Args:
        references: (T, D) feature vectors.
        first: (P,) the index of each pair's first vector.
        probes: (T, D) feature vectors, which may be the same array as `references`.
        second: (P,) the index of each pair's second vector.
        distance: The name of the distance function, one of `DISTANCES`.
        device: The device to compute on. None means the CPU.
    """
    device = select_ranking_device(device, references, probes)

    def select_vectors(
        vectors: np.ndarray, indices: np.ndarray
    ) -> tuple[ValidatedVectors, np.ndarray]:
        is_listed = np.zeros(len(vectors), bool)
        is_listed[indices] = True
        listed = ValidatedVectors.from_array(vectors[is_listed], distance, "the templates", device)
        return listed, np.cumsum(is_listed) - 1

    row_vectors, rows = select_vectors(references, first)
    column_vectors, columns = select_vectors(probes, second)
    distances = np.empty(len(first), np.float32)
    band: Any
    for span, band in iter_distance_bands(row_vectors, column_vectors, distance):
        band = band.cpu().numpy() if device else band
        _gather_from_band(band, rows - span.start, columns, first, second, distances)
    return distances


@njit(nogil=True, cache=True)
def _gather_from_band(
    band: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out[i]` to `band[rows[first[i]], columns[second[i]]]`, if `band` has that row."""
    for i in range(len(out)):
        row = rows[first[i]]
        if 0 <= row < len(band):
            out[i] = band[row, columns[second[i]]]
