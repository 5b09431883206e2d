"""Exact cosine ranks of a few mates in a large gallery, from approximate similarities.

A mate's rank is the number of entries that are nearer to the probe. A matrix product with a known
error bound decides that for nearly every entry, and only the undecided entries get an exact
distance. The product may therefore use bfloat16, and no distance matrix is stored.
"""

from functools import partial
from itertools import batched

import numpy as np
import torch
from numba import njit

from faceprobe.matching.distances import ValidatedVectors
from faceprobe.matching.kernels import map_slices_in_threads
from faceprobe.matching.products import compute_inner_products, has_amx

_PROBE_BLOCK_SIZE = 4096
_GALLERY_BLOCK_SIZE = 512  # This many vectors of 512 values fit in the L2 cache.
# torch's threads spin after a product and delay the screening threads, so they alternate rarely.
_TILES_PER_STEP = 8

type _Tile = tuple[np.ndarray, int, float]  # Similarities, their first gallery index, their error.

_jit_vectorized = njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})


def rank_mates(
    probes: ValidatedVectors, gallery: ValidatedVectors, mates: np.ndarray, tie_order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rank each probe's mates by cosine distance, and find its nearest gallery entry, on the CPU.

    Args:
        probes: Q vectors.
        gallery: N vectors.
        mates: (Q, R) int64, the indices in `gallery` of each probe's mates, padded with -1.
        tie_order: (N,) int64 permutation that breaks ties: of two entries at equal distance, the
            one with the lower `tie_order` ranks first.

    Returns:
        The (Q, R) 1-based ranks, ascending and padded with infinity; and the (Q,) indices and
        float32 distances of the nearest entries.
    """
    dtype = torch.bfloat16 if has_amx() else torch.float32
    probe_scales, gallery_scales = map(_compute_inverse_norms, (probes, gallery))
    # The last column holds the nearest entry so far. It starts as entry 0.
    targets = np.column_stack([mates, np.zeros(len(mates), np.int64)])
    distances, ranks = np.empty(targets.shape, np.float32), np.where(mates < 0, np.inf, 1)
    _compute_target_distances(
        probes.array, probe_scales, gallery.array, gallery_scales, targets, distances
    )
    unit_probes, probe_error = _round_unit_vectors(probes.array, probe_scales, dtype)
    accumulation_error = (probes.array.shape[1] + 4) * torch.finfo(torch.float32).eps

    def compute_tile(top: int, left: int) -> _Tile:
        span = slice(left, left + _GALLERY_BLOCK_SIZE)
        block, gallery_error = _round_unit_vectors(gallery.array[span], gallery_scales[span], dtype)
        products = compute_inner_products(unit_probes[top : top + _PROBE_BLOCK_SIZE], block)
        bits = products.view(torch.uint16 if dtype == torch.bfloat16 else torch.uint32).numpy()
        # By the Cauchy-Schwarz inequality, the two rounding errors bound that of their product.
        return bits, left, probe_error + gallery_error + accumulation_error

    def screen_rows(tiles: list[_Tile], top: int, span: slice) -> None:
        rows = slice(top + span.start, top + span.stop)
        for bits, left, error in tiles:
            _screen_tile(
                bits[span],
                left,
                (error, torch.finfo(dtype).eps / 2),
                (probes.array[rows], probe_scales[rows]),
                (gallery.array, gallery_scales, tie_order),
                (targets[rows], distances[rows], ranks[rows]),
            )

    all_lefts = range(0, len(gallery), _GALLERY_BLOCK_SIZE)
    for top in range(0, len(probes), _PROBE_BLOCK_SIZE):
        for lefts in batched(all_lefts, _TILES_PER_STEP, strict=False):
            tiles = [compute_tile(top, left) for left in lefts]
            map_slices_in_threads(partial(screen_rows, tiles, top), *tiles[0][0].shape)
    return np.sort(ranks, axis=1), targets[:, -1], distances[:, -1]


def _compute_inverse_norms(vectors: ValidatedVectors) -> np.ndarray:
    norms = np.sqrt(vectors.squared_norms)
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)


def _round_unit_vectors(
    vectors: np.ndarray, inverse_norms: np.ndarray, dtype: torch.dtype
) -> tuple[torch.Tensor, float]:
    """Return `vectors` at unit length in `dtype`, and the largest L2 norm of a rounding error."""
    unit = torch.from_numpy(vectors * inverse_norms.astype(np.float32)[:, None])
    rounded = unit.to(dtype, copy=True)
    return rounded, float(unit.sub_(rounded).norm(dim=1).max())


@_jit_vectorized
def _compute_cosine_distance(
    x: np.ndarray, i: int, y: np.ndarray, j: int, scale: float
) -> np.float32:
    """Return 1 minus the inner product of `x[i]` and `y[j]` times `scale`."""
    product = np.float32(0)
    for k in range(x.shape[1]):
        product += x[i, k] * y[j, k]
    if scale * product < 0.99:
        return np.float32(1 - scale * product)
    total = 0.0  # The difference from 1 would lose its precision in float32.
    for k in range(x.shape[1]):
        total += np.float64(x[i, k]) * np.float64(y[j, k])
    distance = 1 - scale * total
    return np.float32(distance if distance > 1e-12 else 0)  # Copies of the probe must tie.


@_jit_vectorized
def _compute_target_distances(
    probes: np.ndarray,
    probe_scales: np.ndarray,
    gallery: np.ndarray,
    gallery_scales: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out[i, n]` to the distance from probe i to the gallery entry `targets[i, n]`."""
    for i in range(len(targets)):
        for n, j in enumerate(targets[i]):
            scale = probe_scales[i] * gallery_scales[j]
            out[i, n] = _compute_cosine_distance(probes, i, gallery, j, scale)


@_jit_vectorized
def _screen_tile(
    bits: np.ndarray,
    left: int,
    errors: tuple[float, float],
    probes: tuple[np.ndarray, np.ndarray],
    gallery: tuple[np.ndarray, np.ndarray, np.ndarray],
    state: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Update the mates' ranks and the nearest entries of B probes with W more gallery entries.

    Args:
        bits: (B, W) approximate similarities, as the bits of bfloat16 or float32 values.
        left: The index in the gallery of the first of the W entries.
        errors: Bounds on the absolute and the relative error of the similarities.
        probes: The (B, D) vectors and their inverse norms.
        gallery: The (N, D) vectors, their inverse norms and their tie order.
        state: The (B, R + 1) gallery indices of the mates and the nearest entry, their distances,
            and the (B, R) ranks of the mates so far.
    """
    (probe_vectors, probe_scales), (vectors, scales, tie_order) = probes, gallery
    targets, distances, ranks = state
    undecided = np.empty(bits.shape[1], np.int64)
    row_bits, shift = np.empty(bits.shape[1], np.uint32), np.uint32(32 - 8 * bits.itemsize)
    row, nearest_column = row_bits.view(np.float32), ranks.shape[1]
    for i in range(len(bits)):
        for j in range(len(row)):
            row_bits[j] = np.uint32(bits[i, j]) << shift
        for n in range(nearest_column + 1):
            if targets[i, n] < 0:
                continue
            similarity = 1 - distances[i, n]
            margin = 1.01 * (errors[0] + errors[1] * abs(similarity))
            low = np.float32(similarity - margin)
            high = np.float32(np.inf if n == nearest_column else similarity + margin)
            nearer_count = candidate_count = np.int32(0)
            for j in range(len(row)):
                nearer_count = np.int32(nearer_count + (row[j] > high))
                candidate_count = np.int32(candidate_count + (row[j] >= low))
            undecided_count = np.uint64(0)
            for j in range(len(row) if candidate_count > nearer_count else 0):
                undecided[undecided_count] = j  # A branch here would often be mispredicted.
                undecided_count += np.uint64((row[j] >= low) & (row[j] <= high))
            for k in range(undecided_count):
                entry, target = left + undecided[k], targets[i, n]
                if row[undecided[k]] < low or entry == target:
                    continue
                distance = _compute_cosine_distance(
                    probe_vectors, i, vectors, entry, probe_scales[i] * scales[entry]
                )
                if (distance, tie_order[entry]) < (distances[i, n], tie_order[target]):
                    nearer_count = np.int32(nearer_count + 1)
                    if n == nearest_column:
                        targets[i, n], distances[i, n] = entry, distance
                        low = max(low, np.float32(1 - distance - 1.01 * sum(errors)))
            if n < nearest_column:
                ranks[i, n] += nearer_count
