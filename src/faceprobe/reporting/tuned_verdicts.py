"""States the decisions of a `faceprobe compare` run, as sentences and as a table."""

from collections.abc import Iterator

from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.formatting import format_count
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.other_differences import describe_other_differences
from faceprobe.reporting.sequential import StopReason
from faceprobe.reporting.tables import Table
from faceprobe.reporting.tuned_comparison import (
    Decision,
    TunedComparison,
    TunedMethod,
    find_edge_direction,
)
from faceprobe.reporting.tuning_summary import describe_unused_keys
from faceprobe.reporting.verdicts import SATURATION_ADVICE, Verdict


def build_tuned_verdict(
    record: TunedComparison, decision: Decision, names: DisplayNames
) -> Verdict:
    """Return the conclusion of one `decision` of the comparison `record`, using display `names`."""
    baseline, method, estimate = record.methods[0], decision.method, decision.estimate
    assert estimate.lower_bound is not None
    assert estimate.upper_bound is not None
    name, baseline_name = names(method.label), names(baseline.label)
    metric_name, kind = format_metric_name(record.metric), _classify_decision(record, decision)
    if kind == "unclear":
        finding = (
            f"no clear difference in {metric_name} between {name} and {baseline_name}: "
            f"{estimate.mean:+z.2f} points, 95% interval {estimate.lower_bound:+z.2f} to "
            f"{estimate.upper_bound:+z.2f}"
        )
    else:
        low, high = sorted((abs(estimate.lower_bound), abs(estimate.upper_bound)))
        finding = (
            f"{name} {'raises' if estimate.mean > 0 else 'lowers'} {metric_name} by "
            f"{abs(estimate.mean):.2f} points against {baseline_name}, 95% interval {low:.2f} to "
            f"{high:.2f}"
        )
    sentences = [
        f"On {names(record.dataset)}, with both tuned, {finding} "
        f"({_describe_sample(record, decision)}).",
        *_iter_explanations(record, decision, names),
    ]
    return Verdict(kind, sentences)


def build_decision_table(
    record: TunedComparison, decisions: list[Decision], names: DisplayNames
) -> Table:
    """Return the table `comparisons`, with a row for each of the `decisions` of `record`."""
    metric_name = format_metric_name(record.metric)
    rows = [
        {
            "dataset": names.make_cell(record.dataset),
            "method": names.make_cell(decision.method.label),
            "against": names.make_cell(record.methods[0].label),
            "metric": metric_name,
            "difference": decision.estimate,
            "over": _describe_sample(record, decision),
            "outcome": _describe_outcome(record, decision),
        }
        for decision in decisions
    ]
    caption = (
        f"Differences in {metric_name} on {names(record.dataset)} between tuned methods, in "
        "points, with 95% intervals that allow for repeated looks and for all rows."
    )
    return Table("comparisons", caption, rows, "difference", ("dataset", "metric"))


def _classify_decision(record: TunedComparison, decision: Decision) -> str:
    if decision.stop_reason != StopReason.CLEAR:
        return "unclear"
    is_better = record.metric.spec.to_cost(decision.estimate.mean) < 0
    winner, loser = (decision.method, record.methods[0])[:: 1 if is_better else -1]
    if winner.failure_count > loser.failure_count:
        return "differs"
    return "helps" if is_better else "hurts"


def _describe_outcome(record: TunedComparison, decision: Decision) -> str:
    outcomes = {"helps": "better", "hurts": "worse", "differs": "no winner"}
    return outcomes.get(
        _classify_decision(record, decision), str(decision.stop_reason or "unclear")
    )


def _iter_explanations(
    record: TunedComparison, decision: Decision, names: DisplayNames
) -> Iterator[str]:
    runs = [*decision.method.runs, *record.methods[0].runs]
    if record.metric.is_saturated(run.score for run in runs):
        yield SATURATION_ADVICE
    elif decision.stop_reason == StopReason.NEGLIGIBLE:
        yield f"Any difference is within the margin of no interest, {record.margin:g} points."
    elif decision.stop_reason == StopReason.NEEDS_IDENTITIES:
        samples = "pairs" if record.metric.spec.resampling_unit == "fold" else "identities"
        yield f"More seeds would hardly narrow the interval: it takes more {samples}."
    elif decision.stop_reason is None:
        yield "It stopped at max_seeds. To continue, repeat the command with a higher max_seeds."
    if _classify_decision(record, decision) == "differs":
        yield "That is no win, because the method with the better mean diverged more often."
    if differences := describe_other_differences(decision.find_untuned_differences()):
        yield f"They also differ in: {differences}."
    for method in (decision.method, record.methods[0]):
        if method.unused_keys:
            yield describe_unused_keys(method, names)
        if method.failure_count:
            yield (
                f"{names(method.label)} diverged on {method.failure_count} of {len(method.runs)} "
                "seeds, which count as the worst possible score."
            )
        if _is_winner_at_edge(record, method):
            yield (
                f"The best learning rate of {names(method.label)} is at the edge of those tried, "
                "so it may be undertuned. Raise tuning.max_extensions."
            )


def _is_winner_at_edge(record: TunedComparison, method: TunedMethod) -> bool:
    spec = TRAINING.get_metric(record.tuning_metric_key).spec
    rates = [trial.rate for trial in method.trials]
    return bool(find_edge_direction(rates, [spec.to_cost(trial.score) for trial in method.trials]))


def _describe_sample(record: TunedComparison, decision: Decision) -> str:
    units = [format_count(decision.unit_count, *record.unit_names)] if decision.unit_count else []
    return ", ".join([format_count(len(decision.method.runs), "seed"), *units])
