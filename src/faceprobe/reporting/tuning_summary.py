"""Describes how `faceprobe compare` tuned its methods: a table, a figure and a paragraph."""

from math import prod
from statistics import fmean, stdev
from typing import Any

from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.formatting import format_count
from faceprobe.reporting.charts import Line, LineChart, Panel
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.tables import Score, Table
from faceprobe.reporting.tuned_comparison import (
    TunedComparison,
    TunedMethod,
)


def build_winner_table(record: TunedComparison, names: DisplayNames) -> Table:
    """Return the table `compare`: each method's chosen values, and its score on the test data."""
    metric = record.metric
    means = [fmean(run.score for run in method.runs) for method in record.methods]
    best_mean = metric.spec.select_best(means)
    has_failures = any(method.failure_count for method in record.methods)
    rows = [
        {
            "method": names.make_cell(method.label),
            **{
                _get_setting_name(key): None if key in method.unused_keys else _format_value(value)
                for key, value in method.winner.values.items()
            },
            format_metric_name(metric): Score(
                mean,
                stdev(run.score for run in method.runs),
                mean == best_mean and not method.failure_count,
            ),
            "diverged": method.failure_count if has_failures else None,
        }
        for method, mean in zip(record.methods, means, strict=True)
    ]
    caption = (
        f"Tuned methods on {names(record.dataset)}: mean and standard deviation in percent over "
        f"{record.looks[-1].seed_count} fresh seeds. Bold marks the best mean, clear or not."
        + " A run that diverged counts as the worst possible score."
        * has_failures
    )
    return Table("compare", caption, rows)


def build_tuning_chart(record: TunedComparison, names: DisplayNames) -> LineChart:
    """Return each method's validation score against its learning rate, with its winner circled."""
    metric = TRAINING.get_metric(record.tuning_metric_key)
    lines = []
    for method in record.methods:
        rates = sorted({trial.rate for trial in method.trials})
        scores = [
            metric.spec.select_best(trial.score for trial in method.trials if trial.rate == rate)
            for rate in rates
        ]
        winner_index = rates.index(method.winner.rate)
        lines.append(Line(names(method.label), rates, scores, circled_index=winner_index))
    y_label = f"{format_metric_name(metric)} (%)"
    panel = Panel(names(record.dataset), "learning rate", y_label, lines, is_logarithmic=True)
    caption = "Each method's tuning score against its learning rate. A circle marks the chosen one."
    if len(record.methods[0].winner.values) > 1:
        caption += " A point is the best trial at its learning rate."
    return LineChart("tuning", caption, [panel])


def describe_procedure(record: TunedComparison, names: DisplayNames) -> str:
    """Return a paragraph for a paper's methods section, on the comparison `record`."""
    baseline, comparison_count = record.methods[0], len(record.methods) - 1
    test = "The verification pairs were the test set"
    if record.test_fraction:
        test = f"A test set was locked first (split.test={record.test_fraction:g})"
    tried = {key: _list_tried_values(baseline, key) for key in baseline.winner.values}
    space = "; ".join(f"{_get_setting_name(key)} in {{{', '.join(tried[key])}}}" for key in tried)
    if len(baseline.trials) < prod(map(len, tried.values())):
        space = f"some combinations of {space}"
    winners = "; ".join(f"{_describe_winner(m)} for {names(m.label)}" for m in record.methods)
    tuning_metric = format_metric_name(TRAINING.get_metric(record.tuning_metric_key))
    looks = ", ".join(f"{look.seed_count} seeds (level {look.alpha:.2%})" for look in record.looks)
    looks += f", shared by {comparison_count} comparisons" * (comparison_count > 1)
    seeds = [run.seed for run in baseline.runs]
    exceptions = "".join(
        f"{describe_unused_keys(method, names)} " for method in record.methods if method.unused_keys
    )
    return (
        f"{test}, and tuning never used it. Each method received the same "
        f"{format_count(len(baseline.trials), 'trial')} ({space}), each trained with "
        f"{format_count(len(baseline.winner.runs), 'seed')} and scored by {tuning_metric} at the "
        f"last epoch, with ties broken by validation loss and then by order. {exceptions}"
        f"The chosen values were {winners}. Each method was then trained with the same "
        f"{len(seeds)} fresh seeds ({seeds[0]} to {seeds[-1]}), and compared with "
        f"{names(baseline.label)} on {format_metric_name(record.metric)} by a paired two-sided "
        f"t-test with seeds and {record.unit_names[1]} as random effects. The test was "
        f"group-sequential at an overall level of 5%, and was analyzed after {looks}. The "
        "interval has the level of the last analysis, so its coverage is at least 95%. A run that "
        "diverged counted as the worst possible score."
    )


def describe_unused_keys(method: TunedMethod, names: DisplayNames) -> str:
    """Return a sentence on the tuned settings that `method` lacks, which reduce its budget."""
    trial_count = len({str(method.select_used_values(trial)) for trial in method.trials})
    return (
        f"{names(method.label)} has no {' or '.join(method.unused_keys)}, so it had "
        f"{format_count(trial_count, 'distinct trial')} of {len(method.trials)}."
    )


def _describe_winner(method: TunedMethod) -> str:
    values = method.select_used_values(method.winner)
    return ", ".join(f"{_get_setting_name(key)} {_format_value(values[key])}" for key in values)


def _list_tried_values(method: TunedMethod, key: str) -> list[str]:
    trials = sorted(method.trials, key=lambda trial: trial.rate)
    return list(dict.fromkeys(_format_value(trial.values[key]) for trial in trials))


def _get_setting_name(key: str) -> str:
    return "learning rate" if key == "optimizer.lr" else key


def _format_value(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
