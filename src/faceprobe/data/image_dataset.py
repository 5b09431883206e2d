"""The interface shared by data sets of image files (`FaceDataset`), packed sets and unions."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from faceprobe.data.records import ExcludedImage


class ImageDataset(Protocol):
    """N labeled face images, addressed by index."""

    def __len__(self) -> int: ...

    @property
    def identities(self) -> list[str]:
        """The names of the identities (people), indexed by class label."""

    @property
    def labels(self) -> np.ndarray:
        """The (N,) class label of each image, as an index into `identities`."""

    @property
    def similarity_groups(self) -> np.ndarray | None:
        """An (N,) index below N that is equal for similar images, or None if there is no group."""

    @property
    def excluded(self) -> Sequence[ExcludedImage]:
        """The files excluded from the data set, such as unreadable images, with the reasons."""

    @property
    def parent_fingerprint(self) -> str | None:
        """The content digest of the data set that this is a subset of, or None if it is whole."""

    def compute_fingerprint(self, indices: np.ndarray | None = None) -> str:
        """Return a digest that identifies the labeled images at `indices` (default: all)."""

    def compute_assignment_digest(self) -> str | None:
        """Return a digest of each image's predefined split (train, val or test) and group.

        A group is a set of related images, such as one video's frames. Returns None if the data set
        defines neither splits nor groups.
        """

    def get_name_and_identity(self, index: int) -> tuple[str, str]:
        """Return the file or record name of the image at `index`, and its identity's name."""

    def load_crop(self, index: int) -> np.ndarray:
        """Return the face at `index` as uint8 pixels, after illumination normalization."""

    def select_preview_indices(self, row_count: int, column_count: int) -> list[np.ndarray]:
        """Return the image indices for a preview grid, sampled evenly from the data set.

        The result has at most `row_count` arrays, one for each row, of at most `column_count`
        indices.
        """


def select_evenly(items: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` of the `items`, evenly spaced from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)]


def select_rows_by_label(labels: np.ndarray, row_count: int, column_count: int) -> list[np.ndarray]:
    """Return the image indices for a preview grid that has one identity in each row.

    Args:
        labels: (N,) the class label of each image, from 0 without gaps.
        row_count: The maximum number of identities, which are evenly spaced over the labels.
        column_count: The maximum number of images of each, which are evenly spaced too.
    """
    selected = select_evenly(np.arange(labels.max(initial=-1) + 1), row_count)
    return [select_evenly(np.flatnonzero(labels == label), column_count) for label in selected]
