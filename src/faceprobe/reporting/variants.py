"""Groups the scores of jobs on one data set by method, over all seeds and data splits."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from faceprobe.formatting import format_count
from faceprobe.reporting.finished_jobs import FinishedJob, RecordedJob
from faceprobe.reporting.repeats import add_pairing_columns
from faceprobe.reporting.settings import (
    Settings,
    describe_settings,
    find_implied_keys,
    format_setting_value,
    is_covered_by_keys,
    select_varying_settings,
)
from faceprobe.runs.default_settings import extract_default_settings
from faceprobe.runs.jobs import IS_TUNED_KEY
from faceprobe.runs.metric_specs import Metric
from faceprobe.runs.results import ROW_SETTINGS, SUBSET_KIND_COLUMNS, is_overall_score

# Rows of a variant that agree in these columns are duplicates of one measurement.
_MEASUREMENT_COLUMNS = ("pairing", "model", "metric", "subset", "epoch")


@dataclass(frozen=True)
class Failures:
    """The `count` of a method's jobs that have not finished, out of the `total` that started."""

    count: int
    total: int

    def describe(self, name: str) -> str:
        """Return a clause that states these failures of the method called `name`."""
        return f"{name} failed or was stopped in {self.count} of {format_count(self.total, 'run')}"


@dataclass(frozen=True, eq=False)
class Variant:
    """One method configuration, with its scores on one data set for all seeds and data splits.

    Attributes:
        varying_settings: This method's values of the settings that vary among the methods that were
            scored on the data set.
        resolved_settings: All settings of this method, including defaults.
        implied_keys: The keys that `label` omits, because the user did not set them explicitly and
            the other keys suffice to distinguish the methods.
        label: The method's name in tables, such as `ab_relu, optimizer.lr=0.01`, before
            `DisplayNames` is applied.
        scores: This method's rows of `results.csv`, with added columns that identify each row's
            seed and data split (see `add_pairing_columns`).
        subset_scores: Like `scores`, the rows for subgroups and for degraded images, which `scores`
            does not contain. It has the columns `subset`, `subgroup` and `degradation`.
        jobs: The jobs that produced the scores.
        failures: How many of the method's jobs have not finished.
        unpaired_run_count: The number of finished runs that are left out of the scores, because no
            other method has a run with their seed and data split.
    """

    varying_settings: Settings
    resolved_settings: Settings
    implied_keys: frozenset[str]
    label: str
    scores: pd.DataFrame
    subset_scores: pd.DataFrame
    jobs: list[FinishedJob]
    failures: Failures
    unpaired_run_count: int = 0

    @cached_property
    def runs(self) -> set[str]:
        """The `pairing` of each run, which identifies its seed and data split."""
        return set(self.scores.pairing)

    @cached_property
    def default_settings(self) -> Settings:
        """The values that the jobs chose for settings that were left unset, such as `head.init`."""
        defaults = (extract_default_settings(job.record) for job in self.jobs)
        return {key: value for settings in defaults for key, value in settings.items()}

    @property
    def starts_untrained(self) -> bool:
        """Whether the network had random weights when the jobs started."""
        return self.jobs[0].record.facts.get("model_seed") is not None

    @property
    def has_tuned_checkpoint(self) -> bool:
        """Whether the jobs scored checkpoints whose learning rate `faceprobe compare` selected."""
        return (self.jobs[0].record.facts.get("training") or {}).get(IS_TUNED_KEY, False)

    @cached_property
    def derived_keys(self) -> set[str]:
        """The setting keys whose values were derived from other settings in all of `self.jobs`."""
        return set.intersection(*(job.method.derived_keys for job in self.jobs))

    def describe_selected_settings(self, keys: Collection[str]) -> str:
        """Return a label, such as `arcface, head.margin=0.3`, with this method's values of `keys`.

        If a key selects a component, as `head.name` does, the label also includes the options of
        that component that vary among the compared methods.
        """
        selected = {
            key: value
            for key, value in self.varying_settings.items()
            if key in keys or (is_covered_by_keys(key, keys) and key not in self.implied_keys)
        }
        return describe_settings(selected)

    def describe_remaining_settings(self, keys: Collection[str]) -> str:
        """Return this method's label without the settings in `keys`, or "" if no setting remains.

        If a key selects a component, as `head.name` does, that component's options are omitted too.
        """
        remaining = {
            key: value
            for key, value in self.varying_settings.items()
            if not is_covered_by_keys(key, keys) and key not in self.implied_keys
        }
        return describe_settings(remaining)

    def format_label_without(self, *keys: str) -> str:
        """Return this method's label without the settings in `keys`.

        If that label would be empty, return the value of the `method` column of `self.scores`.
        """
        return self.describe_remaining_settings(keys) or self.scores.method.iloc[0]

    def select_scores(self, metric: Metric, epoch: float | None = None) -> pd.DataFrame:
        """Return the rows of `self.scores` for `metric`, one for each seed and data split.

        For training results, `epoch` selects the epoch, and None selects each run's last epoch. For
        other results, `epoch` is ignored.
        """
        scores = self.scores
        if "epoch" not in scores:
            return scores[scores.metric == metric.name]
        if epoch is None:
            return scores.take(self._last_epoch_indices.get((metric.name, metric.subset), []))
        is_metric = (scores.metric == metric.name) & (scores.subset == metric.subset)
        return scores[is_metric & (scores.epoch == epoch)]

    def count_missing_scores(self, metric: Metric) -> int:
        """Return the number of runs whose final value of `metric` is NaN or was not logged."""
        return len(self.runs - set(self.select_scores(metric).dropna(subset="value").pairing))

    def has_final_scores(self, metric: Metric) -> bool:
        """Return whether `metric` has a value; for training, at the last epoch of every run."""
        missing_count = self.count_missing_scores(metric)
        return missing_count == 0 if "epoch" in self.scores else missing_count < len(self.runs)

    @cached_property
    def _last_epoch_indices(self) -> dict[tuple[str, str], list[int]]:
        """Maps (metric name, data subset) to the indices of the last-epoch rows in `scores`."""
        scores = self.scores
        # With a time limit, runs end at different epochs. A NaN value has no row.
        is_last = scores.epoch == scores.groupby("pairing").epoch.transform("max")
        indices = defaultdict(list)
        rows = zip(scores.metric, scores.subset, is_last, strict=True)
        for index, (name, subset, is_last_epoch) in enumerate(rows):
            if is_last_epoch:
                indices[name, subset].append(index)
        return indices


class _ResultGroup(NamedTuple):
    """The `rows` of one job's `results.csv` for one method configuration, and its `settings`."""

    job: FinishedJob
    settings: Settings
    rows: pd.DataFrame


def build_variants(jobs: list[FinishedJob], failed_jobs: Sequence[RecordedJob]) -> list[Variant]:
    """Return a `Variant` for each method that `jobs`, which share one data set, scored.

    Each of `failed_jobs` counts against the methods that have its settings.
    """
    # A top-level list, such as `descriptors`, selects what a job computes. Its values reappear as
    # row settings, so the list itself does not distinguish variants. Neither does `subgroup`.
    output_keys = set(SUBSET_KIND_COLUMNS) | {
        key
        for job in jobs
        for key, value in job.record.settings.items()
        if isinstance(value, list) and "." not in key
    }
    result_groups = []
    for job in jobs:
        job_settings = {
            key: format_setting_value(value)
            for key, value in job.method.settings.items()
            if key not in output_keys
        }
        for row_settings, rows in _split_results_by_settings(job):
            result_groups.append(_ResultGroup(job, row_settings | job_settings, rows))

    all_varying_settings = select_varying_settings([group.settings for group in result_groups])
    groups_by_variant = defaultdict(list)
    for varying_settings, group in zip(all_varying_settings, result_groups, strict=True):
        groups_by_variant[tuple(varying_settings.items())].append(group)

    methods = [job.method for job in jobs]
    derived_keys = {key for method in methods for key in method.derived_keys}
    derived_keys -= {key for m in methods for key in m.settings if key not in m.derived_keys}
    implied_keys = find_implied_keys(
        [dict(items) for items in groups_by_variant], derived_keys | {"method.version"}
    )
    variants = [
        _build_variant(dict(items), implied_keys, groups, failed_jobs)
        for items, groups in groups_by_variant.items()
    ]
    method_counts = Counter(run for variant in variants for run in variant.runs)
    paired_runs = {run for run, count in method_counts.items() if count > 1}
    return [_drop_unpaired_runs(variant, paired_runs) for variant in variants]


def _drop_unpaired_runs(variant: Variant, paired_runs: set[str]) -> Variant:
    """Return `variant` with only its `paired_runs`, or unchanged if it has none of them."""
    unpaired_runs = variant.runs - paired_runs
    if not unpaired_runs or unpaired_runs == variant.runs:
        return variant
    scores, subset_scores = (
        rows[rows.pairing.isin(paired_runs)] for rows in (variant.scores, variant.subset_scores)
    )
    directories = set(scores.job)
    return replace(
        variant,
        scores=scores,
        subset_scores=subset_scores,
        jobs=[job for job in variant.jobs if str(job.directory) in directories],
        unpaired_run_count=len(unpaired_runs),
    )


def _build_variant(
    varying_settings: Settings,
    implied_keys: frozenset[str],
    groups: list[_ResultGroup],
    failed_jobs: Sequence[RecordedJob],
) -> Variant:
    scores = pd.concat([group.rows for group in groups], ignore_index=True)
    scores = scores.drop_duplicates([column for column in _MEASUREMENT_COLUMNS if column in scores])
    labeled = {key: value for key, value in varying_settings.items() if key not in implied_keys}
    label = describe_settings(labeled) or scores.method.iloc[0]
    jobs = [group.job for group in groups]
    is_overall = is_overall_score(scores)
    columns = dict.fromkeys([*scores, "subset", *SUBSET_KIND_COLUMNS])
    subset_scores = scores[~is_overall].reindex(columns=list(columns))
    all_settings = [job.method.settings for job in jobs]
    failed_count = sum(job.method.settings in all_settings for job in failed_jobs)
    return Variant(
        varying_settings,
        groups[0].settings,
        implied_keys,
        label,
        scores[is_overall],
        subset_scores,
        jobs,
        Failures(failed_count, failed_count + len(jobs)),
    )


def _split_results_by_settings(job: FinishedJob) -> Iterator[tuple[Settings, pd.DataFrame]]:
    """Split the result rows of `job` by method, and yield (settings, rows) for each method.

    One evaluation job can score several methods, which differ in columns such as `distance` or
    `dimensions`. A training job yields a single item, with empty settings.
    """
    results = add_pairing_columns(job)
    keys = [key for key in ROW_SETTINGS if key in results and not job.has_epochs]
    if not keys:
        yield {}, results
        return
    for values, rows in results.groupby(keys, dropna=False, sort=False):
        settings = {
            key: format_setting_value(value)
            for key, value in zip(keys, values, strict=True)
            if pd.notna(value)
        }
        yield settings | {"method.version": job.record.facts["versions"][settings["method"]]}, rows
