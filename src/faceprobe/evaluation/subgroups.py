"""Averages per-sample scores by subgroup, with confidence intervals and fairness summaries."""

from math import nan

import numpy as np
import pandas as pd

from faceprobe.errors import require
from faceprobe.runs.metric_specs import Metric, MetricSpec, ResultSpec
from faceprobe.runs.results import Row

_TAIL_PROBABILITY = 0.025  # Of each side of a 95% interval.


def select_subgroups(attributes: pd.DataFrame, column: str, dataset_name: str) -> np.ndarray:
    """Return each sample's subgroup: its text in `column` of `attributes`, or "" if it has none.

    `dataset_name` names the data set or pair list in an error message.
    """
    name = column.lower().replace(" ", "_").replace("-", "_")
    require(
        name in attributes,
        f"subgroup={column} is not a column of the manifest or pair list of {dataset_name}. "
        f"Available columns: {', '.join(attributes) or 'none'}.",
    )
    subgroups = attributes[name].fillna("").astype(str)
    values = pd.Series(subgroups[subgroups != ""].unique())
    require(len(values), f"subgroup={column} has no value for any scored sample.")
    conflicts = values[values.str.casefold().duplicated(keep=False)]
    require(
        conflicts.empty,
        f"subgroup={column} has values that differ only in letter case: {', '.join(conflicts)}. "
        "Use one spelling for each subgroup.",
    )
    return subgroups.to_numpy()


def compute_subgroup_rows(
    outcomes: pd.DataFrame, subgroups: np.ndarray, column: str, result_spec: ResultSpec
) -> list[Row]:
    """Return one method's `results.csv` rows for each subgroup, followed by their summaries.

    Args:
        outcomes: The (N,) per-sample scores, with a column for each metric. NaN marks a sample to
            which a metric does not apply. Samples with the same `identity` may be correlated.
        subgroups: The (N,) subgroup of each sample, or "" for a sample that is in none.
        column: The name of the attribute that defines the subgroups, such as `sex`.
        result_spec: Declares the metrics.
    """
    metrics = [metric for metric in map(result_spec.get_metric, outcomes) if metric.spec.direction]
    require(metrics, f"subgroup={column} needs per-sample scores, but the outcomes have none.")
    rows = [
        {"subset": f"{column}={subgroup}", "metric": metric.name} | estimate_mean(samples, metric)
        for subgroup, samples in outcomes.groupby(subgroups)
        if subgroup
        for metric in metrics
    ]
    main_metric = result_spec.select_headline_metrics(metrics)[0]
    values = np.array([row["value"] for row in rows if row["metric"] == main_metric.name])
    summaries = summarize_subgroups(values, main_metric.spec)
    rows += [{"subset": column, "metric": name, "value": summaries[name]} for name in summaries]
    return [row | {"subgroup": column} for row in rows]


def summarize_subgroups(values: np.ndarray, spec: MetricSpec) -> dict[str, float]:
    """Return the mean, the population standard deviation and the skewed error ratio of `values`.

    The ratio is the worst subgroup's error over the best one's. A summary is NaN if it is
    undefined, as the ratio is when the best subgroup has no error.

    Args:
        values: Each subgroup's score. A NaN is omitted.
        spec: The declaration of the scores' metric, which determines what an error is.
    """
    scores = pd.Series(values, dtype=float).dropna()
    errors = scores if spec.is_minimized else (100 if spec.unit else nan) - scores
    has_several = len(scores) > 1
    has_ratio = has_several and errors.min() > 0
    return {
        "group_mean": scores.mean(),
        "group_deviation": scores.std(ddof=0) if has_several else nan,
        "skewed_error_ratio": errors.max() / errors.min() if has_ratio else nan,
    }


def estimate_mean(outcomes: pd.DataFrame, metric: Metric) -> Row:
    """Return the mean of `metric` as `value`, with `lower_bound`, `upper_bound` and `count`.

    The bounds are those of a 95% interval that allows for correlation within a cluster. For a
    percentage, it is the Clopper-Pearson interval at an effective sample size (Korn and Graubard,
    1998), which stays within 0 to 100 and has a width even if no sample is an error. For any other
    metric it is Student's t interval. A single cluster gives no bounds.

    Args:
        outcomes: A row for each sample, with its score, its cluster in `identity` and, optionally,
            its `weight`. A sample whose score is NaN is omitted.
        metric: The name of the score column, and its declaration.
    """
    from scipy import special  # This import takes 0.17 s.

    samples, spec = outcomes.dropna(subset=metric.name), metric.spec
    clusters = pd.factorize(samples.identity)[0]
    weights = samples.weight.to_numpy() if "weight" in samples else np.ones(len(samples))
    sums = np.bincount(clusters, weights * samples[metric.name].to_numpy(float))
    counts = np.bincount(clusters, weights)
    row: Row = {"count": len(samples)}
    if spec.is_macro_averaged:
        sums, counts = sums / counts, np.ones_like(counts)
    cluster_count, sample_count = len(counts), counts.sum()
    row["value"] = mean = sums.sum() / sample_count if cluster_count else nan
    if cluster_count < 2:
        return row | {"lower_bound": nan, "upper_bound": nan}
    squared_residuals = ((sums - mean * counts) / sample_count) ** 2
    variance = squared_residuals.sum() * cluster_count / (cluster_count - 1)
    critical_value = special.stdtrit(cluster_count - 1, 1 - _TAIL_PROBABILITY)
    if spec.unit is None:
        margin = critical_value * np.sqrt(variance)
        return row | {"lower_bound": mean - margin, "upper_bound": mean + margin}
    effective_count = sample_count
    if variance > 1e-12:
        correction = (
            special.stdtrit(sample_count - 1, 1 - _TAIL_PROBABILITY) / critical_value
        ) ** 2
        effective_count = min(sample_count, correction * mean * (100 - mean) / variance)
    successes, failures = effective_count * np.clip([mean, 100 - mean], 0, 100) / 100
    lower = special.betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes else 0
    upper = special.betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures else 1
    return row | {"lower_bound": 100.0 * lower, "upper_bound": 100.0 * upper}
