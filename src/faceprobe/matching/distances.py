"""Distances between feature vectors: chi-square, Euclidean, cosine, L1, D1 and earth mover's.

The query-by-gallery distance matrix is computed in blocks, so that it need not fit in memory. A
"tile" holds the distances from a slice of the queries to a slice of the gallery. A "band" holds the
distances from a slice of the queries to the whole gallery.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch

from faceprobe.errors import require, require_choice
from faceprobe.matching import kernels, tensor_ranking
from faceprobe.matching.products import compute_inner_products
from faceprobe.resources import count_free_gpu_bytes

DISTANCES = ("chi_square", "euclidean", "cosine", "l1", "d1", "emd")
NON_NEGATIVE_INPUT_DISTANCES = ("chi_square", "d1")

_TERM_KINDS = {
    "chi_square": kernels.CHI_SQUARE,
    "d1": kernels.D1,
    "l1": kernels.L1,
    "emd": kernels.L1,
}
_MAX_TILE_ROWS = 768
_MAX_TILE_ELEMENTS = 32_000_000  # Limits both a tile's input vectors and a band's distances.
_MAX_CACHED_TILE_ELEMENTS = 64_000_000  # Limits the tiles kept for reuse as their transposes.
_MAX_NORM = 1e18  # Its square still fits in float32.
_PAIR_BLOCK_SIZE = 32
_TENSOR_DEVICE_TYPES = ("cuda",)  # On any other device, the CPU kernels do the work.
_MAX_GPU_MEMORY_FRACTION = 0.25

type Device = str | torch.device | None


def select_ranking_device(device: Device, *operands: Any) -> torch.device | None:
    """Return the GPU on which to compute distances between `operands`, or None to use the CPU.

    Args:
        device: The requested device. None means the CPU.
        operands: (N, D) arrays or tensors of feature vectors. If copying them to the GPU would take
            over a quarter of its free memory, the result is None.
    """
    if device is None or torch.device(device).type not in _TENSOR_DEVICE_TYPES:
        return None
    device = torch.device(device)
    on_host = (item for item in operands if not getattr(item, "is_cuda", False))
    host_bytes = sum(4 * prod(getattr(item, "shape", ())) for item in on_host)
    is_crowded = device.type == "cuda" and (
        host_bytes > _MAX_GPU_MEMORY_FRACTION * count_free_gpu_bytes(device)
    )
    return None if is_crowded else device


@dataclass(frozen=True)
class ValidatedVectors:
    """A matrix of N feature vectors that `from_array` has checked as input for a distance.

    Attributes:
        array: The (N, D) float32 vectors, as a read-only NumPy array (possibly memory-mapped) or as
            a tensor on a GPU.
        squared_norms: (N,) float64, the squared L2 norm of each vector.
    """

    array: Any
    squared_norms: np.ndarray

    @classmethod
    def from_array(
        cls,
        values: Any,
        distance: str,
        description: str = "the features",
        device: torch.device | None = None,
    ) -> ValidatedVectors:
        """Convert `values` to float32, and check that `distance` can be computed on them.

        Args:
            values: (N, D) feature vectors, as an array, a memory map or a tensor.
            distance: The name of the distance function, one of `DISTANCES`.
            description: What error messages call `values`, such as "the queries".
            device: The GPU to move the vectors to, or None to store them as a NumPy array.

        Raises:
            UserError: `values` is not 2-D, has NaN, infinite or overflowing values, or has negative
                values while `distance` is `chi_square` or `d1`.
        """
        require_choice("distance", distance, DISTANCES)
        array = _convert_to_float32(values, device)
        shape = tuple(array.shape)
        require(
            len(shape) == 2,
            f"Expected {description} to be an (N, D) matrix of N vectors, but got shape {shape}.",
        )
        squared_norms, has_negative = _compute_row_statistics(array)
        require(
            np.isfinite(squared_norms).all(),
            f"Cannot compute distances: there is NaN or infinity in {description}.",
        )
        require(
            (squared_norms < _MAX_NORM**2).all(),
            f"The values in {description} are too large for float32 distances: a vector has an L2 "
            f"norm of {_MAX_NORM:g} or more. Scale the vectors down.",
        )
        require(
            distance not in NON_NEGATIVE_INPUT_DISTANCES or not has_negative.any(),
            f"The distance {distance} is undefined for the negative values in {description}. Use "
            "the cosine, euclidean or l1 distance instead.",
        )
        return cls(array, squared_norms)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, span: slice) -> ValidatedVectors:
        return ValidatedVectors(self.array[span], self.squared_norms[span])


def iter_distance_bands(
    queries: ValidatedVectors, gallery: ValidatedVectors, distance: str
) -> Iterator[tuple[slice, Any]]:
    """Yield the (Q, N) query-by-gallery distance matrix in bands of consecutive rows.

    Args:
        queries: The Q query vectors.
        gallery: The N vectors to compare each query with. If it is the same object as `queries`,
            the matrix is symmetric, which saves up to half the computation on the CPU.
        distance: The name of the distance function, one of `DISTANCES`.

    Yields:
        A slice that selects B queries, and their (B, N) float32 distances: a tensor if the vectors
        are tensors, and otherwise an array. The next iteration may overwrite the distances.
    """
    query_dimension, dimension = queries.array.shape[1], gallery.array.shape[1]
    require(
        query_dimension == dimension,
        f"The query vectors have {query_dimension} dimensions, but the gallery has {dimension}. "
        "Compute both sets of vectors with the same model.",
    )
    if isinstance(gallery.array, torch.Tensor):
        yield from tensor_ranking.iter_distance_bands(queries.array, gallery.array, distance)
        return
    max_vector_count = max(1, _MAX_TILE_ELEMENTS // max(dimension, 1))
    max_tile_height = min(_MAX_TILE_ROWS, max_vector_count)
    height = max(1, min(max_tile_height, _MAX_TILE_ELEMENTS // max(len(gallery), 1)))
    is_symmetric = queries is gallery and height == max_tile_height
    height = min(height, max(len(queries), 1))
    width = height if is_symmetric else min(max_vector_count, 4 * _MAX_TILE_ROWS**2 // height)
    band = np.empty((height, len(gallery)), np.float32)
    cached_tiles: dict[tuple[int, int], torch.Tensor] = {}  # By the offsets of their transposes.
    for top in range(0, len(queries), height):
        band_queries = queries[top : top + height]
        out = torch.from_numpy(band[: len(band_queries)])
        for left in range(0, len(gallery), width):
            if (top, left) in cached_tiles:
                tile = cached_tiles.pop((top, left)).T
            else:
                tile = _compute_tile(band_queries, gallery[left : left + width], distance)
                has_capacity = len(cached_tiles) * height**2 < _MAX_CACHED_TILE_ELEMENTS
                if is_symmetric and left > top and has_capacity:
                    cached_tiles[left, top] = tile
            out[:, left : left + width] = tile
        yield slice(top, top + len(band_queries)), band[: len(band_queries)]


def compute_paired_distances(
    first: Any, second: Any, distance: str, device: Device = None
) -> np.ndarray:
    """Return the (N,) float32 distances between `first[i]` and `second[i]`.

    Args:
        first: (N, D) array or tensor with the first vector of each pair.
        second: (N, D) array or tensor with the second vector of each pair.
        distance: The name of the distance function, one of `DISTANCES`.
        device: The device to compute on. If None, a GPU is used only if an input is already on it.
    """
    device = select_ranking_device(device, first, second)
    x, y = (ValidatedVectors.from_array(item, distance, device=device) for item in (first, second))
    spans = [slice(start, start + _PAIR_BLOCK_SIZE) for start in range(0, len(x), _PAIR_BLOCK_SIZE)]
    diagonals = [_compute_tile(x[span], y[span], distance).diagonal() for span in spans]
    return torch.cat(diagonals).cpu().numpy()


def _convert_to_float32(values: Any, device: torch.device | None) -> Any:
    if isinstance(values, torch.Tensor):
        if device:
            return values.detach().to(device, torch.float32)
        values = values.detach().float().cpu().numpy()
    array = np.ascontiguousarray(values, np.float32).view(np.ndarray)
    # In-memory arrays then share one compiled signature with read-only memory maps.
    array.flags.writeable = False
    return _as_tensor(array).to(device) if device else array


def _compute_row_statistics(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return two (N,) arrays: each row's squared L2 norm, and whether it has a negative value."""
    if isinstance(array, torch.Tensor):
        return tensor_ranking.compute_row_statistics(array)
    squared_norms, has_negative = np.empty(len(array)), np.empty(len(array), bool)

    def compute_statistics(span: slice) -> None:
        kernels.compute_row_statistics(array[span], squared_norms[span], has_negative[span])

    kernels.map_slices_in_threads(compute_statistics, *array.shape)
    return squared_norms, has_negative


def _compute_tile(
    queries: ValidatedVectors, gallery: ValidatedVectors, distance: str
) -> torch.Tensor:
    if isinstance(gallery.array, torch.Tensor):
        return tensor_ranking.compute_tile(queries.array, gallery.array, distance)
    if distance in _TERM_KINDS:
        return _compute_elementwise_tile(queries.array, gallery.array, distance)
    out = compute_inner_products(_as_tensor(queries.array), _as_tensor(gallery.array)).numpy()
    is_cosine = distance == "cosine"
    query_scales, query_squares = _compute_row_scaling(queries, normalize=is_cosine)
    gallery_arguments = gallery.array, *_compute_row_scaling(gallery, normalize=is_cosine)

    def convert_products(span: slice) -> None:
        query_arguments = queries.array[span], query_scales[span], query_squares[span]
        kernels.convert_products_to_distances(
            out[span], is_cosine, *query_arguments, *gallery_arguments
        )

    kernels.map_slices_in_threads(convert_products, *out.shape)
    return torch.from_numpy(out)


def _compute_row_scaling(
    vectors: ValidatedVectors, normalize: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return two (N,) arrays: a scale factor for each vector, and its squared norm once scaled.

    If `normalize` is true, the factors scale the vectors to unit length; otherwise they are 1. When
    normalizing, a zero vector gets a factor of 0 but a squared norm of 1, which makes its cosine
    distance to every vector 1.
    """
    ones = np.ones(len(vectors))
    if not normalize:
        return ones, vectors.squared_norms
    norms = np.sqrt(vectors.squared_norms)
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0), ones


def _compute_elementwise_tile(
    queries: np.ndarray, gallery: np.ndarray, distance: str
) -> torch.Tensor:
    if distance == "emd":
        queries, gallery = _compute_cumulative_sums(queries), _compute_cumulative_sums(gallery)
    out = np.empty((len(queries), len(gallery)), np.float32)

    def fill_columns(span: slice) -> None:
        columns = np.empty_like(out[:, span], order="C")
        kernels.sum_terms(_TERM_KINDS[distance], queries, gallery[span], columns)
        out[:, span] = columns

    kernels.map_slices_in_threads(fill_columns, len(gallery), queries.size)
    tile = torch.from_numpy(out)
    return tile.mul_(0.5) if distance == "chi_square" else tile


def _compute_cumulative_sums(vectors: np.ndarray) -> np.ndarray:
    sums = _as_tensor(vectors).cumsum(1).numpy()  # torch accumulates in float64.
    sums.flags.writeable = False
    return sums


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    # torch warns that the array is read-only, but nothing writes to the tensor.
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)
