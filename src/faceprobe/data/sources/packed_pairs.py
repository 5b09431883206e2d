"""Reads InsightFace's `.bin` verification files, which are pickles of image pairs and labels.

A restricted unpickler is used, so that a file cannot execute arbitrary code.
"""

import hashlib
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from faceprobe.data.image_dataset import select_evenly
from faceprobe.data.images import Photo, UnreadableImageError, read_photo
from faceprobe.data.preprocessing.detectors import detect_viola_jones
from faceprobe.data.records import Record
from faceprobe.data.sources.pairs import PairList
from faceprobe.errors import UserError, require

# The largest file in use, which has lossless images, is a few hundred megabytes.
MAX_BIN_BYTES = 4_000_000_000
_ALIGNMENT_SAMPLE_COUNT = 16
_DETECTION_SIZE = 128
# A face spans about 85% of the width of an aligned crop, and 45% of that of an LFW photo.
_MIN_ALIGNED_FACE_FRACTION = 0.65


@dataclass(frozen=True, slots=True)
class PackedRecord(Record):
    """An image from an InsightFace `.bin` file, held in memory as encoded bytes in `content`."""

    content: bytes = field(default=b"", repr=False)

    @property
    def content_digest(self) -> str:
        """The SHA-256 of the encoded image."""
        return hashlib.sha256(self.content).hexdigest()

    def read_photo(self) -> Photo:
        """Decode the image."""
        return read_photo(self.content)


class _BufferStub:
    """A placeholder that the unpickler creates instead of a NumPy object or a `bytearray`.

    It stores the object's raw data bytes in `content`, so no NumPy code runs on untrusted input.
    """

    content: bytes | bytearray = b""

    def __init__(self, *arguments: Any) -> None:
        buffers = (argument for argument in arguments if isinstance(argument, bytes | bytearray))
        self.content = next(buffers, b"")

    def __setstate__(self, state: Any) -> None:
        if isinstance(state[-1], bytes):
            self.content = state[-1]


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 stores bytes this way.
            return lambda text, _: text.encode("latin-1")
        if module in ("builtins", "__builtin__") and name == "bytearray":
            return _BufferStub  # Unlike `bytearray`, it cannot be made to allocate memory.
        is_numpy = module.partition(".")[0] == "numpy"
        if is_numpy and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"):
            return _BufferStub
        raise UserError(
            f"the pickle references {module}.{name}, which could execute code. A verification "
            ".bin file may contain only encoded images and labels"
        )


def read_verification_bin(path: Path) -> tuple[list[bytes], np.ndarray]:
    """Read the P verification pairs in the InsightFace `.bin` file at `path`.

    Returns:
        The 2P encoded images, in which pair i is at indices 2i and 2i + 1, and a (P,) bool array
        that is True where both images show the same identity.
    """
    require(
        path.is_file(), f"There is no file at {path}. Expected a .bin file of verification pairs."
    )
    require(
        path.stat().st_size <= MAX_BIN_BYTES,
        f"{path} is above the size limit of 4 GB for a .bin file of verification pairs.",
    )
    try:
        with path.open("rb") as file:
            items, labels = _RestrictedUnpickler(file, encoding="bytes").load()
        images = [_to_bytes(item) for item in items]
        is_genuine = _decode_labels(labels, len(images) // 2)
    except UserError as error:
        raise UserError(f"{path} was not loaded: {error}.") from error
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise UserError(
            f"{path} is damaged, or is not an InsightFace .bin file of verification pairs."
        ) from error
    require(
        len(images) == 2 * len(is_genuine),
        f"{path} has {len(images)} images for {len(is_genuine)} pairs, but a verification .bin "
        "file must have exactly two images for each pair label.",
    )
    return images, is_genuine


def read_packed_pairs(path: Path) -> tuple[PairList, list[list[Record]]]:
    """Read the InsightFace `.bin` verification file at `path` as in-memory image pairs.

    Returns:
        The pairs' names and labels, in ten stratified cross-validation folds, and the two
        `PackedRecord` images of each pair.
    """
    images, is_genuine = read_verification_bin(path)
    # Identical images have one record, so that they are embedded once.
    records: dict[bytes, Record] = {}
    for index, content in enumerate(images):
        records.setdefault(content, PackedRecord(path, f"{index:05}", "", content=content))
    record_pairs = [[records[image] for image in pair] for pair in batched(images, 2, strict=True)]
    names = [(first.name, second.name) for first, second in record_pairs]
    return PairList.with_default_folds(names, is_genuine), record_pairs


def has_aligned_images(path: Path) -> bool:
    """Return whether the `.bin` file at `path` holds aligned face crops, as published ones do.

    It does not if, in a sample of its images, one is not square, the sizes differ, or most have a
    face that fills only a small part of the image.
    """
    images, photos = read_verification_bin(path)[0], []
    for index in select_evenly(np.arange(len(images)), _ALIGNMENT_SAMPLE_COUNT):
        with suppress(UnreadableImageError):  # It is reported when the pairs are loaded.
            photos.append(read_photo(images[index]).pixels)
    if len({side for pixels in photos for side in pixels.shape[:2]}) > 1:
        return False
    return 2 * sum(map(_has_small_face, photos)) <= len(photos)


def _has_small_face(pixels: np.ndarray) -> bool:
    widths = [face.box.width for face in detect_viola_jones(pixels, _DETECTION_SIZE)]
    return bool(widths) and max(widths) < _MIN_ALIGNED_FACE_FRACTION * pixels.shape[1]


def _to_bytes(item: Any) -> bytes:
    if isinstance(item, bytes):
        return item
    return bytes(item if isinstance(item, bytearray) else item.content)


def _decode_labels(labels: Any, pair_count: int) -> np.ndarray:
    # The dtype is unknown, but in any dtype only a false value consists of zero bytes.
    if isinstance(labels, _BufferStub):
        label_bytes = np.frombuffer(labels.content, np.uint8).reshape(pair_count, -1)
        return np.count_nonzero(label_bytes, axis=1) > 0
    return np.array(
        [any(label.content) if isinstance(label, _BufferStub) else bool(label) for label in labels]
    )
