"""Feature extraction with the orthonormal discrete cosine transform (DCT-II).

One function transforms 16 x 16 image blocks and another transforms whole feature vectors. Both
retain only the low-frequency coefficients.
"""

from math import pi

import torch
from torch import Tensor
from torch.nn import functional as F

from faceprobe.errors import require

BLOCK_SIZE = 16


def compute_block_dct(images: Tensor, fraction: float) -> Tensor:
    """Return an (N, D) matrix with the low-frequency DCT coefficients of each image's blocks.

    Each image is divided into 16 x 16 blocks. The retained coefficients of its blocks are
    concatenated from left to right and then from top to bottom.

    Args:
        images: (N, H, W) float64 grayscale images. Their edge pixels are replicated to pad H and W
            to multiples of 16.
        fraction: The fraction of each block's 256 coefficients to retain, lowest frequencies first
            (JPEG's zigzag order).
    """
    height, width = images.shape[1:]
    padded = F.pad(images, (0, -width % BLOCK_SIZE, 0, -height % BLOCK_SIZE), mode="replicate")
    blocks = padded.unfold(1, BLOCK_SIZE, BLOCK_SIZE).unfold(2, BLOCK_SIZE, BLOCK_SIZE).flatten(3)
    basis = _build_dct_basis(BLOCK_SIZE)
    retained_count = _count_retained_coefficients(BLOCK_SIZE**2, fraction)
    block_basis = torch.kron(basis, basis)[compute_zigzag_order(BLOCK_SIZE)[:retained_count]]
    return (blocks @ block_basis.T).flatten(1)


def compute_vector_dct(vectors: Tensor, fraction: float) -> Tensor:
    """Apply a 1-D DCT to each row of the (N, D) float64 `vectors`, and drop the high frequencies.

    The result has the first `round(fraction * D)` coefficients of each row, and at least one.
    """
    dimension = vectors.shape[1]
    retained_count = _count_retained_coefficients(dimension, fraction)
    return vectors @ _build_dct_basis(dimension)[:retained_count].T


def compute_zigzag_order(size: int) -> list[int]:
    """Return the row-major indices of a `size` x `size` block, sorted in JPEG's zigzag order.

    For a block of DCT coefficients, this order goes from low to high frequencies.
    """

    def compute_sort_key(index: int) -> tuple[int, int]:
        row, column = divmod(index, size)
        return row + column, row if (row + column) % 2 else column

    return sorted(range(size**2), key=compute_sort_key)


def _build_dct_basis(size: int) -> Tensor:
    indices = torch.arange(size, dtype=torch.float64)
    return F.normalize(torch.cos(pi * indices[:, None] * (indices + 0.5) / size))


def _count_retained_coefficients(count: int, fraction: float) -> int:
    require(
        0 < fraction <= 1,
        f"Each value of dct_fractions must be above 0 and at most 1, not {fraction}.",
    )
    return max(1, round(fraction * count))
