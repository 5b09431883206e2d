"""Finds the jobs with scores under a directory, and reads their records and results."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from faceprobe.errors import CorruptFileError
from faceprobe.evaluation.result_specs import CUSTOM_METRICS_KEY, find_result_spec
from faceprobe.reporting.labels import DisplayNames
from faceprobe.runs.jobs import (
    RECORD_FILENAME,
    JobRecord,
    read_record,
    verify_job_checksums,
    walk_directories,
)
from faceprobe.runs.methods import Method, extract_method
from faceprobe.runs.metric_specs import MetricSpec, ResultSpec
from faceprobe.runs.results import QUERY_SCORES_FILENAME, RESULTS_FILENAME, read_csv
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class RecordedJob:
    """A job that has started: its output directory and its `job.json` (`record`)."""

    directory: Path
    record: JobRecord

    @property
    def dataset_name(self) -> str:
        """The name of the data set that the job used, from its `dataset.name` setting."""
        return str(self.record.settings["dataset.name"])

    @property
    def data_fingerprint(self) -> str:
        """A hash of the job's images, and of any splits and groups that the data set predefines.

        Jobs are compared with each other only if their hashes are equal.
        """
        if full_fingerprint := self.record.facts.get("part_of"):
            # Each seed's checkpoint excludes different training images. Such jobs form one study,
            # in which the `test_set` column pairs those that scored the same images.
            return compute_digest(full_fingerprint, "without the trained images")
        images, assignment = self.record.inputs["images"], self.record.inputs.get("assignment")
        return compute_digest(images, assignment) if assignment else images

    @cached_property
    def method(self) -> Method:
        """The job's settings, except those that only select the random seed or the data split."""
        return extract_method(self.record)


@dataclass(frozen=True)
class FinishedJob(RecordedJob):
    """A completed job, with its `results.csv`."""

    results: pd.DataFrame

    @cached_property
    def result_spec(self) -> ResultSpec:
        """The `ResultSpec` that declares the job's metrics, and how a report displays them."""
        spec = find_result_spec(self.record)
        assert spec
        if not self.has_epochs:
            return spec
        spec = spec.expand_names({name: DisplayNames()(name) for name in self.benchmark_names})
        custom_metrics = self.record.facts.get(CUSTOM_METRICS_KEY, ())
        return spec.with_metrics([MetricSpec(**item) for item in custom_metrics])

    @property
    def benchmark_names(self) -> list[str]:
        """The names of the pair lists that a training job verified at each validation."""
        return list(self.record.inputs.get("pairs", ()))

    @property
    def has_epochs(self) -> bool:
        """Whether the job's results have a score for each epoch, as those of a training job do."""
        return "epoch" in self.results


def read_jobs(*roots: Path) -> tuple[list[FinishedJob], list[Path], list[CorruptFileError]]:
    """Read every job under `roots` that produces scores.

    Returns:
        The finished jobs, oldest first; the directories of unfinished jobs; and an error for each
        job that has a corrupt file.
    """
    finished, unfinished_directories, errors = {}, [], []
    for directory, filenames in walk_directories(*roots):
        try:
            record = read_record(directory)
            if record is None and {RESULTS_FILENAME, "config.yaml"} <= set(filenames):
                raise CorruptFileError(directory / RECORD_FILENAME)
            if record is None or not _has_scores(directory, record):
                continue
            if not record.finished:
                unfinished_directories.append(directory)
            if job := _read_job(directory, record):
                # Copies of a job in several run directories are one measurement.
                finished[record.job_hash, job.record.epochs] = job
        except CorruptFileError as error:
            errors.append(error)
    oldest_first = sorted(finished.values(), key=lambda job: job.record.provenance["started"])
    return oldest_first, unfinished_directories, errors


def _has_scores(directory: Path, record: JobRecord) -> bool:
    try:
        return find_result_spec(record) is not None
    except (KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(directory / RECORD_FILENAME) from error


def _read_job(directory: Path, record: JobRecord) -> FinishedJob | None:
    """Read the `results.csv` of the job in `directory`, or return None if it has no results yet.

    If a finished training job has been resumed for more epochs and has not finished again, it is
    returned as a finished job with its earlier results and epoch count.
    """
    results_path = directory / RESULTS_FILENAME
    has_shorter_run = RESULTS_FILENAME in record.checksums or (
        record.format_version == 1 and record.epochs and results_path.is_file()
    )
    if not (record.finished or has_shorter_run):
        return None
    verify_job_checksums(directory, record)
    job = FinishedJob(directory, record, read_csv(results_path))
    if job.result_spec.outcomes_filename == QUERY_SCORES_FILENAME and not record.checksums:
        # Format 1 has no checksums, so parsing is the only way to detect a corrupt file.
        read_csv(directory / QUERY_SCORES_FILENAME)
    if job.results.empty:
        raise CorruptFileError(results_path)
    if not record.finished:
        epoch_count = int(job.results.epoch.max())
        return replace(job, record=replace(record, finished=True, epochs=epoch_count))
    return job
