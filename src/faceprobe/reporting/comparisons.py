"""Tests the score differences between pairs of methods, with Holm's multiple-testing correction."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from faceprobe.reporting.comparison_config import ComparisonConfig, matches_metric_name
from faceprobe.reporting.comparison_pairs import (
    ComparisonPair,
    iter_baseline_pairs,
    select_default_pairs,
    select_leading_pairs,
)
from faceprobe.reporting.differences import DifferenceEstimator, PairedDifference
from faceprobe.reporting.other_differences import OtherDifferences, find_other_differences
from faceprobe.reporting.selectors import matches_method
from faceprobe.reporting.statistics import ALPHA, adjust_holm
from faceprobe.reporting.studies import Study
from faceprobe.reporting.variants import Failures, Variant
from faceprobe.runs.metric_specs import Metric

_MAX_LISTED_METHODS = 20


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one method (the challenger) with a baseline method on one metric.

    Attributes:
        dataset: The label of the data set on which both methods were scored.
        challenger: The challenger's label, made of its values of the settings that differ between
            the two methods, such as `ab_relu`.
        baseline: The baseline's label, made in the same way, such as `relu`.
        context: A label for the settings that these two methods share, but that vary among the
            other methods on the data set. Empty if there are no such settings.
        metric: The compared metric.
        difference: The challenger's score minus the baseline's score. None if the two methods have
            no runs with the same seed and data split.
        other_differences: The settings that differ but are not in the two labels, as a mapping from
            key to (challenger value, baseline value). None means that a method lacks the key.
        adjusted_p_value: The p-value after Holm's correction. None if no test is possible.
        alpha: The significance level used to estimate how many more seeds are needed: 0.05 divided
            by the number of non-significant tests in the report, if there are any.
        failures: The failed runs of the challenger and of the baseline.
        is_untuned: Whether the methods were trained without tuning their learning rates.
        is_saturated: Whether both methods have the best possible score in every run.
        is_leading: Whether the comparison answers the report's main question.
    """

    dataset: str
    challenger: str
    baseline: str
    context: str
    metric: Metric
    difference: PairedDifference | None
    other_differences: OtherDifferences = field(default_factory=dict)
    adjusted_p_value: float | None = None
    alpha: float = ALPHA
    failures: tuple[Failures, Failures] = (Failures(0, 0), Failures(0, 0))
    is_untuned: bool = False
    is_saturated: bool = False
    is_leading: bool = True

    @property
    def is_significant(self) -> bool:
        """Whether the Holm-adjusted p-value exists and is below the significance level of 0.05."""
        return self.adjusted_p_value is not None and self.adjusted_p_value < ALPHA

    @property
    def favors_failed_method(self) -> bool:
        """Whether a method failed more often, and is not the worse one on the finished runs.

        Those runs are a biased sample of that method, so the comparison is not tested.
        """
        excess_count = self.failures[0].count - self.failures[1].count
        spec = self.metric.spec
        if not (excess_count and spec.direction and self.difference):
            return bool(excess_count)
        gain = -spec.to_cost(self.difference.estimate.mean)
        return gain * excess_count >= 0


def compute_comparisons(studies: list[Study], config: ComparisonConfig) -> list[Comparison]:
    """Return a `Comparison` for each pair of methods and each metric that `config` selects.

    Methods are compared only within one item of `studies`, which holds the results of one command
    on one data set. Holm's correction is applied to the p-values of all comparisons together.
    """
    comparisons = [
        comparison for study in studies for comparison in _iter_study_comparisons(study, config)
    ]
    p_values = {
        index: comparison.difference.estimate.p_value
        for index, comparison in enumerate(comparisons)
        if comparison.difference
        and comparison.difference.estimate.p_value is not None
        and not comparison.favors_failed_method
    }
    adjusted_p_values = adjust_holm(list(p_values.values()))
    alpha = ALPHA / max(1, sum(p_value >= ALPHA for p_value in adjusted_p_values))
    for index, p_value in zip(p_values, adjusted_p_values, strict=True):
        comparisons[index] = replace(comparisons[index], adjusted_p_value=p_value, alpha=alpha)
    return comparisons


def validate_comparison(studies: list[Study], config: ComparisonConfig) -> str | None:
    """Check that the metrics and the baseline in `config` occur in the results in `studies`.

    Returns:
        An error message for the first metric or baseline that matches nothing, or else None.
    """
    metrics = list(dict.fromkeys(metric for study in studies for metric in study.metrics))
    keys = [metric.key for metric in metrics if metric.spec.direction]
    for name in config.metric_names:
        if metrics and not any(matches_metric_name(metric, name) for metric in metrics):
            return f"No run has metric={name}. Available metrics: {', '.join(keys)}."
    variants = [variant for study in studies if study.variants[1:] for variant in study.variants]
    if config.baseline and variants and not _select_baselines(variants, config):
        labels = list(dict.fromkeys(variant.label for variant in variants))[:_MAX_LISTED_METHODS]
        return (
            f"baseline={config.baseline} matches none of the methods in these runs. Set baseline "
            f"to one of: {'; '.join(labels)}."
        )
    return None


def _select_baselines(variants: list[Variant], config: ComparisonConfig) -> list[Variant]:
    return [
        variant
        for variant in variants
        if config.baseline
        and matches_method(
            config.baseline, variant.label, variant.varying_settings, config.display_names
        )
    ]


def select_pairs(study: Study, config: ComparisonConfig) -> list[ComparisonPair]:
    """Return the pairs of methods in `study` that are compared, given the baseline in `config`."""
    if baselines := _select_baselines(study.variants, config):
        return list(iter_baseline_pairs(baselines, study.variants))
    return select_default_pairs(study.variants)


def select_compared_metrics(study: Study, config: ComparisonConfig) -> list[Metric]:
    """Return the metrics of `study` that `config` names, or else its protocol's main ones."""
    if config.metric_names:
        return config.select_metrics(study.metrics)
    return study.result_spec.select_headline_metrics(study.metrics)


def _iter_study_comparisons(study: Study, config: ComparisonConfig) -> Iterator[Comparison]:
    pairs, estimator = select_pairs(study, config), DifferenceEstimator(study)
    has_baseline = bool(_select_baselines(study.variants, config))
    leading_pairs = set(pairs if has_baseline else select_leading_pairs(pairs))
    for metric in select_compared_metrics(study, config):
        scores = {
            variant: variant.select_scores(metric).dropna(subset="value")
            for variant in study.variants
            if variant.has_final_scores(metric)
        }
        for pair in (pair for pair in pairs if set(pair) <= scores.keys()):
            baseline, challenger = pair
            difference = estimator.estimate_difference(scores[challenger], scores[baseline], metric)
            if difference:
                count = difference.unpaired_run_count + sum(v.unpaired_run_count for v in pair)
                difference = replace(difference, unpaired_run_count=count)
            yield Comparison(
                study.dataset,
                *_describe_pair(pair),
                metric,
                difference,
                find_other_differences(pair),
                failures=(challenger.failures, baseline.failures),
                is_untuned=pair.is_untuned,
                is_saturated=all(metric.is_saturated(scores[side].value) for side in pair),
                is_leading=pair in leading_pairs,
            )
        if metric.subset != "held_out" or has_baseline:
            continue
        for variant, final_scores in scores.items():
            initial_scores = variant.select_scores(metric, epoch=0)
            if len(initial_scores) and not variant.starts_untrained:
                yield Comparison(
                    study.dataset,
                    *("fine-tuning", "its starting weights", variant.label),
                    metric,
                    estimator.estimate_difference(final_scores, initial_scores, metric),
                    failures=(variant.failures, Failures(0, 0)),
                    is_leading=len(pairs) <= 1,
                )


def _describe_pair(pair: ComparisonPair) -> tuple[str, str, str]:
    """Return the labels of the challenger and of the baseline, and one for what they share."""
    sides, keys = (pair.challenger, pair.baseline), pair.differing_keys
    if pair.includes_published_model:  # It shares no training settings with the other side.
        return pair.challenger.label, pair.baseline.label, ""
    challenger, baseline = (side.describe_selected_settings(keys) for side in sides)
    context = max((side.describe_remaining_settings(keys) for side in sides), key=len)
    return challenger, baseline, context
