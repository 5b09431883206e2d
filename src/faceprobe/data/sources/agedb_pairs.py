"""Reads AgeDB's verification protocols, which are MATLAB files."""

from pathlib import Path

import numpy as np

from faceprobe.data.sources.pairs import PairList
from faceprobe.errors import UserError, require

MAX_MAT_BYTES = 50_000_000


def read_agedb_pairs(path: Path) -> PairList:
    """Read the pairs in the AgeDB protocol file at `path`, such as that of AgeDB-30.

    Its variable `splits` has a struct for each fold. The struct's first field holds 2 x P images,
    and its second the P labels, 1 or -1. An image's first field is its name, without `.jpg`.
    """
    from scipy.io import loadmat

    require(
        path.stat().st_size <= MAX_MAT_BYTES,
        f"{path} is above the size limit of 50 MB for a .mat file of verification pairs.",
    )
    names, is_genuine, folds = [], [], []
    try:
        for fold, split in enumerate(loadmat(path, variable_names=["splits"])["splits"].ravel()):
            images, labels, *_ = split.item()
            for first, second, label in zip(*images, labels.ravel(), strict=True):
                names.append((_get_image_name(first), _get_image_name(second)))
                is_genuine.append(label == 1)
                folds.append(fold)
    except Exception as error:  # A corrupt file can raise any exception.
        raise UserError(
            f"{path} is damaged, or is not an AgeDB protocol file with the variable 'splits'."
        ) from error
    return PairList(names, np.array(is_genuine, bool), np.array(folds))


def _get_image_name(image: np.ndarray) -> str:
    return f"{image.item()[0].item()}.jpg"
