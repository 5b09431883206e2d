"""The union of several data sets, in which each keeps its own identities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faceprobe.data.image_dataset import ImageDataset, select_rows_by_label
from faceprobe.data.records import ExcludedImage
from faceprobe.data.splits import Split
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class UnionDataset:
    """The N images of several data sets, one data set after another.

    Images and identities are named `MEMBER/NAME`, so equal names in two members stay distinct.

    Attributes:
        members: The data sets, by name.
    """

    members: Mapping[str, ImageDataset]
    parent_fingerprint = None

    def __len__(self) -> int:
        return sum(map(len, self.members.values()))

    @cached_property
    def index_ranges(self) -> dict[str, range]:
        """The indices of each member's images, by the member's name."""
        ranges, start = {}, 0
        for name, faces in self.members.items():
            ranges[name] = range(start, start := start + len(faces))
        return ranges

    @cached_property
    def identities(self) -> list[str]:
        """The names of the identities (people), indexed by class label."""
        members = self.members.items()
        return [f"{name}/{identity}" for name, faces in members for identity in faces.identities]

    @cached_property
    def labels(self) -> np.ndarray:
        """The (N,) int64 class label of each image, as an index into `identities`."""
        labels, offset = [], 0
        for faces in self.members.values():
            labels.append(faces.labels + offset)
            offset += len(faces.identities)
        return np.concatenate(labels)

    @cached_property
    def similarity_groups(self) -> np.ndarray | None:
        """An (N,) int64 index that is equal for similar images, or None if no two are similar."""
        groups = None
        for name, faces in self.members.items():
            if faces.similarity_groups is not None:
                groups = np.arange(len(self)) if groups is None else groups
                indices = self.index_ranges[name]
                groups[indices.start : indices.stop] = faces.similarity_groups + indices.start
        return groups

    @property
    def excluded(self) -> list[ExcludedImage]:
        """The images excluded from any member, with the reasons."""
        return [
            image._replace(path=f"{name}/{image.path}")
            for name, faces in self.members.items()
            for image in faces.excluded
        ]

    def combine_splits(self, splits: Sequence[Split]) -> Split:
        """Return the split of the union, given the `splits` of its members in order."""
        shifted = [
            [indices + bounds.start for indices in (split.train, split.val, split.held_out)]
            for split, bounds in zip(splits, self.index_ranges.values(), strict=True)
        ]
        return Split(*map(np.concatenate, zip(*shifted, strict=True)))

    def compute_fingerprint(self, indices: np.ndarray | None = None) -> str:
        """Return a digest that identifies the labeled images at `indices` (default: all)."""
        digests = []
        for name, bounds in self.index_ranges.items():
            member_indices = indices
            if indices is not None:
                is_inside = (indices >= bounds.start) & (indices < bounds.stop)
                member_indices = indices[is_inside] - bounds.start
            digests.append((name, self.members[name].compute_fingerprint(member_indices)))
        return compute_digest(digests)

    def compute_assignment_digest(self) -> str:
        """Return a digest of the members' predefined splits and groups."""
        members = self.members.values()
        return compute_digest([faces.compute_assignment_digest() for faces in members])

    def get_name_and_identity(self, index: int) -> tuple[str, str]:
        """Return the name of the image at `index`, and its identity's name."""
        name, member_index = self._locate_image(index)
        path, identity = self.members[name].get_name_and_identity(member_index)
        return f"{name}/{path}", f"{name}/{identity}"

    def load_crop(self, index: int) -> np.ndarray:
        """Return the face at `index` as uint8 pixels, after illumination normalization."""
        name, member_index = self._locate_image(index)
        return self.members[name].load_crop(member_index)

    def select_preview_indices(self, row_count: int, column_count: int) -> list[np.ndarray]:
        """Return up to `column_count` image indices for each of up to `row_count` identities."""
        return select_rows_by_label(self.labels, row_count, column_count)

    def _locate_image(self, index: int) -> tuple[str, int]:
        ranges = self.index_ranges.items()
        return next((name, index - bounds.start) for name, bounds in ranges if index < bounds.stop)
