"""The one pass over a packed data set that decodes, labels and hashes every image."""

import random
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from threadpoolctl import threadpool_limits
from xxhash import xxh3_64_intdigest

from faceprobe.data.compact_hashes import hash_images
from faceprobe.data.images import UnreadableImageError
from faceprobe.progress import create_progress_bar
from faceprobe.resources import count_usable_cores
from faceprobe.storage.cache import Cache

_CHUNK_SIZE = 1024
_MAX_RETRIED_FAILURES = 100
_ARRAY_FIELDS = ("labels", "digests", "hashes")


class PackedReader(Protocol):
    """Reads N labeled images by index, from a RecordIO file or a PyTorch `Dataset`."""

    def __len__(self) -> int: ...

    @property
    def class_names(self) -> Sequence[str]:
        """The identity name for each integer label, or nothing if the source has no names."""

    @property
    def version(self) -> str | None:
        """A digest that changes whenever a sample may have, or None if there is no such digest."""

    def get_sample_name(self, index: int) -> str:
        """Return the name of the sample at `index`, for messages and results."""

    def read_sample(self, index: int) -> tuple[np.ndarray, int | str]:
        """Return the uint8 image and the label at `index`, or raise `UnreadableImageError`."""


class Scan(NamedTuple):
    """What is known about a packed data set once each of its samples has been read.

    Attributes:
        labels: (M,) the label of each readable sample, as the source gives it.
        digests: (M,) uint64 exact hashes of their pixels.
        hashes: (M, 4) their compact perceptual hashes.
        failures: The index of each unreadable sample, with the reason.
    """

    labels: np.ndarray
    digests: np.ndarray
    hashes: np.ndarray
    failures: list[tuple[int, str]]


def load_scan(reader: PackedReader, cache: Cache) -> Scan:
    """Return the scan of `reader`, which is stored in `cache` if the reader has a `version`."""
    if reader.version is None:
        return _scan_samples(reader)
    key = cache.make_key(reader.version, "scan")
    with cache.lock(key):
        arrays = [cache.read_array(f"{key}-{name}") for name in _ARRAY_FIELDS]
        labels, digests, hashes = arrays
        stored = cache.read_json(key)
        if stored and not (labels is None or digests is None or hashes is None):
            failures = [(index, reason) for index, reason in stored["failures"]]
            if _is_still_unreadable(reader, failures):
                return Scan(labels, digests, hashes, failures)
        scan = _scan_samples(reader)
        for name in _ARRAY_FIELDS:
            cache.write_array(f"{key}-{name}", getattr(scan, name))
        cache.write_json(key, {"failures": scan.failures})
        return scan


def _is_still_unreadable(reader: PackedReader, failures: list[tuple[int, str]]) -> bool:
    """Return whether evenly spaced `failures` recur, which those of a network outage would not."""
    indices = [index for index, _ in failures[:: 1 + len(failures) // _MAX_RETRIED_FAILURES]]
    return not indices or not len(_scan_chunk(reader, indices).labels)


def _scan_samples(reader: PackedReader) -> Scan:
    indices, scans = range(len(reader)), []
    chunks = [indices[start : start + _CHUNK_SIZE] for start in indices[::_CHUNK_SIZE]]
    with create_progress_bar("Reading every image", len(indices)) as progress:
        for scan in _map_chunks(reader, chunks):
            progress.update(len(scan.labels) + len(scan.failures))
            scans.append(scan)
    # An empty array of labels would change the dtype of the others.
    readable = [scan for scan in scans if len(scan.labels)] or [_scan_chunk(reader, ())]
    labels, digests, hashes = (
        np.concatenate([getattr(scan, name) for scan in readable]) for name in _ARRAY_FIELDS
    )
    return Scan(labels, digests, hashes, [item for scan in scans for item in scan.failures])


def _map_chunks(reader: PackedReader, chunks: list[range]) -> Iterator[Scan]:
    """Yield the scan of each of the `chunks`, in order, with one process for each core.

    Threads would contend for the GIL on small images, and a `Dataset` need not be thread-safe.
    """
    worker_count = min(count_usable_cores(), len(chunks))
    if worker_count <= 1:
        yield from (_scan_chunk(reader, chunk) for chunk in chunks)
        return
    # Inside a joblib worker, only forked processes start.
    context = get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(worker_count, context, _initialize_worker, (reader,)) as pool:
        yield from pool.map(_scan_worker_chunk, chunks, buffersize=2 * worker_count)


_worker_reader: PackedReader


def _initialize_worker(reader: PackedReader) -> None:
    import torch

    global _worker_reader
    _worker_reader = reader
    threadpool_limits(1)  # With a BLAS thread for each core in each worker, hashing is far slower.
    cv2.setNumThreads(0)
    torch.set_num_threads(1)  # Its thread pool does not survive a fork.


def _scan_worker_chunk(indices: range) -> Scan:
    return _scan_chunk(_worker_reader, indices)


def _scan_chunk(reader: PackedReader, indices: Sequence[int]) -> Scan:
    labels, digests, failures = [], [], []

    def iter_images() -> Iterator[np.ndarray]:
        for index in indices:
            try:
                pixels, label = reader.read_sample(index)
            except UnreadableImageError as error:
                failures.append((index, str(error)))
                continue
            labels.append(label)
            digests.append(xxh3_64_intdigest(pixels.tobytes(), seed=len(pixels)))
            yield pixels

    with _use_fixed_seed():
        hashes = hash_images(iter_images())
    return Scan(np.array(labels), np.array(digests, np.uint64), hashes, failures)


@contextmanager
def _use_fixed_seed() -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's global RNGs with 0, and restore their states on exit.

    A data set with random transforms then returns the same pixels each time it is hashed.
    """
    import torch  # `faceprobe inspect` does not import it otherwise.

    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
