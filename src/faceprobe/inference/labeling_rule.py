"""Selects which face gets the identity label in a photo that has several faces.

Data sets and galleries both use this rule. Each face is compared with a few reference photos: sharp
photos that show only the labeled identity. This module must not import torch, because `faceprobe
inspect` imports it on every run and does not otherwise need torch.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

MAX_REFERENCES_PER_IDENTITY = 5


class LabeledPhoto(NamedTuple):
    """The properties of a labeled photo that are needed to select reference photos.

    A reference photo is a sharp, single-face photo of an identity. It is used to find that identity
    in photos with several faces.

    Attributes:
        identity: The photo's identity label.
        digest: The SHA-256 of the file. References are selected in the order of this hash, so
            that file names have no effect.
        has_other_faces: Whether it shows more than one face.
        is_blurred: Whether the crop of its main face lacks fine detail.
        is_usable: False to exclude it from the references, for example because it is a duplicate.
    """

    identity: str
    digest: str
    has_other_faces: bool
    is_blurred: bool
    is_usable: bool


def select_references(photos: Mapping[int, LabeledPhoto]) -> dict[int, list[int]]:
    """Map the key of each multi-face photo in `photos` to the keys of its reference photos.

    The references are up to `MAX_REFERENCES_PER_IDENTITY` sharp, single-face photos with the same
    identity label. The list is empty if there are none.
    """
    candidates = defaultdict(list)
    for key, photo in sorted(photos.items(), key=lambda item: item[1].digest):
        if photo.is_usable and not (photo.has_other_faces or photo.is_blurred):
            candidates[photo.identity].append(key)
    return {
        key: candidates[photo.identity][:MAX_REFERENCES_PER_IDENTITY]
        for key, photo in photos.items()
        if photo.has_other_faces
    }


def compute_majority_matches(distances: np.ndarray, threshold: float) -> np.ndarray:
    """Return an (F,) boolean array of whether each face matches most of the reference photos.

    `distances` is (F, R), from F faces to R reference photos of one identity. A face matches if its
    median distance is below `threshold`.
    """
    return np.median(distances, axis=1) < threshold


def select_named_face(distances: np.ndarray, threshold: float) -> int | None:
    """Return the index of the face in a photo that shows the labeled identity, or else None.

    Face 0 is selected if its median distance to the identity's reference photos is below
    `threshold`. Otherwise the face with the smallest median is selected, if that is below
    `threshold`. Otherwise face 0 is selected if it matches at least one reference photo.

    Args:
        distances: (F, R) distances from the photo's F faces to R reference photos. Face 0 is the
            default choice: the central or largest face, as `crop.choose` specifies.
        threshold: The distance below which two faces match.
    """
    is_match = compute_majority_matches(distances, threshold)
    if is_match.any():
        return 0 if is_match[0] else int(np.median(distances, axis=1).argmin())
    return 0 if distances[0].min() < threshold else None
