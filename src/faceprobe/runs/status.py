"""Leaves the files that tell whether a job or a sweep is running, was interrupted or has failed.

A running process holds a file lock, which the operating system releases however the process ends.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from faceprobe.errors import describe_error
from faceprobe.resources import get_global_rank
from faceprobe.runs.jobs import LOCKS_DIRECTORY_NAME
from faceprobe.storage.atomic import write_text

ERROR_FILENAME = "error.txt"
_MARKER_PREFIX = ".unfinished-"


@contextmanager
def record_job_error(job_directory: Path) -> Iterator[None]:
    """Write the message of an exception in the `with` block to `error.txt` in `job_directory`.

    An earlier message is deleted first. An interrupt, such as Ctrl-C, leaves none.
    """
    path = job_directory / ERROR_FILENAME
    path.unlink(missing_ok=True)
    try:
        yield
    except Exception as error:
        with suppress(OSError):  # The cause of `error` may be a full disk.
            write_text(path, describe_error(error) + "\n")
        raise


@contextmanager
def mark_sweep_unfinished(run_directory: Path, command: str, invocation_id: str) -> Iterator[None]:
    """Keep a marker file in `run_directory`, and hold its lock, while the `with` block runs.

    The marker remains after an interrupt or a kill, until a later sweep in that directory ends.
    Without it, a sweep that is stopped between two jobs would look finished.

    Args:
        run_directory: The output directory of the sweep.
        command: The name of the command that launches the jobs.
        invocation_id: Distinguishes this sweep from others in the same directory.
    """
    if get_global_rank():  # Rank 0 keeps the marker for all ranks.
        yield
        return
    marker = run_directory / f"{_MARKER_PREFIX}{command}-{invocation_id}"
    is_new_directory = not run_directory.exists()
    try:
        with FileLock(get_marker_lock_path(marker)):
            marker.touch()
            yield
    except Exception:
        _remove_marker(marker)
        if is_new_directory:  # Refused settings must not leave an empty run.
            with suppress(OSError):
                (run_directory / LOCKS_DIRECTORY_NAME).rmdir()
                run_directory.rmdir()
        raise
    for path in list_sweep_markers(run_directory):
        _remove_marker(path)


def list_sweep_markers(run_directory: Path) -> dict[Path, str]:
    """Return the command of each running or interrupted sweep in `run_directory`, by its marker."""
    paths = sorted(run_directory.glob(f"{_MARKER_PREFIX}*"))
    return {path: path.name.removeprefix(_MARKER_PREFIX).partition("-")[0] for path in paths}


def get_marker_lock_path(marker: Path) -> Path:
    """Return the path of the lock that the sweep with the `marker` file holds while it runs."""
    return marker.parent / LOCKS_DIRECTORY_NAME / marker.name.removeprefix(_MARKER_PREFIX)


def _remove_marker(marker: Path) -> None:
    """Delete `marker` and its lock file, unless its sweep is still running."""
    lock_path = get_marker_lock_path(marker)
    with suppress(Timeout, OSError):
        with FileLock(lock_path, timeout=0):
            marker.unlink(missing_ok=True)
        lock_path.unlink(missing_ok=True)
