"""Process isolation, timing and table output for the benchmarks."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

from threadpoolctl import threadpool_info

from faceprobe.cli.process import get_allocator_environment, prepare_process
from faceprobe.storage.directories import get_default_directory

WARM_TIMING_SECONDS = 0.5

type Call = Callable[[], object]


def run_isolated(function: Callable[..., Any], *arguments: Any, tuned: bool = False) -> Any:
    """Call a function in a new process and return its result.

    Args:
        function: A module-level function.
        arguments: Its positional arguments, which must be picklable.
        tuned: Whether to apply the allocator and process settings of faceprobe's command line.
    """
    with (
        patch.dict(os.environ, get_allocator_environment() if tuned else {}),
        ProcessPoolExecutor(1, get_context("spawn"), prepare_process if tuned else None) as pool,
    ):
        return pool.submit(function, *arguments).result()


def time_median(
    function: Callable[[], object], repeat_count: int = 3, warmup_count: int = 1
) -> float:
    """Return the median duration of a call, in seconds.

    Args:
        function: The function to time.
        repeat_count: The number of timed calls.
        warmup_count: The number of calls before those, whose durations are discarded.
    """
    durations = []
    for _ in range(warmup_count + repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[warmup_count:])


def time_first_and_warm(
    prepare: Callable[..., tuple[Call, Call | None]], *arguments: Any
) -> list[str]:
    """Return two table cells: the first call's time, and the warm time with its speedup.

    Args:
        prepare: Imports the libraries, and returns faceprobe's call and the baseline's or None. Its
            time is part of the first call's.
        arguments: Its positional arguments.
    """
    start_time = time.perf_counter()
    call, baseline = prepare(*arguments)
    call()
    first_seconds = time.perf_counter() - start_time
    warm_seconds, speedup = _time_warm_call(call), ""
    if baseline:
        baseline()
        speedup = f" ({_time_warm_call(baseline) / warm_seconds:.1f}x)"
    return [f"{first_seconds:.1f} s", f"{1000 * warm_seconds:,.1f} ms{speedup}"]


def _time_warm_call(call: Call) -> float:
    """Return the median duration of as many calls as fill `WARM_TIMING_SECONDS`, at least one."""
    durations: list[float] = []
    while not durations or sum(durations) < WARM_TIMING_SECONDS:
        durations.append(time_median(call, repeat_count=1, warmup_count=0))
    return statistics.median(durations)


def time_command(command: str, *arguments: str) -> float:
    """Return the wall time of `faceprobe command *arguments` in seconds, including start-up."""
    with tempfile.TemporaryDirectory() as output_directory:
        argv = [sys.executable, "-m", "faceprobe", command, f"output_dir={output_directory}"]
        start_time = time.perf_counter()
        process = subprocess.run([*argv, *arguments], capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(process.stderr)
    return seconds


def import_faiss() -> Any:
    """Import faiss with the BLAS kernels that NumPy detected for this CPU.

    The OpenBLAS in faiss's wheel does not recognize recent CPUs, on which it falls back to SSE3 and
    is five times as slow.
    """
    import_module("numpy")
    for pool in threadpool_info():
        if pool["prefix"] == "libscipy_openblas":
            os.environ["OPENBLAS_CORETYPE"] = pool["architecture"]
    return import_module("faiss")


def get_peak_rss_gb() -> float:
    """Return the peak resident set size of this process, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def make_synthetic_overrides(identity_count: int, images_per_identity: int) -> list[str]:
    """Return the overrides that select `identity_count` x `images_per_identity` generated faces."""
    return [
        "dataset=synthetic",
        f"dataset.synthetic.people={identity_count}",
        f"dataset.synthetic.images_per_person={images_per_identity}",
    ]


def find_dataset_directory(name: str) -> Path | None:
    """Return the directory of the data set `name`. If it is absent, print a row and return None."""
    directory = get_default_directory("data") / name
    if not directory.is_dir():
        print_result(f"Skipped: no {name} under FACEPROBE_DATA", "")
        return None
    return directory


def print_header(*columns: str) -> None:
    """Start a Markdown table with the named `columns`."""
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def print_row(*cells: str) -> None:
    """Print the `cells` as one row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def print_result(
    workload: str, result: str, baseline: str = "", speedup: float | None = None
) -> None:
    """Print one row of the comparison table.

    Args:
        workload: What was measured.
        result: faceprobe's measurement, with its unit.
        baseline: The baseline's name and measurement.
        speedup: faceprobe's speed divided by the baseline's.
    """
    print_row(workload, result, baseline, f"{speedup:.2f}x" if speedup else "")
