"""The top-level photo directories indexed in a gallery: listing them and detecting their moves."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from faceprobe.data.records import ExcludedImage
from faceprobe.data.sources.identity_directories import label_by_directory
from faceprobe.data.sources.layouts import list_images
from faceprobe.errors import require

_MOVE_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class Root:
    """A top-level photo directory that a gallery has indexed, with the settings used for it.

    `named`, `cropped`, `person_level` and `people` are the arguments of `Gallery.index`.
    `detection_size` is the longest image side for face detection, in pixels.
    """

    path: str
    named: bool = True
    cropped: bool = False
    person_level: int | None = None
    people: list[str] | None = None
    detection_size: int = 1280

    @property
    def is_absent(self) -> bool:
        """Whether `path` is missing or empty, for example after a move or on an unmounted drive."""
        return not (Path(self.path).is_dir() and any(Path(self.path).iterdir()))


@dataclass(frozen=True)
class DirectoryListing:
    """The photo files that are currently under a directory, with their identity labels.

    Attributes:
        directory: The directory's absolute path.
        photos: Maps each photo's absolute path to its identity label, or to "" if it is unlabeled.
        excluded: The files that are not photos, and the subdirectories that cannot be read.
    """

    directory: Path
    photos: dict[str, str]
    excluded: list[ExcludedImage]

    def find_unavailable_paths(self, missing_paths: Collection[str]) -> set[str]:
        """Return the `missing_paths` that may be temporarily unavailable rather than deleted.

        These are the paths whose nearest existing ancestor directory contains no photos, as is the
        case for the mount point of an unmounted drive.
        """
        populated = {
            ancestor
            for directory in {Path(path).parent for path in self.photos}
            for ancestor in (directory, *directory.parents)
        }

        def is_unavailable(directory: Path) -> bool:
            return next(filter(os.path.lexists, (directory, *directory.parents))) not in populated

        unavailable = set(filter(is_unavailable, {Path(path).parent for path in missing_paths}))
        return {path for path in missing_paths if Path(path).parent in unavailable}


def scan_directory(directory: Path, root: Root) -> DirectoryListing:
    """Return the photos under `directory`, with identity labels taken from directory names.

    `root` is the indexed top-level directory that equals or contains `directory`, and its settings
    determine the labels. Raises `UserError` if `directory` is missing or has no photos.
    """
    require(directory.is_dir(), f"There is no directory at {directory}. The gallery is unchanged.")
    root_path = Path(root.path)
    names, excluded = list_images(root_path)
    if root.named:
        records = label_by_directory(root_path, names, root.person_level, root.people)
        identities = {str(record.path): record.identity for record in records}
    else:
        identities = {str(root_path / name): "" for name in names}
    photos = {
        path: identity
        for path, identity in identities.items()
        if is_under_directory(path, directory)
    }
    require(
        photos,
        f"There are no photos under {directory}. The gallery is unchanged. To erase that "
        "directory's stored photos from the gallery, run `faceprobe index` with "
        f"forget={directory}.",
    )
    excluded = [item._replace(path=str(root_path / item.path)) for item in excluded]
    excluded = [item for item in excluded if is_under_directory(item.path, directory)]
    return DirectoryListing(directory, photos, excluded)


def resolve_root(directory: Path, roots: Sequence[Root], photo_paths: Collection[str]) -> Root:
    """Return the `Root` (an indexed top-level directory and its settings) to use for `directory`.

    This is the root that contains `directory`, or else a missing root that has moved to
    `directory`, or else a new root with default settings.

    Args:
        directory: The absolute path to index.
        roots: The top-level directories that the gallery has indexed.
        photo_paths: The paths of the gallery's photos. A missing root counts as moved if most of
            its photos exist at the same relative paths under `directory`.
    """
    if ancestors := [root for root in roots if directory.is_relative_to(root.path)]:
        return max(ancestors, key=lambda root: len(root.path))
    for root in (root for root in roots if root.is_absent):
        start = len(root.path) + 1
        names = [path[start:] for path in photo_paths if is_under_directory(path, root.path)]
        sample = names[:: max(1, len(names) // _MOVE_SAMPLE_SIZE)]
        if 2 * sum((directory / name).exists() for name in sample) > len(sample):
            return replace(root, path=str(directory))
    return Root(str(directory))


def is_under_directory(path: str, directory: Path | str) -> bool:
    """Return whether `path` is inside `directory`, by string prefix and without resolving links."""
    return path.startswith(str(directory).rstrip(os.sep) + os.sep)
