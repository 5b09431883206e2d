"""Describes the comparison of two methods in sentences: result, sample size advice and caveats."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from faceprobe.formatting import format_count
from faceprobe.reporting.comparisons import Comparison
from faceprobe.reporting.differences import PairedDifference
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.other_differences import describe_other_differences
from faceprobe.reporting.statistics import ALPHA, compute_corrected_t_interval

_PLUS_MINUS = "\N{PLUS-MINUS SIGN}"
# With fewer repeats, the variance estimate is too noisy to predict the required number.
SATURATION_ADVICE = "Both have a perfect score in every run, so use a harder data set."
_MIN_REPEATS_FOR_POWER_ANALYSIS = 5
# More repeats are advised if four times as many shrink the interval to this fraction of its width.
_MAX_INTERVAL_WIDTH_RATIO = 0.75
# By a metric's direction, the adjectives for a lower and for a higher score.
_DIRECTION_LABELS = {
    None: ("lower", "higher"),
    "minimize": ("better", "worse"),
    "maximize": ("worse", "better"),
}


class Verdict(NamedTuple):
    """The conclusion of comparing one method with a baseline on one metric.

    Attributes:
        kind: `helps` or `hurts` if the method is significantly better or worse than the baseline.
            `differs` if the difference is significant, but the metric does not declare whether
            higher or lower is better. `unclear` if the difference is not significant, or would
            favor a method that failed more often.
        sentences: The report text: the result, followed by any sample size advice and caveats.
        is_leading: Whether it answers the report's main question, and so is shown first.
    """

    kind: str
    sentences: list[str]
    is_leading: bool = True


def build_verdict(comparison: Comparison, display_names: DisplayNames) -> Verdict:
    """Return whether a method is significantly better or worse than its baseline in `comparison`.

    The returned `Verdict` also has the sentences that state the result in the report.
    """
    kind = "differs" if comparison.is_significant else "unclear"
    spec = comparison.metric.spec
    if comparison.difference and comparison.is_significant and spec.direction:
        kind = "helps" if spec.to_cost(comparison.difference.estimate.mean) < 0 else "hurts"
    sentences = [_format_finding(comparison, display_names)]
    if advice := format_advice(comparison):
        sentences.append(advice)
    sentences += _iter_caveats(comparison)
    if other_differences := describe_other_differences(comparison.other_differences):
        sentences.append(f"They also differ in: {other_differences}.")
    return Verdict(kind, sentences, comparison.is_leading)


def list_general_advice(comparisons: list[Comparison]) -> list[str]:
    """Return the advice that applies to all `comparisons`, which a report states once."""
    advice = []
    units = {
        f"{difference.repeat_unit}s"
        for comparison in comparisons
        if (difference := comparison.difference) and len(difference.repeat_differences) > 1
        if difference.repeat_unit == "seed" or difference.has_random_splits
    }
    if repeats := " or ".join(sorted(units)):
        advice.append(
            f"Each look after adding {repeats} is another chance of a false positive. Before "
            "citing a clear difference, confirm it once under a new name, on as many fresh "
            f"{repeats} and at least ten."
        )
    if any(comparison.is_untuned for comparison in comparisons):
        advice.append(
            "Between untuned methods, a difference may be due to the learning rate. `faceprobe "
            "compare` tunes each method, then confirms on fresh seeds."
        )
    return advice


def describe_failures(comparison: Comparison, display_names: DisplayNames) -> str:
    """Return a clause on the failed runs of both methods in `comparison`, or "" if none failed."""
    labels = comparison.challenger, comparison.baseline
    sides = zip(comparison.failures, map(display_names, labels), strict=True)
    return ", and ".join(failures.describe(name) for failures, name in sides if failures.count)


def describe_sample_size(comparison: Comparison) -> str:
    """Return the sample size of `comparison` as a phrase, such as `5 seeds, 40 identities`.

    The result is "" if the two compared methods have no seed and data split in common.
    """
    if not (difference := comparison.difference):
        return ""
    counts = []
    repeat_count = len(difference.repeat_differences)
    if repeat_count > 1 or not difference.identity_count:
        counts.append(format_count(repeat_count, difference.repeat_unit))
    if difference.identity_count:
        is_by_fold = comparison.metric.spec.resampling_unit == "fold"
        singular, plural = ("fold", "folds") if is_by_fold else ("identity", "identities")
        counts.append(format_count(difference.identity_count, singular, plural))
    description = ", ".join(counts)
    if difference.unpaired_run_count:
        description += f"; {format_count(difference.unpaired_run_count, 'run')} had no paired run"
    return description


def format_advice(comparison: Comparison) -> str:
    """Return advice for when the score difference between two methods is not significant.

    The text states whether more seeds, data splits or identities would narrow the confidence
    interval. It is "" if the difference is significant or has no interval.
    """
    difference = comparison.difference
    if comparison.favors_failed_method:
        return (
            "Repeat the command to retry. If training diverges, lower that method's learning rate."
        )
    if comparison.is_saturated:
        return SATURATION_ADVICE
    if comparison.is_significant or not difference or difference.estimate.lower_bound is None:
        return ""
    if _is_interval_wider_than_range(comparison):
        return f"Repeat it with more {difference.repeat_unit}s; five are a good start."
    return _format_sample_size_advice(comparison, difference)


def _is_interval_wider_than_range(comparison: Comparison) -> bool:
    """Return whether a non-significant difference has an interval over 100 percentage points wide.

    Such a confidence interval is uninformative. It can occur with only two seeds or data splits.
    """
    difference = comparison.difference
    if comparison.is_significant or not difference or len(difference.repeat_differences) < 2:
        return False
    width = (difference.estimate.upper_bound or 0) - (difference.estimate.lower_bound or 0)
    return width > comparison.metric.max_difference


def _format_finding(comparison: Comparison, display_names: DisplayNames) -> str:
    scope = f"On {display_names(comparison.dataset)}"
    if comparison.context:
        scope += f" ({display_names(comparison.context)})"
    challenger, baseline = display_names(comparison.challenger), display_names(comparison.baseline)
    methods, metric_name = f"{challenger} and {baseline}", format_metric_name(comparison.metric)
    no_verdict = f"no verdict on {metric_name} of {challenger} against {baseline}"
    failures = describe_failures(comparison, display_names)
    if comparison.favors_failed_method:
        return f"{scope}, {no_verdict}: {failures}."
    if comparison.difference is None:
        return f"{scope}, {methods} share no split and seed, so they cannot be compared."

    estimate = comparison.difference.estimate
    mean, lower_bound, upper_bound = estimate.mean, estimate.lower_bound, estimate.upper_bound
    unit = " points" if comparison.metric.is_percent else ""
    if lower_bound is None and estimate.p_value is not None:
        outcome = "a clear difference" if comparison.is_significant else "no clear difference"
        finding = f"{outcome} in {metric_name} between {methods}: {mean:+z.2f}{unit} every time"
    elif lower_bound is None or upper_bound is None or _is_interval_wider_than_range(comparison):
        finding = f"{no_verdict}: too few samples"
    elif comparison.is_significant:
        verb = "raises" if mean > 0 else "lowers"
        min_effect, max_effect = sorted((abs(lower_bound), abs(upper_bound)))
        finding = (
            f"{challenger} {verb} {metric_name} by {abs(mean):.2f}{unit} against {baseline}, "
            f"95% interval {min_effect:.2f} to {max_effect:.2f}"
        )
    else:
        finding = f"no clear difference in {metric_name} between {methods}"
        if estimate.p_value is not None and estimate.p_value < ALPHA:
            finding += ", once corrected for many comparisons"
        finding += f": {mean:+z.2f}{unit}"
        if round(mean, 2) != 0:
            lower_label, higher_label = _DIRECTION_LABELS[comparison.metric.spec.direction]
            finding += f" (here {higher_label if mean > 0 else lower_label} with {challenger})"
        finding += f", 95% interval {lower_bound:+z.2f} to {upper_bound:+z.2f}"
    details = (
        *(describe_sample_size(comparison), _describe_wider_paired_t(comparison)),
        *(failures, "untuned" * comparison.is_untuned),
    )
    return f"{scope}, {finding} ({'; '.join(filter(None, details))})."


def _describe_wider_paired_t(comparison: Comparison) -> str:
    """Return the margin of a paired t over the repeats' means if it is over 10% wider, or ""."""
    assert comparison.difference
    estimate, limit = comparison.difference.estimate, comparison.metric.max_difference
    paired_t = compute_corrected_t_interval(comparison.difference.repeat_differences, 0)
    if (
        paired_t.upper_bound is None
        or estimate.upper_bound is None
        or _is_interval_wider_than_range(comparison)
        or paired_t != paired_t.clip(limit)
        or estimate.upper_bound >= limit
    ):
        return ""
    margin = paired_t.upper_bound - paired_t.mean
    is_wider = margin > 1.1 * (estimate.upper_bound - estimate.mean)
    return f"a paired t-test would give {_PLUS_MINUS}{margin:.2f}" if is_wider else ""


def _format_sample_size_advice(comparison: Comparison, difference: PairedDifference) -> str:
    if not (variance := difference.variance):
        return ""
    repeats, repeat_count = f"{difference.repeat_unit}s", len(difference.repeat_differences)
    samples = "pairs" if comparison.metric.spec.resampling_unit == "fold" else "identities"
    if repeat_count == 1:
        can_repeat = difference.has_single_seed or difference.has_random_splits
        return "" if can_repeat else f"Only more {samples} would narrow that."
    if repeat_count < _MIN_REPEATS_FOR_POWER_ANALYSIS:
        return f"Add {repeats} to narrow that; ten in all are a good start."
    if count := variance.estimate_required_seed_count(difference.estimate.mean, comparison.alpha):
        rounded_count = count if count <= 20 else 10 * ceil(count / 10)
        return (
            f"By a rough power analysis, {rounded_count:,} {repeats} in all would detect a "
            "difference of this size."
        )
    # No seed count detects so small a difference, but more seeds may exclude a larger one.
    proposed_count = 4 * repeat_count
    current_margin = variance.compute_interval(0).upper_bound or 0
    expected_margin = variance.with_seed_count(proposed_count).compute_interval(0).upper_bound or 0
    if expected_margin > _MAX_INTERVAL_WIDTH_RATIO * current_margin:
        return f"More {repeats} would hardly narrow that; it takes more {samples}."
    return (
        f"That is too small a difference for more {repeats} to settle, but with {proposed_count:,} "
        f"the interval should narrow to about {_PLUS_MINUS}{expected_margin:.2f}."
    )


def _iter_caveats(comparison: Comparison) -> Iterator[str]:
    if ".code=" in comparison.challenger + comparison.baseline:
        yield (
            "Each `code` is a version of your own source file, and tables list the oldest first. "
            "To exclude old versions, run the sweep under a new name."
        )
    difference = comparison.difference
    if not difference or difference.estimate.p_value is None or comparison.favors_failed_method:
        return
    repeats = f"{difference.repeat_unit}s"
    if difference.has_single_seed:
        yield "It uses one seed, so the interval omits the variance over seeds."
    if difference.identity_count is None:
        if difference.has_overlapping_splits:
            limitation = (
                "cannot separate the variance over seeds from that over identities: it is wide, "
                f"and more {repeats} will hardly narrow it"
            )
        else:
            limitation = "omits the variance over identities"
        yield f"These runs hold no such score for each image, so the interval {limitation}."
