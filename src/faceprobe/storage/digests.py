"""Digests of data and files, and checks of whether a file has changed."""

import hashlib
import json
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

TIMESTAMP_RESOLUTION_SECONDS = 2  # FAT's, which is the coarsest in use.


def compute_digest(*values: Any) -> str:
    """Return 32 hex digits that identify the JSON-compatible `values`, ignoring dict order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def compute_array_digest(*arrays: Any) -> str:
    """Return 32 hex digits that identify the contents of the contiguous NumPy `arrays`."""
    return compute_digest([xxh3_128_hexdigest(array) for array in arrays])


def compute_file_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact_zip(path: Path) -> bool:
    """Return whether `path` is a readable zip archive whose members all match their CRCs.

    PyTorch checkpoints are zip archives, but `torch.load` does not verify their CRCs.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile, zlib.error, OSError, ValueError, EOFError, RuntimeError:
        return False


def get_file_signature(path: Path) -> str | None:
    """Return the inode, size, mtime and ctime of `path` as a string, to detect file changes.

    The ctime is included because copying tools preserve the size and the mtime, and the inode
    because renaming a directory changes no timestamp of its files. The result is None if the file
    changed in the last two seconds, because another change could then get the same timestamp.
    """
    stat = path.stat()
    if time.time() - stat.st_ctime < TIMESTAMP_RESOLUTION_SECONDS:
        return None
    return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
