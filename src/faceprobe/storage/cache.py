"""A disk cache for computed data, such as face crops and embeddings, keyed by input digests.

Parallel processes can share it. An entry that is deleted or corrupt is a cache miss.
"""

import io
import json
import logging
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock
from xxhash import xxh3_64

from faceprobe.storage.atomic import (
    PARTIAL_SUFFIX,
    annotate_write_errors,
    make_partial_path,
    write_atomically,
)
from faceprobe.storage.digests import compute_digest, compute_file_sha256, get_file_signature

# Increment this when cached code changes its output. The old entries are then evicted over time.
GENERATION = 6
ABANDONED_AFTER_SECONDS = 24 * 3600
_SOURCE_LIST_SUFFIX, _MATRIX_SUFFIX = "-sources", ".matrix"
_CHECKSUM_BYTES = 8
# Trimming frees this extra fraction of the limit, so that most writes need no trimming.
_HEADROOM_FRACTION = 0.1
_accounting_lock = threading.Lock()
log = logging.getLogger(__name__)


class _EntryUsage(NamedTuple):
    last_used: float
    size: int
    path: str


@dataclass
class Cache:
    """A least-recently-used disk cache for JSON data and NumPy arrays, with one file per entry.

    Each file ends in a checksum, and a corrupt entry is treated as a cache miss. A failed write
    raises no exception: the entry is not cached, and the first failure is logged.

    Attributes:
        directory: The directory in which the cache creates its `faceprobe-entries` subdirectory.
        limit_gb: The maximum total size of the entries, in gigabytes.
    """

    directory: Path
    limit_gb: float = 20.0
    # The number of bytes that can be written before the next trim.
    _free_bytes: float = field(default=0, repr=False, compare=False)
    _has_warned: bool = field(default=False, repr=False, compare=False)

    @staticmethod
    def make_key(source: str, *parameters: Any) -> str:
        """Return the cache key for a result that is computed from one input and some parameters.

        `source` is the hex digest of the input, such as an image file, and its first 32 digits
        become the key's prefix. `parameters` are all the other JSON-compatible values that affect
        the result.
        """
        return f"{source[:32]}-{compute_digest(GENERATION, *parameters)}"

    def read_json(self, key: str) -> Any | None:
        """Return the data stored under `key`, or None on a miss."""
        content = self._read_entry(key, ".json")
        return content and json.loads(content)

    def write_json(self, key: str, content: Any) -> None:
        """Store the JSON-compatible `content` under `key`."""
        self._write_entry(key, ".json", json.dumps(content).encode())

    def read_array(self, key: str) -> np.ndarray | None:
        """Return the array stored under `key`, or None on a miss."""
        content = self._read_entry(key, ".npy")
        return np.load(io.BytesIO(content)) if content else None

    def write_array(self, key: str, array: np.ndarray) -> None:
        """Store `array` under `key`."""
        np.save(buffer := io.BytesIO(), array)
        self._write_entry(key, ".npy", buffer.getvalue())

    def map_matrix(self, key: str, row_count: int, dtype: Any = np.float32) -> np.ndarray | None:
        """Return a read-only (row_count, D) memory map of a stored matrix, or None on a miss.

        Args:
            key: The key that was passed to `create_matrix`.
            row_count: The number of rows that the matrix was created with.
            dtype: The dtype that it was created with.
        """
        try:
            with self._get_entry_path(key, _MATRIX_SUFFIX).open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError, ValueError:
            return None
        content = _verify_checksum(key, memoryview(mapped))
        return np.frombuffer(content, dtype).reshape(row_count, -1) if content else None

    @contextmanager
    def create_matrix(
        self, key: str, shape: tuple[int, int], dtype: Any = np.float32
    ) -> Iterator[np.ndarray]:
        """Yield a writable memory-mapped matrix, and store it in the cache when the block succeeds.

        If the matrix is too large for the cache, or the cache is not writable, the matrix is backed
        by a temporary file and is not stored.

        Args:
            key: The key to store it under.
            shape: Its numbers of rows and columns.
            dtype: Its element type.
        """
        size = np.dtype(dtype).itemsize * shape[0] * shape[1]
        target = self._get_entry_path(key, _MATRIX_SUFFIX)
        partial, file = make_partial_path(target), None
        try:
            if self._reserve_space(size + _CHECKSUM_BYTES):
                with self._suppress_write_errors(target):
                    file = _allocate_file(self._ensure_parent_directory(partial).open("w+b"), size)
            is_entry = file is not None
            with file or self._create_temporary_file(size) as file:
                matrix = np.memmap(file, dtype, "r+", shape=shape)
                yield matrix
                if is_entry:
                    with self._suppress_write_errors(target):
                        file.seek(size)
                        file.write(_compute_checksum(key, matrix.data.cast("B")))
                        file.flush()
                        partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Hold an interprocess lock on `key`, so that only one job computes an expensive entry."""
        lock_path = self._entries_directory / f"{key[:2]}.lock"
        with ExitStack() as stack:
            with suppress(OSError):  # A read-only cache has no writers to wait for.
                stack.enter_context(FileLock(self._ensure_parent_directory(lock_path)))
            yield

    def hash_files(self, scope: Path, files: Sequence[Path]) -> list[str | OSError]:
        """Return the SHA-256 of each of the `files`, or the `OSError` raised by reading it.

        The digests are cached together under `scope`, a path that identifies the collection, such
        as a data set's root. A file that is unchanged since the last call with the same `scope` is
        not read again.
        """
        key = self.make_key(compute_digest(str(scope.absolute())), "file digests")
        cached_digests = self.read_json(key) or {}
        current_digests: dict[str, str] = {}

        def hash_file(file: Path) -> str | OSError:
            try:
                signature = get_file_signature(file)
                file_key = compute_digest(str(file), signature)
                digest = cached_digests.get(file_key) or compute_file_sha256(file)
            except OSError as error:
                return error
            if signature:
                current_digests[file_key] = digest
            return digest

        digests = [hash_file(file) for file in files]
        if current_digests != cached_digests:
            self.record_sources(key, set(current_digests.values()))
            self.write_json(key, current_digests)
        return digests

    def record_sources(self, source: str, file_digests: Collection[str]) -> None:
        """Record which input files a group of cache entries was computed from.

        The group consists of the entries whose keys were built from the digest `source`.
        `delete_derived_entries` deletes them when it is given any of these `file_digests`.
        """
        prefixes = sorted(digest[:32] for digest in file_digests)
        self.write_json(source[:32] + _SOURCE_LIST_SUFFIX, prefixes)

    def delete_derived_entries(self, file_digests: Collection[str]) -> None:
        """Delete each cache entry computed from an input file whose digest is in `file_digests`."""
        if not file_digests:
            return
        entries, prefixes = list(self._iter_entries()), {digest[:32] for digest in file_digests}
        sources = set(prefixes)
        for name in (entry.name for entry in entries if _SOURCE_LIST_SUFFIX in entry.name):
            source_list = self.read_json(name.removesuffix(".json"))
            # A corrupt source list may have included the files.
            if source_list is None or not prefixes.isdisjoint(source_list):
                sources.add(name[:32])
        for entry in entries:
            if entry.name[:32] in sources:
                Path(entry).unlink(missing_ok=True)

    def enforce_limit(self) -> None:
        """Evict least recently used entries until the cache's total size is within `limit_gb`.

        To avoid a slow directory scan, this does nothing unless this instance has written entries
        or `limit_gb` differs from the limit that was last enforced.
        """
        marker, limit = self._entries_directory / "limit", b"%g" % self.limit_gb
        with suppress(OSError):
            if self._free_bytes or not marker.exists() or marker.read_bytes() != limit:
                self.trim()
                marker.write_bytes(limit)

    def trim(self, required_bytes: float = 0) -> float:
        """Evict least recently used entries until `required_bytes` more fit within `limit_gb`.

        Returns:
            The number of bytes that remain available under the limit.
        """
        free_bytes = self.limit_gb * 1e9
        entries: list[_EntryUsage] = []
        source_lists: dict[str, _EntryUsage] = {}
        for entry in self._iter_entries():
            with suppress(OSError):
                stat = entry.stat()
                usage = _EntryUsage(max(stat.st_atime, stat.st_mtime), stat.st_size, entry.path)
                is_partial = entry.name.endswith(PARTIAL_SUFFIX)
                if is_partial and time.time() - usage.last_used > ABANDONED_AFTER_SECONDS:
                    Path(entry).unlink()
                    continue
                free_bytes -= usage.size
                if _SOURCE_LIST_SUFFIX in entry.name:
                    source_lists[entry.name[:32]] = usage
                elif not is_partial:
                    entries.append(usage)
        # A source list is evicted only after all the entries of its source.
        for usage in entries:
            source = Path(usage.path).name[:32]
            if source_list := source_lists.get(source):
                last_used = max(source_list.last_used, usage.last_used + 1e-3)
                source_lists[source] = source_list._replace(last_used=last_used)
        for usage in sorted([*entries, *source_lists.values()]):
            if free_bytes >= required_bytes:
                break
            with suppress(OSError):
                Path(usage.path).unlink(missing_ok=True)
                free_bytes += usage.size
        return free_bytes

    @property
    def _entries_directory(self) -> Path:
        # A dedicated subdirectory ensures that trimming never deletes a user's file.
        return self.directory / "faceprobe-entries"

    def _iter_entries(self) -> Iterator[os.DirEntry[str]]:
        with suppress(FileNotFoundError):
            for shard_directory in list(self._entries_directory.glob("??")):
                with suppress(OSError), os.scandir(shard_directory) as entries:
                    yield from entries

    def _get_entry_path(self, key: str, suffix: str) -> Path:
        return self._entries_directory / f"{key[:2]}/{key}{suffix}"

    def _read_entry(self, key: str, suffix: str) -> bytes | None:
        try:
            stored = self._get_entry_path(key, suffix).read_bytes()
        except OSError:
            return None
        content = _verify_checksum(key, memoryview(stored))
        return bytes(content) if content else None

    def _write_entry(self, key: str, suffix: str, content: bytes) -> None:
        if self._reserve_space(len(content) + _CHECKSUM_BYTES):
            target = self._get_entry_path(key, suffix)
            with (
                self._suppress_write_errors(target),
                write_atomically(self._ensure_parent_directory(target), durable=False) as partial,
            ):
                partial.write_bytes(content + _compute_checksum(key, content))

    def _reserve_space(self, size: int) -> bool:
        """Reserve `size` bytes for a new entry, evicting old entries if necessary.

        Returns:
            False if `size` exceeds half of `limit_gb` or cannot be freed, and otherwise True.
        """
        limit = self.limit_gb * 1e9
        if size > limit / 2:
            return False
        with _accounting_lock:
            if size > self._free_bytes:
                # Other jobs write too, so the free space is recounted once the headroom is used.
                required_bytes = size + _HEADROOM_FRACTION * limit
                self._free_bytes = min(self.trim(required_bytes), required_bytes)
            if size > self._free_bytes:
                return False
            self._free_bytes -= size
        return True

    def _ensure_parent_directory(self, path: Path) -> Path:
        # Only the owner has access, because faces are personal data.
        self._entries_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        return path

    def _create_temporary_file(self, size: int) -> IO[bytes]:
        """Return an open, unnamed temporary file of `size` bytes, to back a memory map.

        It is created in the cache directory if possible, and otherwise in the system's temporary
        directory.
        """
        with suppress(OSError):
            return _allocate_file(tempfile.TemporaryFile(dir=self._entries_directory), size)
        with annotate_write_errors(Path(tempfile.gettempdir())):
            return _allocate_file(tempfile.TemporaryFile(), size)

    @contextmanager
    def _suppress_write_errors(self, target: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # The cache was deleted during the write.
            pass
        except OSError as error:
            if not self._has_warned:
                log.warning("Could not write %s (%s). It is not cached.", target, error.strerror)
            self._has_warned = True


def _compute_checksum(key: str, content: Any) -> bytes:
    checksum = xxh3_64(key.encode())
    checksum.update(content)
    return checksum.digest()


def _verify_checksum(key: str, stored: memoryview) -> memoryview | None:
    content = stored[:-_CHECKSUM_BYTES]
    return content if stored[-_CHECKSUM_BYTES:] == _compute_checksum(key, content) else None


def _allocate_file(file: IO[bytes], size: int) -> IO[bytes]:
    # A full disk then raises here, instead of crashing a later write to the memory map.
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    file.truncate(size)
    return file
