"""Creates, finds and verifies the output directory of each job, and its `job.json` metadata file.

A job is one execution of a command with one combination of settings. Its directory's name contains
a hash of its settings and inputs, so repeating a command reuses the saved results.
"""

import json
import logging
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from faceprobe.errors import CorruptFileError, require
from faceprobe.runs.results import OUTCOMES_FILENAME, QUERY_SCORES_FILENAME, RESULTS_FILENAME
from faceprobe.storage.atomic import PARTIAL_SUFFIX, write_json
from faceprobe.storage.digests import compute_digest, compute_file_sha256, is_intact_zip

FORMAT_VERSION = 2
RECORD_FILENAME = "job.json"
LOCKS_DIRECTORY_NAME = ".locks"
IS_TUNED_KEY = "is_tuned"
LAST_CHECKPOINT_FILENAME, BEST_CHECKPOINT_FILENAME = "last.ckpt", "best.ckpt"
_CHECKSUMMED_PATTERNS = ("*.csv", "*.png", "config.yaml")
# The user may delete any other checksummed file.
_REQUIRED_FILENAMES = (RESULTS_FILENAME, QUERY_SCORES_FILENAME, OUTCOMES_FILENAME)
_CLAIM_TIMEOUT_SECONDS = 300

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobRecord:
    """The metadata of one job (one command with one combination of settings), saved as `job.json`.

    Attributes:
        command: The command's name, such as `train`.
        settings: The settings that can change a result, by dotted config key.
        inputs: Digests of the job's inputs: the images, the data split, the model weights and any
            custom Python code.
        epochs: The number of epochs to train, or None if the job does not train. It is excluded
            from `job_hash`, so that a finished job can be resumed for more epochs.
        finished: Whether the job has completed.
        facts: Additional values that reports need, such as the numbers of images and identities.
        provenance: The start time, the hardware, the library versions, the command line and the git
            commits.
        checksums: The checksum of each output file, by file name, recorded when the job finishes.
        format_version: The version of the job directory's file format.
    """

    command: str
    settings: dict[str, Any]
    inputs: dict[str, Any]
    epochs: int | None = None
    finished: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def job_hash(self) -> str:
        """The digest of `command`, `settings` and `inputs`, which identifies the job."""
        return compute_digest(self.command, self.settings, self.inputs)[:10]

    @property
    def is_tuned(self) -> bool:
        """Whether `faceprobe compare` launched the job, and so selected its learning rate."""
        return self.facts.get(IS_TUNED_KEY, False)


def read_record(directory: Path) -> JobRecord | None:
    """Return the job metadata in `directory`/job.json, or None if that file does not exist.

    Raises:
        CorruptFileError: If the file cannot be parsed.
        UserError: If a newer faceprobe wrote it, in a format above `FORMAT_VERSION`.
    """
    path = directory / RECORD_FILENAME
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        is_newer_format = content["format_version"] > FORMAT_VERSION
        record = None if is_newer_format else JobRecord(**content)
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(path) from error
    require(
        record,
        f"The results in {directory} were written by a newer faceprobe version. Upgrade faceprobe "
        "to read them.",
    )
    return record


def verify_job_checksums(
    directory: Path, record: JobRecord, filenames: Collection[str] | None = None
) -> None:
    """Check the output files in a job's `directory` against `record.checksums`.

    `filenames` limits the check to those files. None checks all.

    Raises:
        CorruptFileError: If a file's checksum differs, or if a listed CSV file of scores is
            missing. Other files, such as figures, may be missing.
    """
    for name, checksum in record.checksums.items():
        if filenames is not None and name not in filenames:
            continue
        path = directory / name
        if path.is_file():
            if _compute_checksum(path) != checksum:
                raise CorruptFileError(path)
        elif name in _REQUIRED_FILENAMES:
            raise CorruptFileError(path)


def walk_directories(*roots: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield (directory, file names) once for each of `roots` and each directory below them.

    Symbolic links are followed. The subdirectories of a job's output directory, which is one that
    contains `job.json`, are skipped.
    """
    visited = set()
    walks = (os.walk(root, followlinks=True) for root in roots)
    for directory, subdirectories, filenames in chain.from_iterable(walks):
        real_path = os.path.realpath(directory)
        is_new = real_path not in visited
        visited.add(real_path)
        should_descend = is_new and RECORD_FILENAME not in filenames
        subdirectories[:] = sorted(subdirectories) if should_descend else []
        if is_new:
            yield Path(directory), filenames


@dataclass(frozen=True)
class Job:
    """One execution of a command: its output `directory` and its `job.json` metadata, `record`."""

    directory: Path
    record: JobRecord

    def finish(self) -> None:
        """Mark the job as finished in its `job.json`, with the checksums of its output files."""
        paths = (path for pattern in _CHECKSUMMED_PATTERNS for path in self.directory.glob(pattern))
        checksums = {path.name: _compute_checksum(path) for path in sorted(paths)}
        record = replace(self.record, finished=True, checksums=checksums)
        write_json(self.directory / RECORD_FILENAME, asdict(record))


def find_job(run_directory: Path, label: str, requested: JobRecord) -> Job:
    """Return the output directory and the metadata of a requested job, without writing any file.

    The result's `record.finished` is True if the directory already has complete, intact results for
    the same settings, inputs and number of epochs.

    Args:
        run_directory: The directory that contains the output directories of the run's jobs.
        label: The human-readable prefix of the job directory's name, which the job's hash follows.
        requested: The command, settings, inputs and number of epochs of the job to run.
    """
    sanitized_label = re.sub(r"[^\w.+-]+", "_", label)[:80]
    directory = run_directory / f"{sanitized_label}-{requested.job_hash}"
    existing = _read_verified_record(directory)
    if existing and (existing.epochs or 0) > (requested.epochs or 0):
        # More epochs extend a job. Fewer must neither overwrite it nor reuse its results.
        directory = run_directory / f"{directory.name}-{requested.epochs}epochs"
        existing = _read_verified_record(directory)
    if existing and existing.finished and existing.epochs == requested.epochs:
        return Job(directory, existing)
    # While a job is being extended, the results of its shorter run remain valid.
    checksums = existing.checksums if existing else {}
    retained = {name: value for name, value in checksums.items() if name in _REQUIRED_FILENAMES}
    return Job(directory, replace(requested, checksums=retained))


@contextmanager
def claim_job(run_directory: Path, label: str, requested: JobRecord) -> Iterator[Job]:
    """Yield the requested job while holding a file lock, so that no other process runs it too.

    If the job is unfinished, its output directory and `job.json` are written first, and leftover
    temporary files are deleted. A corrupt checkpoint makes the job restart from the beginning,
    and an intact one beside it is renamed to `NAME.bak`.

    Args:
        run_directory: The directory that contains the output directories of the run's jobs.
        label: The human-readable prefix of the job directory's name, which the job's hash follows.
        requested: The command, settings, inputs and number of epochs of the job to run.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(run_directory / LOCKS_DIRECTORY_NAME / requested.job_hash):
        job = find_job(run_directory, label, requested)
        corrupt_paths = _list_corrupt_checkpoints(job.directory)
        if corrupt_paths:
            log.warning("%s is damaged, so this job starts again.", corrupt_paths[0])
            job = Job(job.directory, replace(requested, checksums={}))
        if not job.record.finished:
            if _has_unusable_checkpoints(job.directory):
                for path in set(_list_checkpoints(job.directory)).difference(corrupt_paths):
                    backup_path = path.replace(path.with_name(f"{path.name}.bak"))
                    log.warning("The earlier %s is kept as %s.", path.name, backup_path)
                for path in corrupt_paths:
                    path.unlink()
            for partial in job.directory.glob(f".*{PARTIAL_SUFFIX}"):
                partial.unlink()
            write_json(job.directory / RECORD_FILENAME, asdict(job.record))
        yield job


def wait_until_claimed(job: Job) -> None:
    """Wait until rank 0 has removed the checkpoints of `job` that training must not resume from.

    The other ranks of a distributed job call this, because they start before any barrier exists.
    """
    deadline = time.monotonic() + _CLAIM_TIMEOUT_SECONDS
    while True:
        with suppress(FileNotFoundError):  # Rank 0 has just removed a file.
            if not _has_unusable_checkpoints(job.directory):
                return
        require(
            time.monotonic() < deadline,
            f"Rank 0 has not restarted the damaged job {job.directory} within "
            f"{_CLAIM_TIMEOUT_SECONDS} seconds. Check its log.",
        )
        time.sleep(0.1)


def _list_checkpoints(directory: Path) -> list[Path]:
    paths = directory / LAST_CHECKPOINT_FILENAME, directory / BEST_CHECKPOINT_FILENAME
    return [path for path in paths if path.exists()]


def _list_corrupt_checkpoints(directory: Path) -> list[Path]:
    return [path for path in _list_checkpoints(directory) if not is_intact_zip(path)]


def _has_unusable_checkpoints(directory: Path) -> bool:
    # Without a record, the checkpoints could be those of a longer run.
    return bool(_list_checkpoints(directory)) and (
        not _read_verified_record(directory, quiet=True)
        or bool(_list_corrupt_checkpoints(directory))
    )


def _compute_checksum(path: Path) -> str:
    return compute_file_sha256(path)[:16]


def _read_verified_record(directory: Path, *, quiet: bool = False) -> JobRecord | None:
    """Read `job.json` in `directory`, and verify the checksums of the job's output files.

    Returns None if `job.json` is missing or corrupt. If an output file is corrupt, the returned
    record is marked as unfinished. Corruption is logged as a warning unless `quiet` is true.
    """
    record = None
    try:
        if record := read_record(directory):
            verify_job_checksums(directory, record)
    except CorruptFileError as error:
        if not quiet:
            log.warning("%s Rerunning its job.", error)
        return record and replace(record, finished=False, checksums={})
    return record
