"""Stores a JSON file with the error of each failed job in a sweep, so that reports can list it.

The file is deleted when a later job with the same settings succeeds.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from faceprobe.runs.jobs import walk_directories
from faceprobe.storage.atomic import write_json
from faceprobe.storage.digests import compute_digest

FAILURES_DIRECTORY_NAME = "failures"


@dataclass(frozen=True)
class JobFailure:
    """The stored description of a job that raised an exception during a sweep.

    Attributes:
        settings: The job's Hydra overrides, separated by spaces as on the command line.
        error: The exception's message.
        invocation: The unique id of the faceprobe command execution that launched the job.
        is_scored: Whether it is a divergence that `faceprobe compare` counts as the worst score.
    """

    settings: str
    error: str
    invocation: str
    is_scored: bool = False


def record_failure(run_directory: Path, hashed_settings: Any, failure: JobFailure) -> None:
    """Write `failure` as a JSON file in the `failures` subdirectory of `run_directory`.

    Args:
        run_directory: The output directory of the sweep that the failed job belongs to.
        hashed_settings: The job's settings that can affect its results. Their digest is the file
            name's prefix, by which `clear_failures` finds the file.
        failure: The failed job's overrides and error message.
    """
    prefix = _compute_filename_prefix(hashed_settings)
    filename = f"{prefix}-{compute_digest(failure.settings)[:6]}.json"
    write_json(run_directory / FAILURES_DIRECTORY_NAME / filename, asdict(failure))


def clear_failures(run_directory: Path, hashed_settings: Any, invocation_id: str) -> None:
    """Delete the files that record earlier failures of a job that has now succeeded.

    Args:
        run_directory: The output directory of the sweep that the job belongs to.
        hashed_settings: The job's settings that can affect its results. Failures that were recorded
            with equal settings are deleted.
        invocation_id: The id of the current command execution, whose failures are not deleted: two
            jobs of one sweep can have equal `hashed_settings` but different input paths.
    """
    prefix = _compute_filename_prefix(hashed_settings)
    for path in run_directory.glob(f"{FAILURES_DIRECTORY_NAME}/{prefix}-*.json"):
        if _read_failure(path).invocation != invocation_id:
            path.unlink(missing_ok=True)


def read_failures(*roots: Path) -> list[JobFailure]:
    """Return the failed jobs recorded in all the `failures` directories under `roots`."""
    return [
        _read_failure(path)
        for directory, _ in walk_directories(*roots)
        if directory.name == FAILURES_DIRECTORY_NAME
        for path in sorted(directory.glob("*.json"))
    ]


def _compute_filename_prefix(hashed_settings: Any) -> str:
    return compute_digest(hashed_settings)[:10]


def _read_failure(path: Path) -> JobFailure:
    try:
        return JobFailure(**json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return JobFailure(str(path), "A job failed, and this record of it is damaged.", "")
