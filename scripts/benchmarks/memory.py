"""Measures the peak anonymous memory of retrieval at the papers' largest sizes. Linux only."""

import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import print_result, run_isolated

IDENTITY_COUNT = 335
# (row label, vector count, feature count, query count or None for leave-one-out, distance)
CASES = (
    ("PolyU-NIR's size: 1,005 queries", 38_981, 4096, 1005, "chi_square"),
    ("Leave-one-out", 60_000, 512, None, "cosine"),
    ("Layer 30 at PaSC's size: leave-one-out", 8718, 100_352, None, "chi_square"),
)


def _read_anonymous_rss_gb() -> float:
    match = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else float("nan")


def _measure_retrieval(
    vector_count: int, feature_count: int, query_count: int | None, distance: str
) -> tuple[float, float]:
    """Score memory-mapped random vectors, and return the seconds and the peak memory in GB."""
    from faceprobe.matching.metrics import score_retrieval

    rng, peak_gb, finished = np.random.default_rng(0), 0.0, threading.Event()

    def track_peak_memory() -> None:
        nonlocal peak_gb
        while not finished.wait(0.02):
            peak_gb = max(peak_gb, _read_anonymous_rss_gb())

    with tempfile.TemporaryDirectory() as directory:
        path, shape = Path(directory, "vectors.npy"), (vector_count, feature_count)
        vectors = np.lib.format.open_memmap(path, "w+", np.float32, shape)
        rng.random(out=vectors, dtype=np.float32)
        labels = rng.integers(IDENTITY_COUNT, size=vector_count)
        query_indices = np.arange(query_count) if query_count else None
        threading.Thread(target=track_peak_memory, daemon=True).start()
        start_time = time.perf_counter()
        score_retrieval(vectors, labels, [1, 5, 10], distance, query_indices)
        finished.set()
        return time.perf_counter() - start_time, peak_gb


def main() -> None:
    """Print the time and the peak memory for each of `CASES`."""
    for label, vector_count, feature_count, query_count, distance in CASES:
        seconds, peak_gb = run_isolated(
            _measure_retrieval, vector_count, feature_count, query_count, distance, tuned=True
        )
        print_result(
            f"{label}, {vector_count:,} x {feature_count:,}, {distance}",
            f"{seconds:.0f} s, {peak_gb:.2f} GB",
        )
