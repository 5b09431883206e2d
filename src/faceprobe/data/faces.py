"""Loading of a data set of image files as labeled face crops, excluding unusable images."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median

import numpy as np

from faceprobe.data.duplicates import drop_duplicates
from faceprobe.data.image_dataset import ImageDataset, select_rows_by_label
from faceprobe.data.images import to_network_input
from faceprobe.data.preprocessing.crop_cache import CropCache, Sample
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.records import (
    IDENTITY_MISMATCH_REASON,
    NO_FACE_REASON,
    ExcludedImage,
    Record,
    get_exclusion_category,
)
from faceprobe.data.similarity_groups import find_first_similar_indices, group_similar_images
from faceprobe.data.sources.datasets import DatasetConfig, filter_by_min_images, find_records
from faceprobe.errors import UserError
from faceprobe.storage.digests import compute_digest

log = logging.getLogger(__name__)

# The images count as already cropped if the median face spans this fraction of their width.
_MIN_CROPPED_FACE_FRACTION = 0.65
_HINTS_BY_REASON = {
    NO_FACE_REASON: "set crop=none if the images are already cropped, or ",
    IDENTITY_MISMATCH_REASON: ("set dataset.find_named_face=false to skip the identity check, or "),
}


@dataclass(frozen=True)
class FaceDataset:
    """A data set of N face crops with identity labels, loaded from the disk cache on demand.

    Attributes:
        samples: The metadata of the N usable images.
        crop_cache: Loads the cropped pixels of a sample.
        illumination: The illumination normalization applied to each crop when it is loaded.
        undetected: The images excluded because the labeled face was not found in them. They take
            part in drawing the training/validation split, so that it does not depend on the
            detector.
        excluded: Every file that is not used, with the reason.
        is_mirrored: Whether `load_input` flips each image horizontally.
        parent_fingerprint: If `drop_samples` created this data set, the content digest of the data
            set before the samples were dropped. Otherwise None.
    """

    samples: list[Sample]
    crop_cache: CropCache
    illumination: Illumination
    undetected: tuple[Sample, ...] = ()
    excluded: tuple[ExcludedImage, ...] = ()
    is_mirrored: bool = False
    parent_fingerprint: str | None = None

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def identities(self) -> list[str]:
        """The sorted, distinct names of the identities (people) in the data set."""
        return sorted({sample.record.identity for sample in self.samples})

    @cached_property
    def labels(self) -> np.ndarray:
        """The (N,) int64 class label of each image, as an index into `identities`."""
        labels = {identity: label for label, identity in enumerate(self.identities)}
        return np.array([labels[sample.record.identity] for sample in self.samples], np.int64)

    @cached_property
    def similarity_groups(self) -> np.ndarray | None:
        """An (N,) int64 index that is equal for similar images, or None if no two are similar.

        Such a group, for example a photo and its altered copies, belongs to one identity.
        """
        groups = find_first_similar_indices(self.samples)
        return None if np.array_equal(groups, np.arange(len(self))) else groups

    @cached_property
    def crops_fingerprint(self) -> str:
        """A digest that changes whenever `load_input` would return different pixels."""
        crop_keys = [sample.crop_key for sample in self.samples]
        return compute_digest(crop_keys, asdict(self.illumination), self.is_mirrored)

    @cached_property
    def median_crop_shape(self) -> tuple[int, int]:
        """The median height and width of the crops, to which raw-pixel features are resized."""
        height, width = np.median([sample.crop_shape for sample in self.samples], axis=0)
        return int(height), int(width)

    def compute_fingerprint(self, indices: np.ndarray | None = None) -> str:
        """Return a digest of the pixels, labels, boxes and landmarks of the images at `indices`.

        If `indices` is None, it covers all images. The digest does not depend on the crop settings,
        the file paths or the order of the images.
        """
        samples = self.samples if indices is None else [self.samples[index] for index in indices]
        entries = []
        for sample in samples:
            box, landmarks = sample.record.box or (), sample.record.landmarks or ()
            entries.append((sample.pixel_digest, sample.record.identity, box, *landmarks))
        return compute_digest(sorted(entries))

    def compute_assignment_digest(self) -> str | None:
        """Return a digest of each image's predefined split (train, val or test) and groups.

        The groups are a manifest's, such as one video's frames, and those of similar images.
        Returns None if the data set has neither splits nor groups.
        """
        assignments = [
            (sample.pixel_digest, sample.record.split or "", sample.record.group or "")
            + ((sample.similarity_group,) if sample.similarity_group else ())
            for sample in self.samples
        ]
        if not any(any(assignment[1:]) for assignment in assignments):
            return None
        return compute_digest(sorted(assignments))

    def expand_to_groups(self, mask: np.ndarray) -> np.ndarray:
        """Return the (N,) bool `mask`, also true for each image that is similar to a true one."""
        groups = self.similarity_groups
        return mask if groups is None else np.isin(groups, groups[mask])

    def get_name_and_identity(self, index: int) -> tuple[str, str]:
        """Return the relative file path of the image at `index`, and its identity's name."""
        record = self.samples[index].record
        return record.name, record.identity

    def load_crop(self, index: int) -> np.ndarray:
        """Return the illumination-normalized face crop at `index`, as (H, W) or (H, W, 3) uint8."""
        return self.illumination(self.crop_cache.load_crop(self.samples[index]))

    def load_input(self, index: int, size: int) -> np.ndarray:
        """Return the crop at `index` as a network input: (`size`, `size`, 3) uint8 RGB."""
        pixels = to_network_input(self.load_crop(index), size)
        return np.ascontiguousarray(pixels[:, ::-1]) if self.is_mirrored else pixels

    def select_preview_indices(self, row_count: int, column_count: int) -> list[np.ndarray]:
        """Return the image indices for a preview grid, as one array for each row of the grid.

        Each of up to `row_count` rows has up to `column_count` images of one identity. Both the
        identities and their images are evenly spaced over the data set.
        """
        return select_rows_by_label(self.labels, row_count, column_count)

    def drop_samples(self, drop_mask: np.ndarray) -> FaceDataset:
        """Return the subset without the samples where the (N,) bool `drop_mask` is true."""
        if not drop_mask.any():
            return self
        samples = [self.samples[index] for index in np.flatnonzero(~drop_mask)]
        return replace(self, samples=samples, parent_fingerprint=self.compute_fingerprint())


def load_face_dataset(
    config: DatasetConfig, crop_cache: CropCache, illumination: Illumination, data_dir: Path
) -> FaceDataset:
    """Find and crop a data set's images, exclude the unusable ones, and group similar ones.

    Args:
        config: Locates and filters the images.
        crop_cache: Crops the images.
        illumination: The illumination normalization applied to each crop when it is loaded.
        data_dir: The directory that contains the data set if `config.root` is not set.
    """
    records, excluded = find_records(config, data_dir)
    selected = filter_by_min_images(records, config)
    if skipped_count := len(records) - len(selected):
        message = "Skipping %s images of identities with fewer than dataset.min_images=%d."
        log.info(message, f"{skipped_count:,}", config.min_images)
    faces = prepare_face_dataset(selected, config, crop_cache, illumination)
    return replace(faces, excluded=(*excluded, *faces.excluded))


def prepare_face_dataset(
    records: list[Record], config: DatasetConfig, crop_cache: CropCache, illumination: Illumination
) -> FaceDataset:
    """Crop the images of `records`, exclude the unusable ones, and group similar ones.

    The other arguments are those of `load_face_dataset`.
    """
    samples, excluded = crop_cache.prepare_samples(records)
    if config.duplicates == "drop":
        samples, duplicates = drop_duplicates(samples)
        samples, conflicts = group_similar_images(samples, crop_cache.cache)
        excluded += duplicates + conflicts
    undetected = []
    if not _is_cropped(config, samples):
        undetected = [sample for sample in samples if not sample.is_detected]
        samples = [sample for sample in samples if sample.is_detected]
        excluded += [ExcludedImage(sample.record.name, NO_FACE_REASON) for sample in undetected]
    return FaceDataset(samples, crop_cache, illumination, tuple(undetected), tuple(excluded))


def _is_cropped(config: DatasetConfig, samples: list[Sample]) -> bool:
    if config.cropped is not None:
        return config.cropped
    fractions = [sample.face_width_fraction for sample in samples if sample.is_detected]
    return bool(fractions) and median(fractions) >= _MIN_CROPPED_FACE_FRACTION


def check_excluded_fraction(faces: ImageDataset, config: DatasetConfig) -> None:
    """Raise `UserError` if `faces` is empty or too many of its images were excluded.

    `config.max_left_out` is the largest allowed fraction of excluded images, such as unreadable
    files. Without this check, metrics could silently describe only a small part of the data set.
    """
    check_excluded_images(faces.excluded, len(faces), config)


def check_excluded_images(
    excluded: Iterable[ExcludedImage], usable_count: int, config: DatasetConfig
) -> None:
    """Apply `check_excluded_fraction` to `excluded` images and `usable_count` remaining ones."""
    lost_images = [image for image in excluded if image.is_data_loss]
    total_count = usable_count + len(lost_images)
    if usable_count and len(lost_images) <= config.max_left_out * total_count:
        return
    category_counts = Counter(get_exclusion_category(image.reason) for image in lost_images)
    category, count = category_counts.most_common(1)[0]
    example = next(image.path for image in lost_images if image.reason.startswith(category))
    hint = _HINTS_BY_REASON.get(category, "")
    raise UserError(
        f"{len(lost_images)} of {total_count} images would be excluded ({count}: {category}, such "
        f"as {example}).\n`faceprobe inspect` lists them; {hint}raise dataset.max_left_out (the "
        f"largest fraction of the images that may be excluded, now {config.max_left_out:g}) to "
        "continue without them."
    )
