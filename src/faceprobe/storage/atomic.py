"""Atomic file writes: a failed write leaves the previous file unchanged."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `target` if the block succeeds.

    Args:
        target: The file to create or replace. Missing parent directories are created.
        durable: Whether to call fsync before renaming, so that the content survives a power
            failure. Pass False for data that can be recomputed.
    """
    partial = make_partial_path(target)
    try:
        with annotate_write_errors(target, partial):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if durable:
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


def make_partial_path(target: Path) -> Path:
    """Return a unique temporary path to write to before renaming the file to `target`.

    It is in the directory of `target`, because a rename is atomic only within one file system.
    """
    return target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


@contextmanager
def annotate_write_errors(target: Path, partial: Path | None = None) -> Iterator[None]:
    """Re-raise an `OSError` from the `with` block with `target` as its file name.

    This applies only if the error has no file name, as when the disk is full, or if it names the
    temporary file `partial`. Other errors propagate unchanged.
    """
    try:
        yield
    except OSError as error:
        if error.strerror and str(error.filename) in ("None", str(partial)):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


def write_text(target: Path, text: str) -> None:
    """Atomically write `text` to `target` as UTF-8, without translating newlines."""
    with write_atomically(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(target: Path, content: Any) -> None:
    """Atomically write `content` to `target` as indented JSON."""
    write_text(target, json.dumps(content, indent=2) + "\n")
