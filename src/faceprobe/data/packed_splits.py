"""Draws the small validation set of a packed data set, by identity."""

from collections.abc import Iterator
from itertools import islice
from math import ceil

import numpy as np

from faceprobe.data.compact_hashes import MAX_COPY_DISTANCE, count_differing_bits, parse_hashes
from faceprobe.data.copy_detection import compute_zoom_hashes
from faceprobe.data.packed import PackedDataset

MAX_VALIDATION_IMAGES = 3000
VALIDATION_FRACTION = 0.05
_MIN_IMAGES_PER_IDENTITY = 2  # It gives each retrieval query a match.


def draw_validation_images(
    faces: PackedDataset,
    seed: int,
    is_eligible: np.ndarray,
    groups_copies: bool = True,
    fraction: float = VALIDATION_FRACTION,
) -> dict[int, list[int]]:
    """Draw a `fraction` of the images, and at most `MAX_VALIDATION_IMAGES`, for validation.

    Identities are drawn at random, and give two images each, or more if there are few identities.
    Each keeps an image to train on, so one with two images gives one, and is drawn last.

    Args:
        faces: The data set of N images.
        seed: The random seed.
        is_eligible: (N,) bool, whether each image may be drawn.
        groups_copies: Whether to look for copies of each drawn image among those of its identity.
        fraction: The fraction of the images to draw.

    Returns:
        For the index of each validation image, the indices of its copies, which must not be trained
        on.
    """
    rng, labels = np.random.default_rng(seed), faces.labels
    target_count = int(min(MAX_VALIDATION_IMAGES, fraction * len(faces)))
    target_count = max(target_count, _MIN_IMAGES_PER_IDENTITY)
    sizes, order = np.bincount(labels), np.argsort(labels, kind="stable")
    ends = np.cumsum(sizes)
    candidates = rng.permutation(np.unique(labels[is_eligible & (sizes[labels] > 1)]))
    candidates = candidates[np.argsort(sizes[candidates] == 2, kind="stable")]
    quota = ceil(target_count / max(1, len(candidates)))
    drawn: dict[int, list[int]] = {}
    for label in candidates:
        if target_count - len(drawn) < min(_MIN_IMAGES_PER_IDENTITY, sizes[label] - 1):
            break
        indices = rng.permutation(order[ends[label] - sizes[label] : ends[label]])
        count = min(quota, sizes[label] // 2, target_count - len(drawn))
        groups = _iter_groups(faces, indices, is_eligible, groups_copies)
        drawn.update(islice(groups, max(count, _MIN_IMAGES_PER_IDENTITY)))
    return drawn


def _iter_groups(
    faces: PackedDataset, indices: np.ndarray, is_eligible: np.ndarray, groups_copies: bool
) -> Iterator[tuple[int, list[int]]]:
    """Yield each eligible image among `indices` with its copies, while another image remains."""
    while is_eligible[indices].any():
        index = indices[is_eligible[indices].argmax()]
        is_member = indices == index
        if groups_copies:
            is_member |= _find_copies(faces, index, indices)
        if is_member.all():
            return
        yield int(index), [copy for copy in indices[is_member].tolist() if copy != index]
        indices = indices[~is_member]


def _find_copies(faces: PackedDataset, index: int, candidates: np.ndarray) -> np.ndarray:
    """Return which `candidates` are copies of the image at `index`, perhaps with other borders."""
    zoom_hashes = parse_hashes(filter(None, compute_zoom_hashes(faces.read_pixels(index))))
    queries = np.vstack([faces.hashes[index], zoom_hashes])
    distances = count_differing_bits(faces.hashes[candidates], queries[:, None])
    return distances.min(0) <= MAX_COPY_DISTANCE
