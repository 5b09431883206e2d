"""Numba-compiled CPU loops that compute distances between vectors.

They release the GIL, so Python threads can run them in parallel. Numba compiles them on first use
and caches the result. They are written as scalar loops to keep that compilation short:
`ndarray.sort`, array expressions and assigning an array to a slice each take seconds to compile.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from numba import njit
from numba.extending import register_jitable

CHI_SQUARE, L1, D1 = range(3)

_COLUMN_BLOCK_SIZE = 1024  # Four gallery vectors of this length fit in the L1 cache.
_QUERY_BLOCK_SIZE = 64  # This many query vectors fit in the L2 cache.
_MIN_OPERATIONS_PER_THREAD = 200_000
_EPSILON = np.float32(1e-37)  # Turns a 0/0 term into 0 without a branch.
_ONE = np.float32(1)

_FASTMATH_FLAGS = {"reassoc", "contract"}  # Sums may be reordered; NaN and infinity still work.
_jit_vectorized = njit(nogil=True, cache=True, error_model="numpy", fastmath=_FASTMATH_FLAGS)
_jit_inline = njit(inline="always")


def map_slices_in_threads[T](
    function: Callable[[slice], T], item_count: int, cost_per_item: int
) -> list[T]:
    """Split `range(item_count)` into slices, and call `function` on each in its own thread.

    Args:
        function: Processes the items of one slice. It must release the GIL to run in parallel.
        item_count: The total number of items to process.
        cost_per_item: The approximate number of arithmetic operations for each item. Small
            workloads use fewer threads than the maximum, which is `torch.get_num_threads()`.

    Returns:
        The return values of `function`, in the order of the slices.
    """
    useful_thread_count = item_count * cost_per_item // _MIN_OPERATIONS_PER_THREAD
    thread_count = max(1, min(torch.get_num_threads(), item_count, useful_thread_count))
    bounds = (item_count * index // thread_count for index in range(thread_count + 1))
    slices = [slice(start, stop) for start, stop in pairwise(bounds)]
    if thread_count == 1:
        return [function(slices[0])]
    with ThreadPoolExecutor(thread_count - 1) as pool:
        worker_results = pool.map(function, slices[1:])
        return [function(slices[0]), *worker_results]


@_jit_vectorized
def compute_row_statistics(
    vectors: np.ndarray, squared_norms: np.ndarray, has_negative: np.ndarray
) -> None:
    """Write each vector's squared L2 norm, and whether it has a negative element, to two arrays.

    Args:
        vectors: (N, D) float32 input vectors.
        squared_norms: (N,) float64 array that receives the squared norms.
        has_negative: (N,) bool array that receives True for each vector with a negative element.
    """
    for i in range(len(vectors)):
        vector, total, negative_count = vectors[i], 0.0, 0
        for k in range(len(vector)):
            total += np.float64(vector[k]) * np.float64(vector[k])
            negative_count += vector[k] < 0
        squared_norms[i], has_negative[i] = total, negative_count > 0


# LLVM inlines this one, because numba's inliner would recompile it for each of its 24 call sites.
@register_jitable(forceinline=True, error_model="numpy", fastmath=_FASTMATH_FLAGS)
def _compute_term(kind: int, x: np.float32, y: np.float32) -> np.float32:
    """Return the term that one coordinate, with values `x` and `y`, adds to a vector distance.

    `kind` selects the formula: `|x - y|` for `L1`, `|x - y| / (1 + x + y)` for `D1`, and `(x - y)^2
    / (x + y)` for `CHI_SQUARE`.
    """
    if kind == L1:
        return abs(x - y)
    if kind == D1:
        return abs(x - y) / (_ONE + x + y)
    return (x - y) * (x - y) / (x + _EPSILON + y)


@_jit_inline
def _add_terms(kind: int, queries: np.ndarray, gallery: np.ndarray, out: np.ndarray) -> None:
    """Add to `out[i, j]` the sum of the per-coordinate distance terms of query i and gallery row j.

    `kind` selects the term, as in `_compute_term`. The inner loop processes 2 queries and 4 gallery
    vectors at once, so that each value loaded from memory is used in several sums.
    """
    last_query, last_row = len(queries) - 1, len(gallery) - 1
    sums = np.empty((2, 4), np.float32)
    for start in range(0, queries.shape[1], _COLUMN_BLOCK_SIZE):
        span = slice(start, start + _COLUMN_BLOCK_SIZE)
        for j in range(0, len(gallery), 4):
            # A partial block repeats the last row, so that every pair is summed in the same order.
            y0, y1 = gallery[j][span], gallery[min(j + 1, last_row)][span]
            y2, y3 = gallery[min(j + 2, last_row)][span], gallery[min(j + 3, last_row)][span]
            for i in range(0, len(queries), 2):
                x0, x1 = queries[i][span], queries[min(i + 1, last_query)][span]
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = np.float32(0)
                for k in range(len(x0)):
                    a0 += _compute_term(kind, x0[k], y0[k])
                    a1 += _compute_term(kind, x0[k], y1[k])
                    a2 += _compute_term(kind, x0[k], y2[k])
                    a3 += _compute_term(kind, x0[k], y3[k])
                    b0 += _compute_term(kind, x1[k], y0[k])
                    b1 += _compute_term(kind, x1[k], y1[k])
                    b2 += _compute_term(kind, x1[k], y2[k])
                    b3 += _compute_term(kind, x1[k], y3[k])
                sums[0, 0], sums[0, 1], sums[0, 2], sums[0, 3] = a0, a1, a2, a3
                sums[1, 0], sums[1, 1], sums[1, 2], sums[1, 3] = b0, b1, b2, b3
                for row in range(min(2, len(queries) - i)):
                    for column in range(min(4, len(gallery) - j)):
                        out[i + row, j + column] += sums[row, column]


@_jit_vectorized
def sum_terms(kind: int, queries: np.ndarray, gallery: np.ndarray, out: np.ndarray) -> None:
    """Set `out[i, j]` to the sum of a distance term over the coordinates of two vectors.

    Args:
        kind: Selects the term for the coordinate values x and y: `CHI_SQUARE` for `(x - y)^2 / (x +
            y)`, `L1` for `|x - y|`, or `D1` for `|x - y| / (1 + x + y)`.
        queries: (Q, D) float32 vectors, indexed by i.
        gallery: (N, D) float32 vectors, indexed by j.
        out: (Q, N) float32 array that is overwritten with the sums.
    """
    out[:] = 0
    for start in range(0, len(queries), _QUERY_BLOCK_SIZE):
        block = slice(start, start + _QUERY_BLOCK_SIZE)
        # Passing a constant specializes the inlined loop, which then has no branch on `kind`.
        if kind == CHI_SQUARE:
            _add_terms(CHI_SQUARE, queries[block], gallery, out[block])
        elif kind == L1:
            _add_terms(L1, queries[block], gallery, out[block])
        else:
            _add_terms(D1, queries[block], gallery, out[block])


@_jit_vectorized
def convert_products_to_distances(
    out: np.ndarray,
    is_cosine: bool,
    queries: np.ndarray,
    query_scales: np.ndarray,
    query_squares: np.ndarray,
    gallery: np.ndarray,
    gallery_scales: np.ndarray,
    gallery_squares: np.ndarray,
) -> None:
    """Convert a matrix of inner products, in place, to Euclidean or cosine distances.

    For a query x with scale factor s and a gallery vector y with scale factor t, both derive from
    `|s x - t y|^2 = |s x|^2 + |t y|^2 - 2 s t (x . y)`. The right-hand side loses precision by
    cancellation if the scaled vectors are close, so those entries are recomputed from x and y.

    Args:
        out: (Q, N) float32 inner products, overwritten with the result.
        is_cosine: Whether the result is half of that square, instead of its square root.
        queries: (Q, D) float32, the unscaled vectors x.
        query_scales: (Q,) float64, each query's scale factor s.
        query_squares: (Q,) float64, each query's `|s x|^2`.
        gallery: (N, D) float32, the unscaled vectors y.
        gallery_scales: (N,) float64, each gallery vector's scale factor t.
        gallery_squares: (N,) float64, each gallery vector's `|t y|^2`.
    """
    for i in range(len(out)):
        row, x, s, square = out[i], queries[i], query_scales[i], query_squares[i]
        close_count = 0
        for j in range(len(row)):
            row[j] = square + gallery_squares[j] - 2 * s * gallery_scales[j] * row[j]
            close_count += row[j] < 0.01 * (square + gallery_squares[j])
        for j in range(len(row) if close_count else 0):
            if row[j] < 0.01 * (square + gallery_squares[j]):
                y, t, total = gallery[j], gallery_scales[j], 0.0
                for k in range(len(x)):
                    total += (s * x[k] - t * y[k]) ** 2
                # Vectors that differ by less than float32's resolution are equal, and must tie.
                row[j] = total if total > 1e-24 * square else 0
        for j in range(len(row)):
            row[j] = np.float32(0.5) * row[j] if is_cosine else np.sqrt(row[j])
