"""Numba-compiled CPU loops that select and rank the nearest columns of a distance matrix.

Like those in `kernels.py`, they release the GIL, and are scalar loops so that they compile quickly.
"""

import numpy as np
from numba import njit

_LANE_COUNT = 64
_BUCKETS_PER_RELEVANT_COLUMN = 16
_UINT64_ONE = np.uint64(1)  # An unsigned index needs no check for negative wraparound.
_INT32_MAX = np.iinfo(np.int32).max
_INT64_MAX = np.iinfo(np.int64).max

_jit_exact = njit(nogil=True, cache=True, error_model="numpy")
_jit_inline = njit(inline="always")


@_jit_inline
def _pack_sort_key(distance_bits: np.int32, tie_order: np.int64) -> np.int64:
    """Return an int64 key that sorts by distance first and by `tie_order` second.

    `distance_bits` is a non-negative float32 distance reinterpreted as an int32, which preserves
    its order. It fills the upper 32 bits of the key, and `tie_order` fills the lower 32.
    """
    return (np.int64(distance_bits) << 32) | tie_order


@_jit_inline
def _sift_down(heap: np.ndarray, size: int, parent: int, key: np.int64) -> None:
    """Replace `heap[parent]` with `key`, and sift it down to restore the max-heap `heap[:size]`."""
    child = 2 * parent + 1
    while child < size:
        child += child + 1 < size and heap[child + 1] > heap[child]
        if heap[child] <= key:
            break
        heap[parent], parent, child = heap[child], child, 2 * child + 1
    heap[parent] = key


@_jit_inline
def _compute_upper_bound(values: np.ndarray, rank: int, minima: np.ndarray) -> np.int32:
    """Return an upper bound on the `rank`-th smallest of the int32 `values`, counted from 1.

    It is the `rank`-th smallest of the minima of `len(minima)` interleaved lanes, or the int32
    maximum if there are too few. These loops vectorize, unlike the heap updates that they save.
    """
    lane_count, bound = len(minima), np.int32(_INT32_MAX)
    minima[:] = _INT32_MAX
    for start in range(0, len(values) - lane_count + 1, lane_count):
        block = values[start : start + lane_count]
        for lane in range(lane_count):
            minima[lane] = min(minima[lane], block[lane])
    for candidate in minima:
        count = np.int32(0)
        for lane in range(lane_count):
            count = np.int32(count + (minima[lane] <= candidate))
        bound = min(bound, candidate if count >= rank else np.int32(_INT32_MAX))
    return bound


@_jit_exact
def select_smallest(
    distances: np.ndarray, tie_order: np.ndarray, excluded: np.ndarray, out: np.ndarray
) -> None:
    """Find the K columns with the smallest distances in each row, and write them to `out`.

    Args:
        distances: (Q, N) non-negative float32 distances from Q queries to N gallery vectors.
        tie_order: (N,) int64 permutation that breaks ties: of two columns at equal distance, the
            one with the lower `tie_order` entry comes first.
        excluded: (Q,) int64, the index of a column to skip in each row, or -1 to skip none.
        out: (Q, K) int64 array that receives `tie_order[j]` for each selected column j, nearest
            first.
    """
    heap = np.empty(out.shape[1], np.int64)  # A max-heap of the K smallest keys so far.
    minima = np.empty(_LANE_COUNT, np.int32)
    for i in range(len(distances)):
        bits = distances[i].view(np.int32)
        max_bits = _compute_upper_bound(bits, len(heap) + 1, minima)  # One may be excluded.
        heap[:] = _INT64_MAX
        for start in range(0, len(bits), _LANE_COUNT):
            block, min_bits = bits[start : start + _LANE_COUNT], np.int32(_INT32_MAX)
            for n in range(len(block)):
                min_bits = min(min_bits, block[n])
            for j in range(start, start + len(block) * (min_bits <= max_bits)):
                if bits[j] <= max_bits and j != excluded[i]:
                    key = _pack_sort_key(bits[j], tie_order[j])
                    if key < heap[0]:
                        _sift_down(heap, len(heap), 0, key)
                        max_bits = min(max_bits, heap[0] >> 32)
        for size in range(len(heap) - 1, -1, -1):
            out[i, size] = heap[0] & 0xFFFFFFFF
            _sift_down(heap, size, 0, heap[size])


@_jit_inline
def _sort_with_heap(keys: np.ndarray, count: int) -> None:
    """Sort `keys[:count]` in ascending order, in place, with heapsort."""
    for parent in range(count // 2 - 1, -1, -1):
        _sift_down(keys, count, parent, keys[parent])
    for size in range(count - 1, 0, -1):
        key, keys[size] = keys[size], keys[0]
        _sift_down(keys, size, 0, key)


@_jit_inline
def _compute_bucket_index(distance: float, min_distance: float, scale: float) -> np.uint64:
    return np.uint64(np.int64(max(distance - min_distance, 0.0) * scale))


@_jit_inline
def _find_lower_bound(key: np.int64, keys: np.ndarray, start: int, end: int) -> np.uint64:
    low, high = np.uint64(start), np.uint64(end)
    while low < high:
        middle = (low + high) >> _UINT64_ONE
        low, high = (middle + _UINT64_ONE, high) if keys[middle] < key else (low, middle)
    return low


@_jit_exact
def rank_relevant_columns(
    distances: np.ndarray,
    tie_order: np.ndarray,
    excluded: np.ndarray,
    query_labels: np.ndarray,
    gallery_labels: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write to `out` the rank, by distance, of each gallery column that has its query's label.

    Those columns are called relevant. To avoid sorting a whole row, only its relevant columns are
    sorted. Each column is then assigned to an interval between consecutive relevant columns, and
    the cumulative interval sizes are the ranks. A lookup table of equal-width distance buckets
    usually finds a column's interval without a binary search.

    Args:
        distances: (Q, N) non-negative float32 distances from Q queries to N gallery vectors.
        tie_order: (N,) int64 permutation that breaks ties: of two columns at equal distance, the
            one with the lower `tie_order` entry ranks first.
        excluded: (Q,) int64, the index of a column to skip in each row, or -1 to skip none.
        query_labels: (Q,) int64, the identity label of each row.
        gallery_labels: (N,) int64, the identity label of each column.
        out: (Q, R) float64 array, where R is at least the number of relevant columns in any row.
            Each row receives its 1-based ranks in ascending order; its remaining elements are
            unchanged.
    """
    max_count = out.shape[1]
    relevant_keys = np.empty(max_count, np.int64)
    interval_sizes = np.empty(max_count, np.int64)
    bucket_starts = np.empty(_BUCKETS_PER_RELEVANT_COLUMN * max_count + 2, np.uint32)
    for i in range(len(distances)):
        row, bits = distances[i], distances[i].view(np.int32)
        count, min_distance, max_distance = 0, np.inf, 0.0
        for j in range(len(row)):
            if gallery_labels[j] == query_labels[i] and j != excluded[i]:
                relevant_keys[count] = _pack_sort_key(bits[j], tie_order[j])
                min_distance, max_distance = min(min_distance, row[j]), max(max_distance, row[j])
                count += 1
        if count == 0:
            continue
        _sort_with_heap(relevant_keys, count)

        bucket_count = _BUCKETS_PER_RELEVANT_COLUMN * count
        scale = bucket_count / (max_distance - min_distance) if max_distance > min_distance else 0.0
        bucket_starts[: bucket_count + 2], interval_sizes[:count] = 0, 0
        for n in range(count):
            distance = float(np.int32(relevant_keys[n] >> 32).view(np.float32))
            bucket_starts[_compute_bucket_index(distance, min_distance, scale) + _UINT64_ONE] += 1
        for n in range(bucket_count + 1):
            bucket_starts[n + 1] += bucket_starts[n]

        max_key, excluded_column = relevant_keys[count - 1], excluded[i]
        for j in range(len(row)):
            key = _pack_sort_key(bits[j], tie_order[j])
            if key <= max_key and j != excluded_column:
                bucket = _compute_bucket_index(row[j], min_distance, scale)
                start, end = bucket_starts[bucket], bucket_starts[bucket + _UINT64_ONE]
                interval_sizes[_find_lower_bound(key, relevant_keys, start, end)] += 1
        rank = 0
        for n in range(count):
            rank += interval_sizes[n]
            out[i, n] = rank
