"""Divides a data set's images into a gallery and probes, for 1:N identification."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from faceprobe.data.faces import FaceDataset
from faceprobe.data.records import ExcludedImage, Record
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import split_faces
from faceprobe.errors import UserError, require

_NO_MATE_REASON = "a probe whose identity has no usable gallery image"


@dataclass(frozen=True)
class GallerySplitConfig:
    """The `split` settings of `faceprobe identify`, for a data set with no predefined split.

    Attributes:
        gallery: The number of each identity's images to enroll in the gallery. The rest are probes.
        held_out: The fraction of the identities that are not enrolled. All their images are
            non-mated probes.
        seed: The random seed that selects those identities and the enrolled images.
    """

    gallery: int = 1
    held_out: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.gallery >= 1, f"split.gallery must be 1 or more, not {self.gallery}.")
        self.to_training_split()  # This validates the other settings.

    def to_training_split(self) -> SplitConfig:
        """Return the split whose training images are the gallery, and whose others are probes."""
        return SplitConfig(self.gallery, self.held_out, self.seed)


class GallerySplit(NamedTuple):
    """A gallery and its probes, as sorted indices into a data set, and the images left out."""

    gallery: np.ndarray
    probes: np.ndarray
    excluded: tuple[ExcludedImage, ...] = ()


def draw_gallery_split(faces: FaceDataset, config: GallerySplitConfig) -> GallerySplit:
    """Draw a gallery and probes from `faces` at random, keeping related images on one side.

    An identity with two or more images keeps at least one as a probe, and an enrolled identity with
    a single image is a distractor.
    """
    try:
        split = split_faces(faces, config.to_training_split())
    except UserError as error:
        raise UserError(
            f"split.gallery={config.gallery} and split.held_out={config.held_out:g} leave too "
            "little to score: the gallery needs two identities, and one of them needs more images "
            "than split.gallery."
        ) from error
    if config.held_out:
        return GallerySplit(split.train, np.union1d(split.val, split.held_out))
    # A group that spans identities can leave one of them unenrolled, even in a closed set.
    names = (faces.samples[index].record.name for index in split.held_out)
    excluded = tuple(ExcludedImage(name, _NO_MATE_REASON) for name in names)
    return GallerySplit(split.train, split.val, excluded)


def select_split_names(records: Collection[Record]) -> tuple[str, str]:
    """Return the names of the predefined splits of `records` that are the gallery and the probes.

    Without gallery and probe images, they are the training images and the validation images, or the
    test images if there are no validation images.
    """
    names = {record.split for record in records}
    if names & {"gallery", "probe"}:
        return "gallery", "probe"
    return "train", "val" if "val" in names else "test"


def apply_predefined_split(faces: FaceDataset, listed: Collection[Record]) -> GallerySplit:
    """Return the gallery and the probes that the data set itself assigns.

    A probe is excluded if a gallery image is similar to it or in its group, which would inflate the
    scores, or if all its mates are unusable, which would make it an impostor.

    Args:
        faces: The usable images.
        listed: All the images that the data set lists, including those that are not in `faces`.
    """
    gallery_name, probe_name = select_split_names(listed)
    records = [sample.record for sample in faces.samples]
    is_gallery = np.array([record.split == gallery_name for record in records])
    is_probe = np.array([record.split == probe_name for record in records])
    gallery = [record for record in records if record.split == gallery_name]
    gallery_groups = {(record.identity, record.group) for record in gallery if record.group}
    lost_identities = {record.identity for record in listed if record.split == gallery_name}
    lost_identities -= {record.identity for record in gallery}
    is_similar, excluded = faces.expand_to_groups(is_gallery), []
    for index in np.flatnonzero(is_probe):
        record = records[index]
        if is_similar[index] or (record.identity, record.group) in gallery_groups:
            reason = "a probe in the same group as a gallery image"
        elif record.identity in lost_identities:
            reason = _NO_MATE_REASON
        else:
            continue
        is_probe[index] = False
        excluded.append(ExcludedImage(record.name, reason))
    require(
        is_gallery.any() and is_probe.any(),
        f"Identification needs usable images in both the splits '{gallery_name}' and "
        f"'{probe_name}', but they have {is_gallery.sum():,} and {is_probe.sum():,}."
        + (f" {excluded[0].path} is {excluded[0].reason}." if excluded else ""),
    )
    return GallerySplit(np.flatnonzero(is_gallery), np.flatnonzero(is_probe), tuple(excluded))
