"""The record of a `faceprobe compare` run, `comparison.json`, and the decisions that follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from faceprobe.errors import CorruptFileError, require
from faceprobe.evaluation.result_specs import TESTING, TRAINING
from faceprobe.reporting.comparison_pairs import ComparisonPair
from faceprobe.reporting.differences import DifferenceEstimator
from faceprobe.reporting.finished_jobs import FinishedJob
from faceprobe.reporting.other_differences import OtherDifferences, find_other_differences
from faceprobe.reporting.sequential import Look, StopReason, evaluate_look, include_failed_seeds
from faceprobe.reporting.statistics import Estimate
from faceprobe.reporting.studies import group_studies
from faceprobe.reporting.variance import VarianceComponents
from faceprobe.reporting.variants import build_variants
from faceprobe.runs.metric_specs import Metric
from faceprobe.storage.atomic import write_json

COMPARISON_FILENAME = "comparison.json"
FORMAT_VERSION = 1


class SeedRun(BaseModel):
    """One `train` job of a comparison.

    Attributes:
        seed: The job's seed.
        directory: The name of the job's directory. None if its training diverged.
        score: Its last epoch's score, or the worst possible one if it diverged.
    """

    seed: int
    directory: str | None
    score: float


class TuningTrial(BaseModel):
    """One method's runs with one combination of the tuned settings, which `values` has by key."""

    values: dict[str, Any]
    runs: list[SeedRun]

    @property
    def rate(self) -> float:
        """The learning rate, which is the first of `values`."""
        return next(iter(self.values.values()))

    @property
    def score(self) -> float:
        """The mean score of `runs`."""
        return float(np.mean([run.score for run in self.runs]))


class TunedMethod(BaseModel):
    """One compared method.

    Attributes:
        label: Its values of the swept settings, such as `ab_relu, rbf`.
        trials: Its tuning trials.
        winner_index: The index in `trials` of the one that is confirmed.
        unused_keys: The tuned settings that it lacks, such as an option of another method's head.
        runs: The winner's runs on fresh seeds, which are scored on the test data.
    """

    label: str
    trials: list[TuningTrial]
    winner_index: int
    unused_keys: list[str] = []
    runs: list[SeedRun] = []

    @property
    def winner(self) -> TuningTrial:
        """The trial whose settings are confirmed."""
        return self.trials[self.winner_index]

    def select_used_values(self, trial: TuningTrial) -> dict[str, Any]:
        """Return the values of `trial` without those of `unused_keys`."""
        return {key: value for key, value in trial.values.items() if key not in self.unused_keys}

    @property
    def failure_count(self) -> int:
        """The number of `runs` that diverged."""
        return sum(run.directory is None for run in self.runs)


class TunedComparison(BaseModel):
    """How a comparison was planned, and what it has run.

    Attributes:
        dataset: The name of the data set that was trained on.
        metric_key: The metric on which the methods are compared.
        tuning_metric_key: The metric that selected each method's winner.
        test_fraction: The `split.test` that was locked, or None if a pair list was the test.
        margin: The largest difference of no interest, in percentage points.
        methods: The methods, with the baseline first.
        looks: The looks so far.
    """

    dataset: str
    metric_key: str
    tuning_metric_key: str
    test_fraction: float | None
    margin: float
    methods: list[TunedMethod]
    looks: list[Look] = []
    format_version: int = FORMAT_VERSION

    @property
    def metric(self) -> Metric:
        """The declaration of `metric_key`."""
        return (TESTING if self.test_fraction else TRAINING).get_metric(self.metric_key)

    @property
    def unit_names(self) -> tuple[str, str]:
        """The singular and plural of what the metric's interval resamples besides seeds."""
        is_by_fold = self.metric.spec.resampling_unit == "fold"
        return ("fold", "folds") if is_by_fold else ("identity", "identities")

    def select_confirmation_jobs(self, jobs: list[FinishedJob]) -> list[FinishedJob]:
        """Return those of `jobs` that are the methods' runs on the test data."""
        names = {run.directory for method in self.methods for run in method.runs}
        return [job for job in jobs if job.directory.name in names]

    def has_same_tuning(self, other: TunedComparison) -> bool:
        """Return whether `other` equals this record in all but its confirmation runs."""
        excluded: Any = {"looks": True, "methods": {"__all__": {"runs"}}}
        return self.model_dump_json(exclude=excluded) == other.model_dump_json(exclude=excluded)

    def save(self, run_directory: Path) -> None:
        """Write this record to `comparison.json` in `run_directory`."""
        write_json(run_directory / COMPARISON_FILENAME, self.model_dump(mode="json"))


def find_edge_direction(rates: Sequence[float], costs: Sequence[float]) -> int:
    """Return 1 if only the highest of `rates` has the lowest cost, -1 if the lowest, or else 0."""
    best_rates = {rate for rate, cost in zip(rates, costs, strict=True) if cost == min(costs)}
    return (best_rates == {max(rates)}) - (best_rates == {min(rates)})


def read_tuned_comparison(run_directory: Path) -> TunedComparison | None:
    """Return the record in `run_directory`, or None if `faceprobe compare` wrote none there."""
    if not (path := run_directory / COMPARISON_FILENAME).is_file():
        return None
    try:
        record = TunedComparison.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise CorruptFileError(path) from error
    require(
        record.format_version <= FORMAT_VERSION,
        f"{path} was written by a newer faceprobe version. Upgrade faceprobe to read it.",
    )
    return record


@dataclass(frozen=True)
class Decision:
    """The state of one method's comparison with the baseline, at the latest look.

    Attributes:
        method: The method that is compared with the baseline.
        estimate: Its score minus the baseline's, with the interval at that look's level.
        stop_reason: Why more seeds are not needed, or None if they could still help.
        unit_count: The number of tested identities, or of folds of a pair list. None if unknown.
        job_pairs: The (method's, baseline's) jobs of each seed on which neither diverged.
    """

    method: TunedMethod
    estimate: Estimate
    stop_reason: StopReason | None
    unit_count: int | None
    job_pairs: list[tuple[FinishedJob, FinishedJob]]

    def find_untuned_differences(self) -> OtherDifferences:
        """Return the settings in which the methods differ, besides their names and tuned values."""
        jobs = [job for pair in self.job_pairs[:1] for job in reversed(pair)]
        variants, tuned = build_variants(jobs, ()), self.method.winner.values
        differences = find_other_differences(ComparisonPair(*variants)) if variants[1:] else {}
        return {key: values for key, values in differences.items() if key not in tuned}


def decide_comparisons(record: TunedComparison, jobs: list[FinishedJob]) -> list[Decision]:
    """Compare each method in `record` with the baseline. `jobs` must include all of their runs."""
    (baseline, *challengers), look = record.methods, record.looks[-1]
    jobs_by_name, decisions = {job.directory.name: job for job in jobs}, []
    for run in (run for method in record.methods for run in method.runs):
        require(
            run.directory in (None, *jobs_by_name),
            f"The job {run.directory} of this comparison is missing or damaged. Repeat the "
            "`faceprobe compare` command to run it again.",
        )
    for method in challengers:
        pairs = list(zip(method.runs, baseline.runs, strict=True))
        differences = [run.score - baseline_run.score for run, baseline_run in pairs]
        job_pairs = [
            (jobs_by_name[run.directory], jobs_by_name[baseline_run.directory])
            for run, baseline_run in pairs
            if run.directory and baseline_run.directory
        ]
        variance, unit_count = _estimate_variance(job_pairs, record.metric)
        if variance is None or len(job_pairs) < len(pairs):
            variance = include_failed_seeds(variance, differences)
        mean = float(np.mean(differences))
        estimate, reason = evaluate_look(mean, variance, look, record.margin, len(challengers))
        decisions.append(Decision(method, estimate, reason, unit_count, job_pairs))
    return decisions


def _estimate_variance(
    job_pairs: list[tuple[FinishedJob, FinishedJob]], metric: Metric
) -> tuple[VarianceComponents | None, int | None]:
    """Return the variance of the mean difference within `job_pairs`, and the identity count."""
    if not job_pairs:
        return None, None
    sides = [list(side) for side in zip(*job_pairs, strict=True)]
    scores = [group_studies(side)[0].variants[0].select_scores(metric) for side in sides]
    studies = group_studies([job for side in sides for job in side])
    require(
        len(studies) == 1,
        "The methods were scored on different images, because their face detection differs. Give "
        "them the same crop setting, such as crop=yunet.",
    )
    difference = DifferenceEstimator(studies[0]).estimate_difference(scores[0], scores[1], metric)
    return (difference.variance, difference.identity_count) if difference else (None, None)
