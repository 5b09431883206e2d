"""Training sets of already cropped faces, such as RecordIO files, that are read by index.

Unlike a directory of photos, such a set has no object or cache entry for each image, only arrays.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from xxhash import xxh3_128

from faceprobe.data.image_dataset import select_rows_by_label
from faceprobe.data.images import UnreadableImageError
from faceprobe.data.packed_scan import PackedReader, load_scan
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.records import ExcludedImage
from faceprobe.errors import UserError
from faceprobe.storage.cache import Cache
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True, eq=False)
class PackedDataset:
    """The N usable images of a RecordIO file or a PyTorch dataset, which are already cropped faces.

    Attributes:
        source: Reads an image by its index among all the samples, usable or not.
        illumination: The illumination normalization applied to each image when it is read.
        source_indices: (N,) each image's index in `source`.
        source_labels: (N,) each image's label, as `source` gives it.
        digests: (N,) uint64 exact hashes of the pixels.
        hashes: (N, 4) compact perceptual hashes.
        excluded: Every sample that is not used, with the reason.
    """

    source: PackedReader
    illumination: Illumination
    source_indices: np.ndarray
    source_labels: np.ndarray
    digests: np.ndarray
    hashes: np.ndarray
    excluded: tuple[ExcludedImage, ...] = ()
    parent_fingerprint = similarity_groups = None

    @classmethod
    def load(cls, source: PackedReader, illumination: Illumination, cache: Cache) -> PackedDataset:
        """Read every sample of `source`, unless `cache` has the result, and omit the unreadable.

        `illumination` is the normalization to apply to each image.
        """
        scan = load_scan(source, cache)
        indices = np.delete(np.arange(len(source)), [index for index, _ in scan.failures])
        excluded = tuple(
            ExcludedImage(source.get_sample_name(index), reason) for index, reason in scan.failures
        )
        return cls(source, illumination, indices, scan.labels, scan.digests, scan.hashes, excluded)

    def __len__(self) -> int:
        return len(self.source_indices)

    @cached_property
    def identities(self) -> list[str]:
        """The names of the identities (people), one for each distinct label of the source."""
        values = self._distinct_labels.tolist()
        if self._has_class_names:
            return [self.source.class_names[value] for value in values]
        return list(map(str, values))

    @cached_property
    def labels(self) -> np.ndarray:
        """The (N,) int64 class label of each image, as an index into `identities`."""
        return np.searchsorted(self._distinct_labels, self.source_labels)

    @property
    def has_identity_names(self) -> bool:
        """Whether `identities` are names, not numbers that mean nothing outside this data set."""
        return self._has_class_names or self.source_labels.dtype.kind == "U"

    def compute_fingerprint(self, indices: np.ndarray | None = None) -> str:
        """Return a digest of the pixels and labels of the images at `indices` (default: all)."""
        hasher = xxh3_128()
        for array in (self.digests, self.labels):
            hasher.update((array if indices is None else array[indices]).data)
        return compute_digest(self.identities, hasher.hexdigest())

    def compute_assignment_digest(self) -> None:
        """Return None: this data set has no predefined training/validation assignment to hash."""

    def get_name_and_identity(self, index: int) -> tuple[str, str]:
        """Return the name of the image at `index`, such as `train.rec:8`, and of its identity."""
        name = self.source.get_sample_name(self.source_indices[index])
        return name, self.identities[self.labels[index]]

    def select_preview_indices(self, row_count: int, column_count: int) -> list[np.ndarray]:
        """Return up to `column_count` image indices for each of up to `row_count` identities."""
        return select_rows_by_label(self.labels, row_count, column_count)

    def load_crop(self, index: int) -> np.ndarray:
        """Return the image at `index`, illumination-normalized, as (H, W) or (H, W, 3) uint8."""
        return self.illumination(self.read_pixels(index))

    def read_pixels(self, index: int) -> np.ndarray:
        """Return the image at `index` as it is stored, as (H, W) or (H, W, 3) uint8."""
        try:
            return self.source.read_sample(self.source_indices[index])[0]
        except UnreadableImageError as error:
            raise UserError(
                f"{self.get_name_and_identity(index)[0]} was readable when the job started, but "
                f"now fails ({error}). Check the data set's files, and run the command again."
            ) from error

    def drop_samples(self, drop_mask: np.ndarray) -> PackedDataset:
        """Return the subset without the images where the (N,) bool `drop_mask` is true."""
        if not drop_mask.any():
            return self
        names = "source_indices", "source_labels", "digests", "hashes"
        return replace(self, **{name: getattr(self, name)[~drop_mask] for name in names})

    @cached_property
    def _distinct_labels(self) -> np.ndarray:
        return np.unique(self.source_labels)

    @property
    def _has_class_names(self) -> bool:
        values, name_count = self._distinct_labels, len(self.source.class_names)
        return values.dtype.kind in "iu" and bool(((values >= 0) & (values < name_count)).all())
