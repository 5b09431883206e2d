"""Finds the image files that a verification pair list names, in a directory or in a data set."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from os.path import isfile
from pathlib import Path

import numpy as np

from faceprobe.data.image_dataset import select_evenly
from faceprobe.data.records import Record
from faceprobe.data.sources.layouts import IMAGE_NAME_PATTERN, normalize_name, resolve_unicode_path
from faceprobe.errors import require

_PROBE_COUNT = 16
# A directory with more subdirectories has one for each identity, not each version of the images.
_MAX_SUBDIRECTORY_COUNT = 100
_ALTERNATIVE_SUFFIXES = (".jpg", ".png", ".jpeg")


def find_image_directory(names: Sequence[str], directories: Iterable[Path]) -> Path | None:
    """Return the first of `directories`, or a subdirectory of it, that has most of the images.

    Args:
        names: The image paths in a pair list, of which a sample is looked up.
        directories: The directories to try, in order.

    Raises:
        UserError: Two subdirectories of one directory have the images.
    """
    probes = [names[index] for index in select_evenly(np.arange(len(names)), _PROBE_COUNT)]

    def has_images(directory: Path) -> bool:
        return 2 * sum(bool(find_image_file(directory, name)) for name in probes) > len(probes)

    for directory in directories:
        if has_images(directory):
            return directory
        subdirectories = sorted(directory.glob("[!.]*/"))
        if len(subdirectories) > _MAX_SUBDIRECTORY_COUNT:
            continue
        matches = list(filter(has_images, subdirectories))
        require(
            len(matches) < 2,
            f"The pair list's images, such as {probes[0]}, are in each of "
            f"{' and '.join(map(str, matches))}. Set dataset.root to the directory to use, or move "
            "the list into it.",
        )
        if matches:
            return matches[0]
    return None


def find_image_file(directory: Path, name: str) -> str | None:
    """Return the relative path of the image `name` under `directory`, or None if it is missing.

    Copies of a benchmark differ in their image format, so the file may have another suffix. An
    image whose file name starts with its identity may also be outside that identity's directory.
    """
    stems = IMAGE_NAME_PATTERN.sub("", name), "/".join(_get_path_key(name))
    candidates = [name, *(stem + suffix for stem in stems for suffix in _ALTERNATIVE_SUFFIXES)]
    paths = (resolve_unicode_path(directory, candidate) for candidate in candidates)
    # Unlike `Path.is_file`, `isfile` accepts a name that is too long to exist.
    return next((path for path in paths if isfile(directory / path)), None)  # noqa: PTH113


def match_dataset_records(
    names: Iterable[str], records: Sequence[Record], path: Path
) -> dict[str, Record]:
    """Return the record whose path ends with each of the `names`, whatever its suffix.

    Args:
        names: The image paths in a pair list.
        records: The images of a data set.
        path: The pair list's path, for error messages.
    """
    keys = {name: _get_path_key(name) for name in names}
    key_lengths, matches = set(map(len, keys.values())), defaultdict(list)
    for record in records:
        components = _split_image_path(record.name)
        for key in {components[-length:] for length in key_lengths}:
            matches[key].append(record)
    for name, key in keys.items():
        require(
            matches[key],
            f"{path} names the image {name}, which is not in the data set at {records[0].root}. "
            "Set dataset.root to the directory with the images that this pair list refers to.",
        )
        require(
            len(matches[key]) == 1,
            f"{path} names the image {name}, which matches both "
            f"{' and '.join(record.name for record in matches[key][:2])}. Set dataset.root to a "
            "directory with one version of the images.",
        )
    return {name: matches[key][0] for name, key in keys.items()}


def _split_image_path(name: str) -> tuple[str, ...]:
    stem = IMAGE_NAME_PATTERN.sub("", name).replace("\\", "/").removeprefix("./")
    return tuple(normalize_name(stem).split("/"))


def _get_path_key(name: str) -> tuple[str, ...]:
    """Return the components that identify an image: for `Ann/Ann_0001.jpg`, only `Ann_0001`."""
    components = _split_image_path(name)
    repeats_identity = len(components) == 2 and components[1].startswith(f"{components[0]}_")
    return components[1:] if repeats_identity else components
