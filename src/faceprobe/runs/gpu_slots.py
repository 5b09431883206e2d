"""Spreads the parallel jobs of a sweep over a machine's GPUs."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from faceprobe.runs.jobs import LOCKS_DIRECTORY_NAME


@contextmanager
def claim_gpu(run_directory: Path, gpu_count: int) -> Iterator[int]:
    """Reserve the least used of `gpu_count` GPUs for one job of a sweep, and yield its index.

    The reservation is a file lock in the sweep's `run_directory`, which is released when the block
    or the process ends. Jobs share a GPU only if more than `gpu_count` run at the same time.
    """
    for slot in count():
        lock = FileLock(run_directory / LOCKS_DIRECTORY_NAME / f"gpu-{platform.node()}-{slot}")
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    try:
        yield slot % gpu_count
    finally:
        lock.release()
