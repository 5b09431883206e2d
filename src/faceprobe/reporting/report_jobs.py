"""Selects the jobs that a report covers, and those that count as failures of their method."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from faceprobe.errors import CorruptFileError, require
from faceprobe.reporting.finished_jobs import FinishedJob, RecordedJob, read_jobs
from faceprobe.reporting.tuned_comparison import COMPARISON_FILENAME, TunedComparison
from faceprobe.runs.failures import JobFailure, read_failures
from faceprobe.runs.jobs import read_record
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class ReportJobs:
    """The jobs of one report.

    Attributes:
        finished: The jobs with scores, oldest first.
        failed: The jobs that started and have not finished, whether they raised or were stopped.
        failures: The errors that sweeps recorded, including those of jobs that never started.
        notes: Sentences on the jobs that are excluded.
    """

    finished: list[FinishedJob]
    failed: list[RecordedJob]
    failures: list[JobFailure]
    notes: list[str]


def read_report_jobs(roots: Sequence[Path], tuned: TunedComparison | None) -> ReportJobs:
    """Read the jobs that the report of `roots` covers.

    Args:
        roots: The directories that are searched recursively.
        tuned: The comparison that the report is on, if any, which selects its confirmation jobs.
            With None, the jobs of every `faceprobe compare` run are excluded, because their seed
            count depends on their scores, which invalidates an ordinary interval.
    """
    finished, unfinished_directories, corruption_errors = read_jobs(*roots)
    failures = read_failures(*roots)
    require(
        finished or unfinished_directories or corruption_errors or failures,
        f"There are no jobs with scores under {', '.join(map(str, roots))}. Set runs=DIRECTORY "
        "to a directory that contains the output of one of those commands.",
    )
    failed = _read_failed_jobs(unfinished_directories, finished)
    notes = list(map(_describe_corruption, corruption_errors))
    if tuned:
        seeds = {run.seed for method in tuned.methods for run in method.runs if not run.directory}
        failed = [job for job in failed if job.record.settings["seed"] in seeds]
        return ReportJobs(tuned.select_confirmation_jobs(finished), failed, [], notes)
    excluded = {
        job.directory
        for job in (*finished, *failed)
        if job.record.is_tuned and job.directory not in roots
    }
    return ReportJobs(
        [job for job in finished if job.directory not in excluded],
        [job for job in failed if job.directory not in excluded],
        [failure for failure in failures if not failure.is_scored],
        notes + list(map(_describe_exclusion, sorted({path.parent for path in excluded}))),
    )


def _read_failed_jobs(directories: list[Path], finished: list[FinishedJob]) -> list[RecordedJob]:
    """Return a job for each run in the unfinished `directories` that no `finished` job repeats."""
    jobs = (RecordedJob(path, record) for path in directories if (record := read_record(path)))
    jobs_by_run = {_compute_run_digest(job): job for job in jobs}
    finished_runs = set(map(_compute_run_digest, finished))
    return [job for run, job in jobs_by_run.items() if run not in finished_runs]


def _compute_run_digest(job: RecordedJob) -> str:
    inputs = [job.record.inputs.get(key) for key in ("images", "split", "model")]
    return compute_digest(job.record.command, job.record.settings, job.record.epochs, inputs)


def _describe_corruption(error: CorruptFileError) -> str:
    return f"{error} Its job is not counted; repeating its command redoes it."


def _describe_exclusion(run_directory: Path) -> str:
    """Return the note that the jobs of the comparison in `run_directory` are excluded."""
    if (run_directory / COMPARISON_FILENAME).is_file():
        return (
            f"The jobs of the `faceprobe compare` run in {run_directory} are excluded. For its "
            f"verdict, run `faceprobe report runs={run_directory}`."
        )
    return (
        f"The `faceprobe compare` run in {run_directory} has not finished, so its jobs are "
        "excluded. If it was stopped or has failed, repeat its command."
    )
