"""Summarizes each run under a directory: its date, command, state and main score.

It only reads, and takes no lock that could delay a running job for longer than a system call.
"""

import fcntl
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from faceprobe.errors import UserError
from faceprobe.evaluation.result_specs import find_result_spec
from faceprobe.reporting.main_scores import MainScores, read_main_scores
from faceprobe.reporting.tuned_comparison import COMPARISON_FILENAME, read_tuned_comparison
from faceprobe.runs.failures import FAILURES_DIRECTORY_NAME
from faceprobe.runs.jobs import (
    LOCKS_DIRECTORY_NAME,
    RECORD_FILENAME,
    JobRecord,
    read_record,
    verify_job_checksums,
    walk_directories,
)
from faceprobe.runs.methods import extract_method
from faceprobe.runs.metric_specs import Metric
from faceprobe.runs.results import RESULTS_FILENAME
from faceprobe.runs.status import ERROR_FILENAME, get_marker_lock_path, list_sweep_markers


class State(StrEnum):
    """The state of a job. A run has the first of these that applies to any of its jobs."""

    RUNNING = auto()
    INTERRUPTED = auto()
    FAILED = auto()
    UNREADABLE = auto()  # Its files are damaged, or a newer faceprobe wrote them.
    FINISHED = auto()


class BestScore(NamedTuple):
    """The best `value` of `metric` on `dataset`, among the means of `method_count` methods."""

    dataset: str
    metric: Metric
    value: float
    method_count: int


@dataclass(frozen=True)
class RunSummary:
    """One row of `faceprobe list`.

    Attributes:
        directory: The run's directory.
        started: The start of its newest job, or else the directory's modification time.
        commands: The commands that wrote to it, oldest first.
        state: The state of the whole run.
        finished_count: The number of its jobs that finished.
        job_count: The number of its jobs that have started or failed.
        score: Its best method's score. None if no job has scores, or a comparison is unfinished.
    """

    directory: Path
    started: datetime
    commands: list[str]
    state: State
    finished_count: int
    job_count: int
    score: BestScore | None


class _JobSummary(NamedTuple):
    state: State
    started: datetime
    record: JobRecord | None = None
    method_key: str = ""  # It is equal for jobs that differ only in their seed or split.
    scores: MainScores | None = None


def list_runs(root: Path) -> list[RunSummary]:
    """Return a summary of each run at any depth under the directory `root`, oldest first."""
    job_directories: dict[Path, list[Path]] = {}
    for directory, filenames in walk_directories(root):
        if RECORD_FILENAME in filenames or {RESULTS_FILENAME, "config.yaml"} <= set(filenames):
            job_directories.setdefault(directory.parent, []).append(directory)
        elif _count_failures(directory) or list_sweep_markers(directory):
            job_directories.setdefault(directory, [])
    runs = [_summarize_run(*item) for item in job_directories.items()]
    return sorted(runs, key=lambda run: run.started)


def _summarize_run(directory: Path, job_directories: list[Path]) -> RunSummary:
    failure_count, markers = _count_failures(directory), list_sweep_markers(directory)
    jobs = [_summarize_job(path, has_failures=failure_count > 0) for path in job_directories]
    jobs.sort(key=lambda job: job.started)
    records = [job.record for job in jobs if job.record]
    commands = ["compare" if record.is_tuned else str(record.command) for record in records]
    commands += markers.values()
    counts = Counter(job.state for job in jobs)
    # A sweep records a failure even if the job got no directory.
    counts[State.FAILED] = max(counts[State.FAILED], failure_count)
    states = set(+counts)
    score = None if "compare" in commands else _find_best_score(jobs)  # Tuning scores are biased.
    if (directory / COMPARISON_FILENAME).is_file():
        commands, score = ["compare"], _read_comparison_score(directory)
        # A job that diverged is a result of the comparison.
        states = states - {State.FAILED} | {State.FINISHED if score else State.UNREADABLE}
    for marker in markers:
        states.add(State.RUNNING if _is_locked(get_marker_lock_path(marker)) else State.INTERRUPTED)
    return RunSummary(
        directory,
        started=jobs[-1].started if jobs else _get_modification_time(directory),
        commands=list(dict.fromkeys(commands)),
        state=next(state for state in State if state in states),
        finished_count=counts[State.FINISHED],
        job_count=counts.total(),
        score=score,
    )


def _summarize_job(directory: Path, has_failures: bool) -> _JobSummary:
    """Read the job in `directory`. `has_failures` tells whether its sweep recorded a failure."""
    # Any field of a damaged or edited job.json can be missing, or have another type.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if record := read_record(directory):
            started = datetime.fromisoformat(record.provenance["started"]).astimezone()
            if not record.finished:
                return _JobSummary(
                    _get_unfinished_state(directory, record, has_failures), started, record
                )
            verify_job_checksums(directory, record, [RESULTS_FILENAME])
            spec = find_result_spec(record)
            method_key = json.dumps(extract_method(record).settings, sort_keys=True)
            scores = read_main_scores(directory, spec) if spec else None
            return _JobSummary(State.FINISHED, started, record, method_key, scores)
    return _JobSummary(State.UNREADABLE, _get_modification_time(directory))


def _get_unfinished_state(directory: Path, record: JobRecord, has_failures: bool) -> State:
    if _is_locked(directory.parent / LOCKS_DIRECTORY_NAME / record.job_hash):
        return State.RUNNING
    # The versions that recorded no command line wrote no error file either.
    is_failed_old_job = has_failures and "command_line" not in record.provenance
    has_failed = is_failed_old_job or (directory / ERROR_FILENAME).exists()
    return State.FAILED if has_failed else State.INTERRUPTED


def _find_best_score(jobs: list[_JobSummary]) -> BestScore | None:
    """Return the best mean over seeds, on the data set and metric of the last scored job."""
    studies: dict[tuple[str, Metric], dict[object, list[float]]] = defaultdict(dict)
    study = None
    for job in jobs:
        if job.record and job.scores:
            study = str(job.record.settings.get("dataset.name", "")), job.scores.metric
            for row_settings, value in job.scores.values.items():
                studies[study].setdefault((job.method_key, row_settings), []).append(value)
    return _select_best_score(*study, studies[study].values()) if study else None


def _read_comparison_score(directory: Path) -> BestScore | None:
    """Return the best mean on the test data, or None if `comparison.json` is unreadable."""
    with suppress(UserError, OSError):
        if (record := read_tuned_comparison(directory)) and record.methods:
            scores = [[run.score for run in method.runs] for method in record.methods]
            if all(scores):
                return _select_best_score(record.dataset, record.metric, scores)
    return None


def _select_best_score(dataset: str, metric: Metric, scores: Iterable[list[float]]) -> BestScore:
    means = list(map(fmean, scores))
    return BestScore(dataset, metric, metric.spec.select_best(means), len(means))


def _count_failures(run_directory: Path) -> int:
    return len(list((run_directory / FAILURES_DIRECTORY_NAME).glob("*.json")))


def _get_modification_time(path: Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime).astimezone()


def _is_locked(path: Path) -> bool:
    """Return whether a process holds the `FileLock` at `path`, which may be read-only."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
