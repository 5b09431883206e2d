"""Reads images directly from MXNet RecordIO (`.rec`) files, such as InsightFace's training sets."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from faceprobe.data.images import UnreadableImageError, decode_crop
from faceprobe.data.sources.layouts import list_files
from faceprobe.data.sources.recordio_format import (
    FLAG_COMPLETE,
    FLAG_LAST_PART,
    FRAME_HEADER,
    MAGIC,
    MAX_RECORD_BYTES,
    RECORD_HEADER,
    read_identity_names,
)
from faceprobe.errors import UserError, require
from faceprobe.storage.digests import compute_digest, get_file_signature

_DAMAGED_REASON = "its record is damaged"


class RecordIOReader:
    """Reads the N image records of an MXNet RecordIO (`.rec`) file by index.

    The identity counts in the header record and in InsightFace's `property` file are not read,
    because the labels may contradict them.

    Args:
        location: The `.rec` file, its `.idx` index file, or a directory that contains both.

    Attributes:
        class_names: The identity name of each label, if `faceprobe pack` stored names.
        keys: The (N,) int64 id of each image's record in the `.idx` file, in ascending order.
        offsets: The (N,) int64 byte offset of each image's record in the `.rec` file.
        version: A digest that changes whenever either file does, or None if that cannot be
            guaranteed because one has just been written.
    """

    def __init__(self, location: Path) -> None:
        self.path = _find_rec_file(location)
        # Forked workers would otherwise use the same file position.
        self._files_by_pid: dict[int, BinaryIO] = {}
        index_path = self.path.with_suffix(".idx")
        require(
            index_path.is_file(),
            f"{self.path} needs its RecordIO index file, {index_path.name}, in the same directory.",
        )
        signatures = get_file_signature(self.path), get_file_signature(index_path)
        self.version = compute_digest(signatures) if all(signatures) else None
        self._file_size = self.path.stat().st_size
        keys, offsets = _read_index(index_path)
        self._check_not_truncated(int(offsets.max()))
        self.class_names = read_identity_names(self.path)
        is_image = ~self._find_metadata_records(keys, offsets)
        self.keys, self.offsets = keys[is_image], offsets[is_image]

    def __len__(self) -> int:
        return len(self.keys)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_files_by_pid": {}}

    def get_sample_name(self, index: int) -> str:
        """Return `FILE:KEY`, such as `train.rec:8`, to name the sample at `index` in messages."""
        return f"{self.path.name}:{self.keys[index]}"

    def read_sample(self, index: int) -> tuple[np.ndarray, int]:
        """Return the uint8 image, channels last, and the integer label of the sample at `index`."""
        image, label = self.read_encoded_sample(index)
        return decode_crop(image), label

    def read_encoded_sample(self, index: int) -> tuple[bytes, int]:
        """Return the encoded image and the integer label of the sample at `index`."""
        (label, *_), image = self._read_record(int(self.offsets[index]))
        if not (label.is_integer() and 0 <= label < 2**63):
            raise UnreadableImageError(f"its label is not a non-negative integer: {label:g}")
        return image, int(label)

    def _find_metadata_records(self, keys: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return a bool mask of the header record and of the records with identities' key ranges.

        The header's first label is the key after the last image. It is rounded above 2^24 and may
        be outdated, so a record from there on is metadata only if it contains no image.
        """
        is_metadata, image_end = np.zeros(len(keys), bool), np.inf
        with suppress(UnreadableImageError):
            labels, image = self._read_record(int(offsets[0]))
            if keys[0] == 0 and len(labels) == 2 and not image:
                is_metadata[0], image_end = True, labels[0]
        for index in np.flatnonzero(keys >= image_end * (1 - 2**-23)):
            with suppress(UnreadableImageError):
                is_metadata[index] = not self._read_record(int(offsets[index]))[1]
        return is_metadata

    def _read_record(self, offset: int) -> tuple[tuple[float, ...], bytes]:
        """Return the labels and the encoded image stored at byte `offset` of the `.rec` file."""
        parts, size = [], 0
        for file, length in self._iter_frames(offset):
            if (size := size + length + len(MAGIC)) > MAX_RECORD_BYTES:
                reason = f"too large: the limit is {MAX_RECORD_BYTES:,} bytes for a record"
                raise UnreadableImageError(reason)
            parts.append(file.read(length))
        # The writer splits a payload at each occurrence of the magic number, and omits it.
        payload = MAGIC.join(parts)
        try:
            count, label, *_ = RECORD_HEADER.unpack_from(payload)
            labels = struct.unpack_from(f"<{count}f", payload, RECORD_HEADER.size) or (label,)
        except struct.error as error:
            raise UnreadableImageError(_DAMAGED_REASON) from error
        return labels, payload[RECORD_HEADER.size + 4 * count :]

    def _iter_frames(self, offset: int) -> Iterator[tuple[BinaryIO, int]]:
        """For each part of the record at `offset`, yield the file at its start, and its size."""
        # With a memory map, an epoch's pages would count toward this process's memory.
        if (pid := os.getpid()) not in self._files_by_pid:
            self._files_by_pid[pid] = self.path.open("rb", buffering=0)
        file, flag = self._files_by_pid[pid], None
        while flag not in (FLAG_COMPLETE, FLAG_LAST_PART):
            if not 0 <= offset <= self._file_size - FRAME_HEADER.size:
                raise UnreadableImageError(_DAMAGED_REASON)
            file.seek(offset)
            header = file.read(FRAME_HEADER.size).ljust(FRAME_HEADER.size)
            magic, flag_and_length = FRAME_HEADER.unpack(header)
            flag, length = divmod(flag_and_length, 2**29)
            if magic != MAGIC or offset + FRAME_HEADER.size + length > self._file_size:
                raise UnreadableImageError(_DAMAGED_REASON)
            yield file, length
            offset += FRAME_HEADER.size + _pad_length(length)

    def _check_not_truncated(self, last_offset: int) -> None:
        index_path, hint = self.path.with_suffix(".idx"), "Download or copy it again."
        try:
            lengths = [length for _, length in self._iter_frames(last_offset)]
        except UnreadableImageError as error:
            raise UserError(
                f"{self.path} is truncated, or does not match {index_path.name}: it has no "
                f"complete record at offset {last_offset}. {hint}"
            ) from error
        end = last_offset + sum(FRAME_HEADER.size + _pad_length(length) for length in lengths)
        require(
            end >= self._file_size,
            f"{index_path} is truncated: its records end at offset {end}, but {self.path.name} "
            f"has {self._file_size} bytes. {hint}",
        )


def _read_index(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read the `.idx` file at `path`, and return its sorted keys and their `.rec` byte offsets."""
    try:
        table = pd.read_csv(path, sep=r"\s+", header=None, dtype=np.int64)
        keys, offsets = table.to_numpy().T
    except (ValueError, OverflowError) as error:
        raise UserError(f"{path} is truncated, or is not a RecordIO index.") from error
    order = np.argsort(keys, kind="stable")
    return keys[order], offsets[order]


def _pad_length(length: int) -> int:
    return length + -length % 4


def _find_rec_file(location: Path) -> Path:
    if location.is_file():
        return location.with_suffix(".rec")
    paths = [location / name for name in list_files(location) if name.lower().endswith(".rec")]
    paths = [path for path in paths if path.stem == "train"] or paths
    require(
        len(paths) == 1,
        f"{location} contains {len(paths)} .rec files, but exactly one was expected. Set "
        "dataset.root to the path of the RecordIO (.rec) file to read.",
    )
    return paths[0]
