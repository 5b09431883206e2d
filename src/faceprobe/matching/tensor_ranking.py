"""PyTorch implementations of distance computation and ranking, for vectors on a GPU.

`distances.py` and `search.py` call this module for tensors, and the Numba CPU kernels for
NumPy arrays. Both implementations agree within rounding error, and break ties in the same way.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

_MAX_BAND_ELEMENTS = 2**25
_MAX_CHUNK_ELEMENTS = 2**27  # Of float64 vectors, or of the terms of an eager elementwise sum.
_MIN_COMPILED_TERMS = 10**12  # Compiling takes as long as summing about this many terms eagerly.
_CANCELLATION_TOLERANCE = 1e-13  # Below this fraction of the squared norms, a distance is zero.
_LAST_KEY = torch.iinfo(torch.int64).max


def compute_row_statistics(vectors: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return two (N,) arrays for (N, D) `vectors`: squared L2 norms, and has-a-negative flags.

    A row's flag is true if any of its elements is below zero.
    """
    chunks = vectors.split(_count_chunk_rows(vectors))
    squared_norms = torch.cat([chunk.double().square().sum(1) for chunk in chunks])
    has_negative = torch.cat([(chunk < 0).any(1) for chunk in chunks])
    return squared_norms.cpu().numpy(), has_negative.cpu().numpy()


def iter_distance_bands(
    queries: Tensor, gallery: Tensor, distance: str
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the distance matrix of (Q, D) `queries` and (N, D) `gallery` in blocks of rows.

    Each item is a slice of query indices, and the (rows, N) float32 distances of those queries.
    `distance` names the distance function, such as `cosine`. The blocks limit peak memory use.
    """
    should_compile = gallery.is_cuda and len(queries) * gallery.numel() >= _MIN_COMPILED_TERMS
    chunk_rows = _count_chunk_rows(gallery)
    height = max(1, min(chunk_rows, _MAX_BAND_ELEMENTS // max(len(gallery), 1)))
    for top in range(0, len(queries), height):
        band_queries = queries[top : top + height]
        with torch.autocast(gallery.device.type, enabled=False):
            tiles = [
                compute_tile(band_queries, chunk, distance, should_compile)
                for chunk in gallery.split(chunk_rows)
            ]
        yield slice(top, top + len(band_queries)), torch.cat(tiles, 1)


def compute_tile(x: Tensor, y: Tensor, distance: str, should_compile: bool = False) -> Tensor:
    """Return the (Q, N) float32 pairwise distances between the rows of (Q, D) `x` and (N, D) `y`.

    `distance` names the distance function. `should_compile` enables `torch.compile` for chi_square,
    l1, d1 and emd, and has no effect on cosine and euclidean.
    """
    if distance in ("cosine", "euclidean"):
        return _compute_product_tile(x.double(), y.double(), distance == "cosine").float()
    if distance == "emd":
        x, y = x.cumsum(1, dtype=torch.float64).float(), y.cumsum(1, dtype=torch.float64).float()
    if should_compile and _can_compile():
        return _get_compiled_sum()(x, y, distance)
    height = max(1, _MAX_CHUNK_ELEMENTS // max(y.numel(), 1))
    return torch.cat([_sum_terms(rows, y, distance) for rows in x.split(height)])


def select_nearest_columns(
    band: Tensor, k: int, tie_order: np.ndarray, excluded: np.ndarray
) -> np.ndarray:
    """Select the `k` columns with the smallest distances in each row of a distance tensor.

    Args:
        band: (Q, N) non-negative float32 distances from Q queries to N gallery vectors.
        k: The number of columns to select.
        tie_order: (N,) permutation; of two equally distant columns, the lower entry comes first.
        excluded: (Q,) the index of a column to skip in each row, or -1 to skip none.

    Returns:
        A (Q, k) int64 array with `tie_order[j]` for each selected column j, nearest first.
    """
    keys = _pack_sort_keys(band, tie_order, excluded)
    return (keys.topk(k, largest=False).values & 0xFFFFFFFF).cpu().numpy()


def compute_relevant_ranks(
    band: Tensor,
    tie_order: np.ndarray,
    excluded: np.ndarray,
    query_labels: np.ndarray,
    gallery_labels: np.ndarray,
    max_relevant_count: int,
) -> np.ndarray:
    """Return, for each query, the ranks by distance of the gallery vectors that have its label.

    `band` is the (Q, N) tensor of query-to-gallery distances. The result is a (Q,
    max_relevant_count) float64 array of ascending 1-based ranks, padded with infinity.
    `search.compute_relevant_ranks`, which calls this for tensors, documents the other arguments.
    """
    keys = _pack_sort_keys(band, tie_order, excluded)
    is_irrelevant = keys.new_tensor(query_labels)[:, None] != keys.new_tensor(gallery_labels)
    relevant = keys.masked_fill(is_irrelevant, _LAST_KEY).topk(max_relevant_count, largest=False)
    ranks = torch.searchsorted(keys.sort().values, relevant.values) + 1
    return ranks.double().masked_fill_(relevant.values == _LAST_KEY, torch.inf).cpu().numpy()


def _count_chunk_rows(vectors: Tensor) -> int:
    return max(1, _MAX_CHUNK_ELEMENTS // max(vectors.shape[1], 1))


def _compute_product_tile(x: Tensor, y: Tensor, is_cosine: bool) -> Tensor:
    """Return pairwise cosine or Euclidean distances between rows of `x` and `y`, using a matmul.

    It computes `|x|^2 + |y|^2 - 2 x.y`. The inputs must be float64, because the subtraction loses
    precision for nearby vectors.
    """
    if is_cosine:  # A zero vector stays zero, so its distances are all 1.
        x, y = (torch.nn.functional.normalize(item, eps=1e-300) for item in (x, y))
        squared_norms = x.new_full((1, 1), 2.0)
    else:
        squared_norms = x.square().sum(1, keepdim=True) + y.square().sum(1)
    squares = torch.addmm(squared_norms, x, y.T, alpha=-2)
    squares.masked_fill_(squares <= _CANCELLATION_TOLERANCE * squared_norms, 0)
    return squares.mul_(0.5) if is_cosine else squares.sqrt_()


def _sum_terms(x: Tensor, y: Tensor, distance: str) -> Tensor:
    differences = x[:, None] - y
    if distance == "chi_square":
        sums = (x[:, None] + y).clamp_min(torch.finfo().tiny)
        return 0.5 * (differences * (differences / sums)).sum(2)
    if distance == "d1":
        return (differences.abs() / (1 + x[:, None] + y)).sum(2)
    return differences.abs().sum(2)


@cache
def _can_compile() -> bool:
    """Return whether this host has Triton and a C compiler, which `torch.compile` needs."""
    return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))


@cache
def _get_compiled_sum() -> Callable[[Tensor, Tensor, str], Tensor]:
    """Return a `torch.compile` version of the elementwise distance function `_sum_terms`.

    Compilation fuses the per-dimension terms with their sum, so that the (Q, N, D) intermediate
    tensor is never allocated.
    """
    return torch.compile(_sum_terms, dynamic=True, fullgraph=True)


def _pack_sort_keys(band: Tensor, tie_order: np.ndarray, excluded: np.ndarray) -> Tensor:
    """Encode each entry of the (Q, N) float32 distance matrix `band` as an int64 sort key.

    The high 32 bits are the distance's bit pattern, which preserves the order of non-negative
    floats. The low 32 bits are the column's `tie_order` entry, which breaks ties. In row i, column
    `excluded[i]` gets the largest possible key, so that it sorts last.
    """
    keys = band.view(torch.int32).long() << 32
    keys |= keys.new_tensor(tie_order)
    columns = torch.arange(band.shape[1], device=band.device)
    return keys.masked_fill_(keys.new_tensor(excluded)[:, None] == columns, _LAST_KEY)
