"""Selects one part of the split that a manifest or a directory tree defines."""

import logging

import numpy as np

from faceprobe.data.faces import FaceDataset
from faceprobe.errors import require

log = logging.getLogger(__name__)


def select_predefined_split(faces: FaceDataset, name: str | None) -> FaceDataset:
    """Return the images of `faces` that their predefined split assigns to the part `name`.

    Args:
        faces: The data set, with or without a predefined split.
        name: The setting `scored_split`: `train`, `val`, `test` or `all`. None selects `test`, or
            `val` if there is no `test` image, or all the images if no split is predefined.
    """
    splits = [sample.record.split for sample in faces.samples]
    available = sorted({split for split in splits if split})
    if not available:
        require(
            name is None,
            f"scored_split={name} has no effect, because the data set defines no split. Remove it.",
        )
    if not available or name == "all":
        return faces
    selected = name or ("test" if "test" in available else "val")
    require(
        selected in available,
        f"The data set's split has no {selected} images to score, only {' and '.join(available)}. "
        "Set scored_split=all to score every image."
        + " `faceprobe identify` searches the gallery for each probe."
        * ("probe" in available),
    )
    log.info("Scoring the %s images of scored_split=%s.", f"{splits.count(selected):,}", selected)
    return faces.drop_samples(np.array([split != selected for split in splits]))
