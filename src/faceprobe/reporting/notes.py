"""Builds a report's warnings about names that match nothing and runs that are not compared."""

from collections import defaultdict
from collections.abc import Iterator

from faceprobe.errors import format_suggestion
from faceprobe.formatting import format_count
from faceprobe.reporting.compared_methods import ComparedMethod, find_named_methods
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.comparison_pairs import CURVE_AXES, ComparisonPair
from faceprobe.reporting.comparisons import select_compared_metrics, select_pairs
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.settings import get_short_key
from faceprobe.reporting.studies import Study
from faceprobe.reporting.variants import Variant
from faceprobe.runs.metric_specs import Metric

_MAX_LISTED_METHODS = 3


def describe_unused_display_names(
    studies: list[Study], methods: list[ComparedMethod], display_names: DisplayNames
) -> list[str]:
    """Return a warning for each `display_names` key that matches no data set, method or value."""
    labels = {study.dataset for study in studies} | set(find_named_methods(methods, display_names))
    for study in studies:
        subsets = study.subset_scores.subset.unique()
        labels |= {term for subset in subsets for term in subset.split("=", 1)}
        labels |= {name for variant in study.variants for name in variant.jobs[0].benchmark_names}
    for variant in (variant for study in studies for variant in study.variants):
        labels |= {variant.label, *variant.label.split(", ")}
        labels |= set(map(str, variant.resolved_settings.values()))
    return [
        f"display_names.{key} matches no data set, method or setting value in these runs."
        + format_suggestion(key, sorted(labels))
        for key in display_names.overrides
        if key not in labels
    ]


def describe_uncompared_runs(studies: list[Study], config: ComparisonConfig) -> list[str]:
    """Return warnings that explain why some runs are not compared with each other.

    The reasons are: the runs lack the requested metrics, used different images or predefined splits
    under one data set name, or were written in different versions of the `job.json` format.
    """
    notes = [
        f"The {study.result_spec.name} runs on {study.dataset} have no such metric, and no verdict."
        for study in studies
        if config.metric_names and study.variants[1:] and not config.select_metrics(study.metrics)
    ]
    first_jobs = defaultdict(list)
    for study in studies:
        job = study.variants[0].jobs[0]
        first_jobs[study.result_spec.name, job.dataset_name].append(job)
    for (command, dataset), jobs in first_jobs.items():
        if (count := len({job.data_fingerprint for job in jobs})) > 1:
            notes.append(
                f"The {command} runs on {dataset} saw {count} different sets of images or "
                "predefined splits. They are marked by fingerprint, and are not compared with "
                "each other."
            )
        if len({job.record.format_version for job in jobs}) > 1:
            notes.append(
                f"Some {command} runs on {dataset} were made by faceprobe 0.1.0, and are marked "
                "so. They are compared only with each other."
            )
    return notes


def describe_uncompared_methods(studies: list[Study], config: ComparisonConfig) -> list[str]:
    """Return a sentence for each reason why a method in `studies` lacks a verdict.

    The reasons are: none of its runs finished, it lacks a final score, or it is in no pair.
    """
    names = config.display_names
    return [
        f"On {names(study.dataset)}, {reason}"
        for study in studies
        for reason in (
            *(
                f"{failures.describe(names(label))}, so it is not compared."
                for label, failures in study.failed_methods.items()
            ),
            *_iter_missing_scores(study, config),
            *_iter_unpaired_methods(study, config),
        )
    ]


def _iter_missing_scores(study: Study, config: ComparisonConfig) -> Iterator[str]:
    pairs = select_pairs(study, config)
    for metric in select_compared_metrics(study, config):
        measured = {item for item in study.variants if _has_measurement(item, metric)}
        variants = {variant for pair in pairs if measured & set(pair) for variant in pair}
        items = [
            f"{config.display_names(variant.label)} ({variant.count_missing_scores(metric)} of "
            f"{format_count(len(variant.runs), 'run')})"
            for variant in study.variants
            if variant in variants and not variant.has_final_scores(metric)
        ]
        if items:
            yield (
                f"{format_metric_name(metric)} is not compared for {_join_methods(items)}: its "
                "final value is NaN or was not measured."
            )


def _has_measurement(variant: Variant, metric: Metric) -> bool:
    """Return whether any run of `variant` has a row for `metric`, at any epoch."""
    rows = variant.scores[variant.scores.metric == metric.name]
    return bool(len(rows[rows.subset == metric.subset] if "epoch" in rows else rows))


def _iter_unpaired_methods(study: Study, config: ComparisonConfig) -> Iterator[str]:
    paired = {variant for pair in select_pairs(study, config) for variant in pair}
    names_by_keys = defaultdict(list)
    for variant in (variant for variant in study.variants if variant not in paired):
        others = (other for other in study.variants if other is not variant)
        differences = (ComparisonPair(other, variant).differing_keys for other in others)
        if nearest_keys := min(differences, key=len, default=None):
            names_by_keys[tuple(sorted(nearest_keys))].append(config.display_names(variant.label))
    for keys, names in names_by_keys.items():
        reason = f"the most similar method differs in {', '.join(map(get_short_key, keys))}"
        if len(keys) == 1:
            reason += ", which is plotted" if keys[0] in CURVE_AXES else ", and is no baseline"
        yield f"there is no verdict on {_join_methods(names)}: {reason}. Set baseline to get one."


def _join_methods(names: list[str]) -> str:
    listed, remaining = "; ".join(names[:_MAX_LISTED_METHODS]), names[_MAX_LISTED_METHODS:]
    return f"{listed} and {len(remaining)} more" if remaining else listed
