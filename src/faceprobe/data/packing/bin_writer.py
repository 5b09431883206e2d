"""Writes verification pairs as an InsightFace `.bin` file, which stores no folds.

InsightFace cuts the pairs into ten consecutive folds, so their order has to express the folds.
"""

import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from faceprobe.data.sources.packed_pairs import MAX_BIN_BYTES
from faceprobe.data.sources.pairs import DEFAULT_FOLD_COUNT, PairList
from faceprobe.errors import require
from faceprobe.storage.atomic import write_atomically

_PICKLE_PROTOCOL = 4  # Every Python from 3.4 reads it.


def assign_consecutive_folds(pair_count: int) -> np.ndarray:
    """Return the fold that InsightFace gives each of `pair_count` pairs: ten consecutive ones."""
    size, remainder = divmod(pair_count, DEFAULT_FOLD_COUNT)
    folds = np.arange(DEFAULT_FOLD_COUNT)
    return np.repeat(folds, size + (folds < remainder))


def order_pairs(pairs: PairList) -> tuple[np.ndarray, bool]:
    """Return the indices of `pairs` in the order to write, and whether their folds are preserved.

    Folds are preserved if there are ten, of the sizes that InsightFace cuts. Otherwise genuine and
    impostor pairs alternate evenly, fold after fold, so that each new fold has its share of both.
    """
    folds = np.unique(pairs.folds, return_inverse=True)[1]
    order = np.argsort(folds, kind="stable")
    if np.array_equal(folds[order], assign_consecutive_folds(len(folds))):
        return order, True
    positions, is_genuine = np.zeros(len(order)), pairs.is_genuine[order]
    for mask in (is_genuine, ~is_genuine):
        positions[mask] = (np.arange(mask.sum()) + 0.5) / mask.sum()
    return order[np.argsort(positions, kind="stable")], False


def write_verification_bin(path: Path, images: Sequence[bytes], is_genuine: np.ndarray) -> None:
    """Atomically write P pairs to a `.bin` file.

    Args:
        path: The file to create or replace.
        images: The 2P encoded images. An object that occurs several times is stored once.
        is_genuine: (P,) bool, whether images 2i and 2i + 1 show the same identity.
    """
    with write_atomically(path) as partial:
        with partial.open("wb") as file:
            pickle.dump((list(images), is_genuine.tolist()), file, _PICKLE_PROTOCOL)
        require(
            partial.stat().st_size <= MAX_BIN_BYTES,
            f"{path} would exceed the limit of {MAX_BIN_BYTES:,} bytes for a .bin file. Pack fewer "
            "pairs, or reduce image_size.",
        )
