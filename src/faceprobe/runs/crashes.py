"""Lets a repeated sweep continue past a job that crashed the process in native code.

`faulthandler` writes to a job's log only on a fatal signal such as SIGABRT or SIGSEGV. A job that
is stopped or killed from outside leaves its log empty, and resumes as usual.
"""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from faceprobe.errors import require
from faceprobe.storage.digests import compute_digest

_CRASHES_DIRECTORY_NAME = ".crashes"
_MAX_QUOTED_LINE_COUNT = 8


@contextmanager
def skip_after_crash(run_directory: Path, job_arguments: str) -> Iterator[None]:
    """Log a fatal signal in the `with` block, or raise `UserError` if one was logged before.

    Args:
        run_directory: The output directory of the sweep.
        job_arguments: The job's overrides, which identify its log.
    """
    path = run_directory / _CRASHES_DIRECTORY_NAME / f"{compute_digest(job_arguments)[:10]}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", errors="replace") as file:
        file.seek(0)
        lines = [line for line in file.read().splitlines() if line]
        require(
            not lines,
            "This job crashed the process when the sweep last ran, so it was skipped.\n"
            + "\n".join(lines[:_MAX_QUOTED_LINE_COUNT]),
        )
        was_enabled = faulthandler.is_enabled()
        faulthandler.enable(file, all_threads=False)
        try:
            yield
        finally:
            faulthandler.disable()
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            path.unlink(missing_ok=True)


def clear_crashes(run_directory: Path) -> None:
    """Delete the crash logs in `run_directory`, so that the next sweep retries their jobs."""
    for path in run_directory.glob(f"{_CRASHES_DIRECTORY_NAME}/*.log"):
        with suppress(FileNotFoundError):  # An empty log can be that of another running sweep.
            if path.stat().st_size:
                path.unlink()
