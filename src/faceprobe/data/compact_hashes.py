"""Perceptual hashes as arrays, computed in batches and searched among millions of images.

Throughout, `hashes` is (N, 4) uint64: the first 256 bits of each image's perceptual hash (see
`copy_detection`). An image with too little contrast to have one gets its pixel digest instead, so
that it matches only an identical image.
"""

import hashlib
from collections.abc import Iterable
from functools import cache
from itertools import batched, product

import cv2
import numpy as np

from faceprobe.data.hash_thumbnails import (
    MIN_CONTRAST,
    THUMBNAIL_SIZE,
    get_projection_matrix,
    make_hash_thumbnail,
)
from faceprobe.storage.digests import compute_digest

WORD_COUNT = 4
MAX_COPY_DISTANCE = 20  # In bits. Aligned crops of distinct photos differ in about 115.
_BATCH_SIZE = 32
_WINDOW_RADIUS = 3
_MAX_PREFIX_BITS = 24
_QUERY_CHUNK_SIZE = 2**18


def make_empty_hashes() -> np.ndarray:
    """Return the (0, 4) hashes of no image."""
    return np.empty((0, WORD_COUNT), np.uint64)


def parse_hashes(hexadecimal_hashes: Iterable[str]) -> np.ndarray:
    """Convert `hexadecimal_hashes`, each a perceptual hash or a pixel digest, to (N, 4) uint64."""
    digits = "".join((item[:64] * 2)[:64] for item in hexadecimal_hashes)
    return np.frombuffer(bytes.fromhex(digits), np.uint64).reshape(-1, WORD_COUNT)


def hash_images(images: Iterable[np.ndarray]) -> np.ndarray:
    """Return the (N, 4) hashes of the uint8 `images`, each (H, W) or (H, W, 3)."""
    hashes = [make_empty_hashes()]
    for batch in batched(images, _BATCH_SIZE, strict=False):
        thumbnails = np.stack([make_hash_thumbnail(image) for image in batch])
        hashes.append(_hash_thumbnails(thumbnails))
        for index in np.flatnonzero(thumbnails.std((1, 2)) < MIN_CONTRAST):
            hashes[-1][index] = parse_hashes([_compute_pixel_digest(batch[index])])
    return np.concatenate(hashes)


def _compute_pixel_digest(pixels: np.ndarray) -> str:
    """Return the `Sample.pixel_digest` of an image file that decodes to the uint8 `pixels`."""
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]
    return compute_digest(hashlib.sha256(pixels.tobytes()).hexdigest(), pixels.shape)


def _hash_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    high_pass = thumbnails - _apply_blur(thumbnails, 2)
    high_pass /= np.sqrt(_apply_blur(high_pass**2, 3) + 9)
    directions = get_projection_matrix()[: 64 * WORD_COUNT]
    bits = high_pass.reshape(len(thumbnails), -1) @ directions.T > 0
    return np.packbits(bits, 1).view(np.uint64)


def _apply_blur(thumbnails: np.ndarray, sigma: float) -> np.ndarray:
    matrix = _get_blur_matrix(sigma)
    return matrix.T @ thumbnails @ matrix


@cache
def _get_blur_matrix(sigma: float) -> np.ndarray:
    identity = np.eye(THUMBNAIL_SIZE, dtype=np.float32)
    return cv2.GaussianBlur(identity, (0, 1), sigma)


def count_differing_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Hamming distances of the (..., 4) hashes `first` and `second`, which broadcast."""
    counts = np.bitwise_count(first ^ second)
    return sum((counts[..., word] for word in range(1, WORD_COUNT)), counts[..., 0].astype(int))


def find_nearest_copies(
    queries: np.ndarray, references: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the nearest reference within `MAX_COPY_DISTANCE` of each query, in O(N log N) time.

    The search is approximate. For each of 16 sort orders, it compares a query with its neighbors
    among the references that have the same leading bits (Charikar 2002).

    Args:
        queries: (Q, 4) hashes.
        references: (N, 4) hashes.

    Returns:
        The (Q,) indices into `references`, and the (Q,) Hamming distances. They are -1 and
        `MAX_COPY_DISTANCE + 1` for a query without a copy.
    """
    nearest, distances = np.full(len(queries), -1), np.full(len(queries), MAX_COPY_DISTANCE + 1)
    prefix_bits = min(min(len(queries), len(references)).bit_length() + 4, _MAX_PREFIX_BITS)
    for word, rotation in product(range(WORD_COUNT), (0, 16, 32, 48)):
        pending = np.flatnonzero(distances)
        query_keys = _rotate_left(queries[pending, word], rotation)
        reference_keys = _rotate_left(references[:, word], rotation)
        reference_order = _sort_matching_keys(reference_keys, query_keys, prefix_bits)
        reference_keys = reference_keys[reference_order]
        query_order = _sort_matching_keys(query_keys, reference_keys, prefix_bits)
        for start in range(0, len(query_order), _QUERY_CHUNK_SIZE):
            chunk = query_order[start : start + _QUERY_CHUNK_SIZE]
            rows, centers = pending[chunk], np.searchsorted(reference_keys, query_keys[chunk])
            chunk_hashes = queries.take(rows, 0)
            for offset in range(-_WINDOW_RADIUS, _WINDOW_RADIUS):
                candidates = reference_order.take(centers + offset, mode="clip")
                counts = count_differing_bits(chunk_hashes, references.take(candidates, 0))
                hits = np.flatnonzero(counts <= MAX_COPY_DISTANCE)
                hits = hits[counts[hits] < distances[rows[hits]]]
                nearest[rows[hits]], distances[rows[hits]] = candidates[hits], counts[hits]
    return nearest, distances


def _rotate_left(words: np.ndarray, bit_count: int) -> np.ndarray:
    return words << bit_count | words >> (64 - bit_count)


def _sort_matching_keys(keys: np.ndarray, other_keys: np.ndarray, prefix_bits: int) -> np.ndarray:
    """Return, in key order, the indices of the `keys` that share a prefix with any `other_keys`."""
    has_prefix = np.zeros(2**prefix_bits, bool)
    has_prefix[(other_keys >> (64 - prefix_bits)).view(np.int64)] = True
    indices = np.flatnonzero(has_prefix[(keys >> (64 - prefix_bits)).view(np.int64)])
    return indices[np.argsort(keys[indices])]
