"""Writes a RecordIO training set in InsightFace's layout, and resumes after an interruption.

The images are appended to a file in a hidden work directory, with a journal entry after each chunk.
The finished files are renamed into place, the `.rec` file last.
"""

import csv
import json
import logging
import os
import shutil
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from faceprobe.data.packing.chunks import Chunk
from faceprobe.data.records import ExcludedImage
from faceprobe.data.sources.recordio_format import (
    NAMES_SUFFIX,
    encode_record,
    format_identity_names,
)
from faceprobe.errors import UserError, require
from faceprobe.progress import create_progress_bar
from faceprobe.storage.atomic import (
    PARTIAL_SUFFIX,
    annotate_write_errors,
    write_atomically,
    write_text,
)
from faceprobe.storage.digests import compute_digest

MAX_EXACT_LABEL = 2**24  # Labels are float32.
_PROPERTY_FILENAME = "property"
log = logging.getLogger(__name__)


@dataclass
class _JournalEntry:
    """What one chunk has added to the record file, which then had `end_offset` bytes."""

    version: str | None
    end_offset: int = 0
    names: list[str] = field(default_factory=list)
    identities: list[int | str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    excluded: list[ExcludedImage] = field(default_factory=list)


def check_outputs_absent(paths: Sequence[Path]) -> None:
    """Raise `UserError` if one of the files `paths`, which are about to be written, exists."""
    for path in paths:
        require(not path.exists(), f"{path} exists. To replace it, set overwrite=true.")


@contextmanager
def open_recordio_writer(path: Path, *, overwrite: bool) -> Iterator[RecordIOWriter]:
    """Yield a writer of the `.rec` file at `path`, and hold a lock that excludes other processes.

    Unless `overwrite` is true, it raises `UserError` if that file or one of its sidecars exists.
    """
    writer = RecordIOWriter(path, overwrite)
    writer.check_outputs()
    writer.work_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(writer.work_directory / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"Another process is writing {path}.") from error
    try:
        with annotate_write_errors(path):
            yield writer
    finally:
        lock.release()
        if not writer.has_resumable_work:
            shutil.rmtree(writer.work_directory, ignore_errors=True)


class RecordIOWriter:
    """Builds the `.rec` file at `path` with its sidecar files: call `write_chunks`, then `commit`.

    Attributes:
        identities: The label of each identity, numbered from 0 in order of first appearance.
        excluded: The images that were not written, with the reasons.
        work_directory: Holds the unfinished record file and the journal.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        self.identities: dict[int | str, int] = {}
        self.excluded: list[ExcludedImage] = []
        self.work_directory = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
        self._records_path = self.work_directory / "records"
        # Once this file exists, the sidecars that are beside `path` may be this writer's.
        self._commit_marker = self.work_directory / "committing"
        self._labels, self._offsets = array("q"), array("q")
        self._end_offset = self._entry_count = 0

    @property
    def image_count(self) -> int:
        """The number of images written so far."""
        return len(self._labels)

    @property
    def has_resumable_work(self) -> bool:
        """Whether `work_directory` holds a finished chunk that is not committed yet."""
        return self._records_path.exists() and self._get_entry_path(0).exists()

    def check_outputs(self) -> None:
        """Raise `UserError` if committing would replace a file without permission."""
        if not self._overwrite:
            suffixes = (".idx", ".lst", NAMES_SUFFIX)
            sidecars = [*map(self._path.with_suffix, suffixes), *self._list_property_paths()]
            check_outputs_absent([self._path, *([] if self._commit_marker.exists() else sidecars)])

    def write_chunks(self, chunks: Sequence[Chunk], settings_digest: str) -> None:
        """Append `chunks`, except leading ones that an earlier job with `settings_digest` wrote."""
        versions = [
            item.version and compute_digest(item.version, settings_digest) for item in chunks
        ]
        counts = [chunk.image_count or 0 for chunk in chunks]
        with self._records_path.open("ab") as file:
            self._restore_entries(versions, file.tell())
            file.truncate(self._end_offset)
            file.seek(self._end_offset)
            first_index = self._entry_count
            with create_progress_bar("Packing", sum(counts[first_index:]) or None) as progress:
                for index in range(first_index, len(chunks)):
                    progress.set_postfix_str(f"part {index + 1}/{len(chunks)}", refresh=False)
                    self._write_chunk(file, chunks[index], versions[index], progress)

    def commit(self, image_size: int) -> None:
        """Finish the files for images of `image_size` pixels, and give them their final names."""
        self.check_outputs()
        order = np.argsort(self._labels, kind="stable")  # An identity has consecutive keys.
        # A reader would round the header's image count above `MAX_EXACT_LABEL`. Without a header,
        # InsightFace's reader uses every key.
        has_header = self.image_count + len(self.identities) < MAX_EXACT_LABEL
        offsets = np.asarray(self._offsets)[order]
        if has_header:
            *range_offsets, header_offset = self._append_metadata_records()
            offsets = np.concatenate([[header_offset], offsets, range_offsets])
        self._commit_marker.touch()
        self._path.unlink(missing_ok=True)  # It would not match the new index file.
        with write_atomically(self._path.with_suffix(".idx")) as partial, partial.open("w") as file:
            file.writelines(f"{key}\t{offset}\n" for key, offset in enumerate(map(int, offsets)))
        self._write_source_list(np.argsort(order) + has_header)
        names = format_identity_names(list(self.identities), self._records_path.stat().st_size)
        write_text(self._path.with_suffix(NAMES_SUFFIX), names)
        for path in self._list_property_paths():
            write_text(path, f"{len(self.identities)},{image_size},{image_size}\n")
        self._records_path.replace(self._path)

    def _list_property_paths(self) -> list[Path]:
        """Return InsightFace's `property` file, which describes a directory's `train.rec` only."""
        return [self._path.with_name(_PROPERTY_FILENAME)] if self._path.stem == "train" else []

    def _get_entry_path(self, index: int) -> Path:
        return self.work_directory / f"{index}.json"

    def _read_entry(self, index: int) -> _JournalEntry:
        return _JournalEntry(**json.loads(self._get_entry_path(index).read_bytes()))

    def _restore_entries(self, versions: Sequence[str | None], file_size: int) -> None:
        """Adopt the leading journal entries that have the expected `versions`; delete the rest."""
        for index, version in enumerate(versions):
            if not (version and self._get_entry_path(index).exists()):
                break
            entry = self._read_entry(index)
            if entry.version != version or entry.end_offset > file_size:
                break
            self._adopt_entry(entry)
        for path in self.work_directory.glob("*.json"):
            if int(path.stem) >= self._entry_count:
                path.unlink()
        if self._entry_count:
            log.info("Resuming after %s images that are packed already.", f"{self.image_count:,}")

    def _write_chunk(
        self, file: BinaryIO, chunk: Chunk, version: str | None, progress: tqdm
    ) -> None:
        entry = _JournalEntry(version)
        for item in chunk.iter_items():
            if isinstance(item, ExcludedImage):
                entry.excluded.append(item)
            else:
                entry.names.append(item.name)
                entry.identities.append(item.identity)
                entry.offsets.append(file.tell())
                file.write(encode_record([self._assign_label(item.identity)], item.content))
            progress.update()
        entry.end_offset = file.tell()
        _flush_to_disk(file)
        write_text(self._get_entry_path(self._entry_count), json.dumps(vars(entry)))
        self._adopt_entry(entry)

    def _assign_label(self, identity: int | str) -> int:
        label = self.identities.setdefault(identity, len(self.identities))
        if label > MAX_EXACT_LABEL:
            raise UserError(f"RecordIO cannot label more than {MAX_EXACT_LABEL:,} identities.")
        return label

    def _adopt_entry(self, entry: _JournalEntry) -> None:
        self._labels.extend(map(self._assign_label, entry.identities))
        self._offsets.extend(entry.offsets)
        self.excluded += [ExcludedImage(*item) for item in entry.excluded]
        self._end_offset, self._entry_count = entry.end_offset, self._entry_count + 1

    def _append_metadata_records(self) -> list[int]:
        """Append each identity's key range and then the header record, and return their offsets."""
        bounds = (1 + np.cumsum([0, *np.bincount(self._labels)])).tolist()
        header = bounds[-1], bounds[-1] + len(self.identities)
        offsets = []
        with self._records_path.open("ab") as file:
            for labels in (*pairwise(bounds), header):
                offsets.append(file.tell())
                file.write(encode_record(labels))
            _flush_to_disk(file)
        return offsets

    def _write_source_list(self, keys: np.ndarray) -> None:
        """Write the `.lst` file: each image's key among `keys`, its label and its source."""
        entries = map(self._read_entry, range(self._entry_count))
        names = (name for entry in entries for name in entry.names)
        with (
            write_atomically(self._path.with_suffix(".lst")) as partial,
            partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            rows = zip(map(int, keys), self._labels, names, strict=True)
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
