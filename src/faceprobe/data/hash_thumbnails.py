"""The thumbnail that a perceptual hash describes, and the directions that it is projected onto.

Checkpoints store these hashes, so nothing here may change its result.
"""

from functools import cache

import cv2
import numpy as np

from faceprobe.data.images import as_grayscale, resize_to_max_side

HASH_BITS = 512
THUMBNAIL_SIZE = 24
MIN_CONTRAST = 6  # In gray levels. Nearly black images are indistinguishable.
_MAX_INPUT_SIDE = 256


def make_hash_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return the (24, 24) float32 grayscale thumbnail of the uint8 image `pixels`."""
    if max(pixels.shape) > _MAX_INPUT_SIDE:
        pixels = resize_to_max_side(pixels, _MAX_INPUT_SIDE)
    gray = as_grayscale(pixels).astype(np.float32)
    return cv2.resize(gray, (THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)


@cache
def get_projection_matrix() -> np.ndarray:
    """Return the (512, 576) float32 random directions, one for each bit of a hash."""
    # RandomState's stream is stable across NumPy versions.
    return np.random.RandomState(0).normal(size=(HASH_BITS, THUMBNAIL_SIZE**2)).astype(np.float32)
