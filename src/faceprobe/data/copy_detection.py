"""Perceptual hashes of images, and a search for the pairs that may be copies of one image.

Distinct photos taken moments apart can have hashes as close as those of copies, so
`pixel_comparison.py` verifies each pair.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import cv2
import numpy as np

from faceprobe.data.hash_thumbnails import (
    HASH_BITS,
    MIN_CONTRAST,
    THUMBNAIL_SIZE,
    get_projection_matrix,
    make_hash_thumbnail,
)
from faceprobe.data.images import as_grayscale, resize, resize_to_max_side_fast

# The fractions of the width and the height by which each border is cropped, and then padded.
ZOOM_MARGINS = (0.02, 0.04, -0.02, -0.04)
_ZOOM_IMAGE_SIZE = 4 * THUMBNAIL_SIZE

# Each differing bit corresponds to an angle of 180 / HASH_BITS degrees between two thumbnails.
_MAX_SIMILAR_HAMMING_DISTANCE = 80
_MAX_CANDIDATES_PER_IMAGE = 4
_PERMUTATION_COUNT = 24
_NEIGHBOR_WINDOW_SIZE = 6


def compute_perceptual_hash(pixels: np.ndarray) -> str:
    """Return a 512-bit hexadecimal hash of `pixels` that differs in few bits for similar images.

    The bits are the signs of random projections of a contrast-normalized thumbnail. An image with
    almost no contrast gets the empty string.
    """
    thumbnail = make_hash_thumbnail(pixels)
    if thumbnail.std() < MIN_CONTRAST:
        return ""
    high_pass = thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 2)
    high_pass /= np.sqrt(cv2.GaussianBlur(high_pass**2, (0, 0), 3) + 9)
    # A matrix product would start BLAS threads inside each worker thread; einsum does not.
    projections = np.einsum("ij,j->i", get_projection_matrix(), high_pass.ravel())
    return np.packbits(projections > 0).tobytes().hex()


def compute_zoom_hashes(pixels: np.ndarray) -> tuple[str, ...]:
    """Return the perceptual hash of `pixels` with its borders changed by each of `ZOOM_MARGINS`.

    A slightly cropped copy has a hash near one of the original's cropped versions, and the original
    near one of the copy's padded versions.
    """
    size, hashes = _ZOOM_IMAGE_SIZE, []
    gray = resize(as_grayscale(resize_to_max_side_fast(pixels, 256)), size, size)
    for margin in ZOOM_MARGINS:
        scale, offset = 1 - 2 * margin, margin * (size - 1)
        warp = np.array([[scale, 0, offset], [0, scale, offset]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        zoomed = cv2.warpAffine(
            gray, warp, gray.shape, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        hashes.append(compute_perceptual_hash(zoomed))
    return tuple(hashes)


def compute_mirror_hash(pixels: np.ndarray) -> str:
    """Return the perceptual hash of the horizontally flipped `pixels`."""
    return compute_perceptual_hash(cv2.flip(resize_to_max_side_fast(pixels, 256), 1))


def compute_hamming_distance(first: str, second: str) -> int:
    """Return the number of bits in which two perceptual hashes differ: all, if one is empty."""
    return (int(first, 16) ^ int(second, 16)).bit_count() if first and second else HASH_BITS


def find_similar_pairs(*hash_lists: Sequence[str]) -> list[tuple[int, int]]:
    """Return index pairs of the images that may be copies of one image, nearest first.

    Each of the `hash_lists` has one perceptual hash for each image, and the distance of two images
    is that of their nearest two hashes. To limit the number of pairs, one is skipped if each of its
    images is already in `_MAX_CANDIDATES_PER_IMAGE` closer pairs.
    """
    all_hashes = list(chain.from_iterable(zip(*hash_lists, strict=True)))
    candidates = dict.fromkeys(
        (first // len(hash_lists), second // len(hash_lists))
        for first, second in find_candidate_pairs(all_hashes, _MAX_SIMILAR_HAMMING_DISTANCE)
    )
    pair_counts, pairs = Counter[int](), []
    for first, second in candidates:
        has_room = min(pair_counts[first], pair_counts[second]) < _MAX_CANDIDATES_PER_IMAGE
        if first != second and has_room:
            pair_counts[first] += 1
            pair_counts[second] += 1
            pairs.append((first, second))
    return pairs


def find_candidate_pairs(hashes: Sequence[str], max_distance: int) -> list[list[int]]:
    """Return index pairs of `hashes` within a Hamming distance of `max_distance`, nearest first.

    Each pair has its lower index first, and empty hashes are ignored. The search is approximate:
    close hashes usually agree on a small random subset of bits, so it sorts by several such
    subsets and compares only neighbors, in O(N log N) time (Charikar 2002).
    """
    hash_indices = np.flatnonzero([bool(item) for item in hashes])
    byte_count = HASH_BITS // 8
    hash_bytes = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, byte_count)
    rng = np.random.RandomState(0)
    matches = [np.empty((0, 3), np.int64)]  # The columns are the distance and the two indices.
    for _ in range(_PERMUTATION_COUNT):
        sort_keys = np.ascontiguousarray(hash_bytes[:, rng.permutation(byte_count)[:8]]).view(">u8")
        order = np.argsort(sort_keys[:, 0], kind="stable")
        sorted_hashes = hash_bytes.view(np.uint64)[order]
        for offset in range(1, _NEIGHBOR_WINDOW_SIZE + 1):
            differing_bits = sorted_hashes[offset:] ^ sorted_hashes[:-offset]
            distances = np.bitwise_count(differing_bits).sum(1, dtype=np.int64)
            hits = np.flatnonzero(distances <= max_distance)
            pairs = np.sort([order[hits], order[hits + offset]], axis=0)
            matches.append(np.column_stack([distances[hits], *hash_indices[pairs]]))
    return np.unique(np.concatenate(matches), axis=0)[:, 1:].tolist()
