"""Groups finished jobs into studies, within which methods are compared.

A `Study` holds the results of one command or evaluation protocol on one data set. It contains a
`Variant` for each method configuration, which holds that method's scores for all seeds and splits.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from faceprobe.evaluation.result_specs import (
    BUILT_IN_RESULT_SPECS,
    SUBGROUP_MEAN,
    SUBGROUP_SUMMARIES,
    find_result_spec,
)
from faceprobe.reporting.finished_jobs import FinishedJob, RecordedJob
from faceprobe.reporting.settings import describe_settings, format_setting_value, is_covered_by_keys
from faceprobe.reporting.variants import Failures, Variant, build_variants
from faceprobe.runs.metric_specs import Metric, ResultSpec, find_metric_spec


@dataclass(frozen=True, eq=False)
class Study:
    """The results of all methods that one command or evaluation protocol scored on one data set.

    Attributes:
        result_spec: Declares the metrics of the command or protocol, and how a report shows them.
        dataset: The data set's name. If other results use the same name for different images or in
            a different `job.json` format, a hash or a version is appended, as in `att [0.1.0]`.
        variants: The method configurations with their scores, ordered by their oldest job.
        failed_methods: The failures of each method that has no finished job, by its label.
    """

    result_spec: ResultSpec
    dataset: str
    variants: list[Variant]
    failed_methods: dict[str, Failures]

    @cached_property
    def metrics(self) -> list[Metric]:
        """The distinct metrics that occur in the scores of any method in `self.variants`."""
        tables = (variant.scores.reindex(columns=["metric", "subset"]) for variant in self.variants)
        pairs = pd.concat(tables).astype(object).fillna("val").drop_duplicates()
        return [self.result_spec.get_metric(*pair) for pair in pairs.itertuples(index=False)]

    @cached_property
    def main_metric(self) -> Metric:
        """The first of the metrics on which methods are compared by default."""
        return self.result_spec.select_headline_metrics(self.metrics)[0]

    @cached_property
    def subset_scores(self) -> pd.DataFrame:
        """The scores of all methods for subgroups and for degraded images."""
        return pd.concat(variant.subset_scores for variant in self.variants)

    def get_subset_metric(self, name: str) -> Metric:
        """Return the metric `name` of `subset_scores`, which may be a summary of the subgroups."""
        spec = find_metric_spec([*self.result_spec.metrics, *SUBGROUP_SUMMARIES], name)
        if spec == SUBGROUP_MEAN:
            spec = replace(spec, direction=self.main_metric.spec.direction)
        return Metric(name, "val", spec)

    @property
    def has_epochs(self) -> bool:
        """Whether the results have a score for each epoch, as those of training jobs do."""
        return self.variants[0].jobs[0].has_epochs


def group_studies(jobs: list[FinishedJob], failed_jobs: Sequence[RecordedJob] = ()) -> list[Study]:
    """Group `jobs` into sets whose scores can be compared, and return a `Study` for each set.

    Jobs are in the same set if they have the same command or evaluation protocol, data set name,
    hash of the images, and `job.json` format version. Each of `failed_jobs` counts against its
    method in the set that it would belong to.
    """
    protocols = dict.fromkeys([*BUILT_IN_RESULT_SPECS, *(job.result_spec.name for job in jobs)])
    order = {name: index for index, name in enumerate(protocols)}
    groups: dict[tuple[str, str, str, int], list[FinishedJob]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: (order[job.result_spec.name], job.dataset_name)):
        groups[_get_study_key(job)].append(job)
    studies = []
    for study_key, study_jobs in groups.items():
        protocol, name, fingerprint, version = study_key
        same_name_keys = [key for key in groups if key[:2] == (protocol, name)]
        suffixes = []
        if any(key[2] != fingerprint for key in same_name_keys):
            suffixes.append(fingerprint[:6])
        if version == 1 and any(key[3] != version for key in same_name_keys):
            # Format 1 records hold fewer settings, so they cannot be matched with later ones.
            suffixes.append("0.1.0")
        dataset = f"{name} [{', '.join(suffixes)}]" if suffixes else name
        failed = [job for job in failed_jobs if _get_study_key(job) == study_key]
        variants = build_variants(study_jobs, failed)
        failed_methods = _count_failed_methods(failed, variants)
        studies.append(Study(_merge_result_specs(study_jobs), dataset, variants, failed_methods))
    return studies


def group_by_result_spec(studies: list[Study]) -> Iterator[list[Study]]:
    """Yield one list of `studies` for each command or evaluation protocol.

    Each `Study` holds the results on one data set. A report has one score table for each group.
    """
    for name in dict.fromkeys(study.result_spec.name for study in studies):
        yield [study for study in studies if study.result_spec.name == name]


def _get_study_key(job: RecordedJob) -> tuple[str, str, str, int]:
    spec = find_result_spec(job.record)
    assert spec
    return spec.name, job.dataset_name, job.data_fingerprint, job.record.format_version


def _count_failed_methods(
    failed_jobs: list[RecordedJob], variants: list[Variant]
) -> dict[str, Failures]:
    """Return the failures of each method in `failed_jobs` that is none of the `variants`.

    Its label has the settings that the user set differently from the most similar variant, and
    those that vary among the variants. A version of the user's code that only failed is omitted,
    if another version has finished.
    """
    counts = Counter[str]()
    for job in failed_jobs:
        settings, derived_keys = job.method
        differences = {
            variant: {
                key
                for key, value in settings.items()
                if key not in derived_keys and value != variant.jobs[0].method.settings.get(key)
            }
            for variant in variants
        }
        nearest = min(variants, key=lambda variant: len(differences[variant]))
        if keys := differences[nearest]:
            keys = {key for key in keys if not is_covered_by_keys(key, keys - {key})}
            keys |= nearest.varying_settings.keys() - nearest.implied_keys
            label = {key: format_setting_value(settings[key]) for key in settings if key in keys}
            counts[describe_settings(label)] += 1
    return {label: Failures(count, count) for label, count in counts.items()}


def _merge_result_specs(jobs: list[FinishedJob]) -> ResultSpec:
    """Return the newest of the specs of `jobs`, with the metrics that only the others declare.

    Training jobs differ in their benchmarks, and in the metrics of their own modules.
    """
    merged = jobs[-1].result_spec
    for spec in (job.result_spec for job in reversed(jobs)):
        names = {metric.name for metric in merged.metrics}
        merged = replace(
            merged,
            metrics=[*merged.metrics, *(m for m in spec.metrics if m.name not in names)],
            headline_keys=_merge_keys(merged.headline_keys, spec.headline_keys),
            column_keys=_merge_keys(merged.column_keys, spec.column_keys),
        )
    return merged


def _merge_keys(keys: Sequence[str], other_keys: Sequence[str]) -> list[str]:
    # An empty list selects the default metrics, which stays so.
    return list(dict.fromkeys([*keys, *other_keys])) if keys else []
