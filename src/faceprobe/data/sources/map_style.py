"""Reads a custom map-style PyTorch `Dataset`, whose items are (image, label) pairs."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from faceprobe.data.images import UnreadableImageError, as_photo
from faceprobe.errors import format_single_line, require
from faceprobe.storage.digests import get_file_signature


class MapStyleReader:
    """Reads images and identity labels by index from a map-style PyTorch `dataset` of N items.

    Args:
        dataset: The user's object.
        definition: A digest of the code and the constructor arguments that built it.

    Attributes:
        class_names: The data set's `classes`, which name the integer labels, if it has them.
    """

    def __init__(self, dataset: Any, definition: str) -> None:
        require(
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"),
            f"The data set class {type(dataset).__name__} must define __len__ and __getitem__, as "
            "a map-style PyTorch Dataset does.",
        )
        self.dataset, self._definition = dataset, definition
        self.class_names = [str(name) for name in getattr(dataset, "classes", ())]

    def __len__(self) -> int:
        return len(self.dataset)

    def get_sample_name(self, index: int) -> str:
        """Return a name such as "item 8" for the sample at `index`, for messages and results."""
        return f"item {index}"

    def read_sample(self, index: int) -> tuple[np.ndarray, int | str]:
        """Return the uint8 image, channels last, and the label of the sample at `index`."""
        try:
            item = self.dataset[int(index)]
        except OSError as error:  # Pillow raises this for a corrupt file.
            raise UnreadableImageError(_format_reason(error)) from error
        require(
            isinstance(item, tuple | list) and len(item) >= 2,
            f"Item {index} of {type(self.dataset).__name__} must be an (image, label) pair.",
        )
        image, label = item[0], np.asarray(item[1])
        require(
            label.size == 1 and label.dtype.kind != "O",
            f"The label of item {index} of {type(self.dataset).__name__} must be one number or "
            f"string, not {item[1]!r}.",
        )
        if hasattr(image, "permute") and image.ndim == 3 and len(image) in (1, 3):
            image = image.permute(1, 2, 0)  # A tensor has its channels first.
        try:
            return as_photo(image).pixels, label.item()
        except (OSError, UnreadableImageError) as error:  # A PIL image is decoded only here.
            raise UnreadableImageError(_format_reason(error)) from error

    @cached_property
    def version(self) -> str | None:
        """A digest that changes whenever an item may have, or None if that cannot be guaranteed.

        Arbitrary code can read anything, so the data set has to declare `source_paths`, the files
        and directories that its items come from. For torchvision's `ImageFolder` that is its root.
        """
        paths = getattr(self.dataset, "source_paths", None)
        if paths is None and type(self.dataset).__module__ == "torchvision.datasets.folder":
            paths = self.dataset.root
        if paths is None:
            return None
        hasher = xxh3_128(f"{self._definition}:{len(self)}".encode())
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            require(
                Path(path).exists(),
                f"{type(self.dataset).__name__}.source_paths lists {path}, which does not exist.",
            )
            for file in _iter_files(Path(path).absolute()):
                if not (signature := get_file_signature(file)):
                    return None
                hasher.update(os.fsencode(f"{file}\0{signature}\0"))
        return hasher.hexdigest()


def _iter_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, and otherwise the files under it in a fixed order."""
    if path.is_file():
        yield path
    for directory, subdirectories, names in path.walk(follow_symlinks=True):
        subdirectories.sort()
        yield from filter(Path.exists, (directory / name for name in sorted(names)))


def _format_reason(error: Exception) -> str:
    # The address in the repr of a file object would differ between runs.
    return re.sub(r" <[^<>]* at 0x\w+>", "", f"cannot be read: {format_single_line(error)}")
