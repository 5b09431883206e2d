"""Builds a report's tables of mean scores and of differences between methods, with captions."""

from math import nan

import pandas as pd

from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.formatting import format_count
from faceprobe.reporting.best_epochs import select_best_epochs
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.comparisons import Comparison
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.missing_runs import can_rank, describe_missing_runs
from faceprobe.reporting.other_differences import describe_other_differences
from faceprobe.reporting.repeats import compute_repeat_means, get_repeat_unit
from faceprobe.reporting.shared_settings import describe_activations, describe_shared_settings
from faceprobe.reporting.statistics import Estimate, average_estimates
from faceprobe.reporting.studies import Study, group_by_result_spec
from faceprobe.reporting.tables import Score, Table, describe_unmeasurable_cells, mark_best_scores
from faceprobe.reporting.variants import Variant
from faceprobe.reporting.verdicts import (
    describe_failures,
    describe_sample_size,
    format_advice,
)
from faceprobe.runs.metric_specs import Metric
from faceprobe.runs.results import Row

_BEST_EPOCH_ERROR_COLUMN = "error at best epoch"
_INITIAL_SUFFIX = " before training"
_EPOCH_NOTE = (
    "Scores are the last epoch's unless they name the best, which is selected on validation."
)
_REPEAT_COUNT_COLUMNS = ("seeds", "splits", "folds")


def build_score_tables(studies: list[Study], config: ComparisonConfig) -> list[Table]:
    """Return a table of mean scores for each command or evaluation protocol in `studies`.

    A table has a row for each data set and method. Settings that are equal in all rows are stated
    in the caption, as are the data set and the number of seeds or splits if they are constant.
    """
    tables = []
    for group in group_by_result_spec(studies):
        spec = group[0].result_spec
        rows = [row for study in group for row in _build_score_rows(study, config)]
        metrics = [metric for study in group for metric in _select_metrics(study, config)]
        shared = _find_constant_columns(
            rows, "dataset", *spec.label_columns, *_REPEAT_COUNT_COLUMNS
        )
        title = spec.title + (
            f" on {shared['dataset'].display_name}" if "dataset" in shared else ""
        )
        sentences = [
            _format_score_caption(title, rows, metrics),
            *describe_missing_runs(group, config.display_names),
            describe_shared_settings(group, config.display_names),
            *describe_activations(group, config.display_names),
        ]
        hidden_columns = [*shared, *_list_untrained_columns(group, rows)]
        tables.append(Table(spec.name, " ".join(sentences).strip(), rows, None, hidden_columns))
    return tables


def build_job_table(study: Study) -> Table:
    """Return the table of mean scores for a single job, whose results are in `study`.

    Methods and data sets keep their internal names, such as `ab_relu` instead of `AB-ReLU`.
    """
    config, spec = ComparisonConfig(), study.result_spec
    rows = [
        {column: getattr(cell, "raw_name", cell) for column, cell in row.items()}
        for row in _build_score_rows(study, config)
    ]
    metrics = _select_metrics(study, config)
    caption = _format_score_caption(spec.title, rows, metrics)
    for row, variant in zip(rows, study.variants, strict=True):
        for metric in metrics:
            scores = variant.select_scores(metric)
            if len(scores) == 1 and (estimate := average_estimates(scores)).lower_bound is not None:
                row[format_metric_name(metric)] = estimate
    if any(isinstance(cell, Estimate) for row in rows for cell in row.values()):
        caption += " Brackets hold 95% intervals."
    return Table(spec.name, caption, rows, None, _list_untrained_columns([study], rows))


def build_comparison_table(comparisons: list[Comparison], display_names: DisplayNames) -> Table:
    """Return a table with a row for each comparison of a method with its baseline.

    A row has the score difference, its confidence interval and the Holm-adjusted p-value.
    """
    rows = [
        {
            "dataset": display_names.make_cell(comparison.dataset),
            "method": display_names.make_cell(comparison.challenger),
            "against": display_names.make_cell(comparison.baseline),
            "with": display_names.make_cell(comparison.context),
            "metric": format_metric_name(comparison.metric),
            "difference": _get_reported_estimate(comparison),
            "over": "; ".join(
                filter(
                    None,
                    (
                        describe_sample_size(comparison),
                        describe_failures(comparison, display_names),
                    ),
                )
            ),
            "p (Holm)": comparison.adjusted_p_value,
            "also differ": describe_other_differences(comparison.other_differences),
            "advice": format_advice(comparison),
        }
        for comparison in comparisons
    ]
    shared = _find_constant_columns(rows, "dataset", "metric", "over")
    caption = _format_comparison_caption(comparisons, shared, display_names)
    hidden_columns = [*shared, "also differ", "advice"]
    return Table(
        "comparisons", caption, rows, "difference", hidden_columns, keeps_empty_columns=True
    )


def _list_untrained_columns(studies: list[Study], rows: list[Row]) -> list[str]:
    """Return the columns of scores before training if all of those networks had random weights."""
    if not all(variant.starts_untrained for study in studies for variant in study.variants):
        return []
    return [column for row in rows for column in row if column.endswith(_INITIAL_SUFFIX)]


def _get_reported_estimate(comparison: Comparison) -> Estimate | None:
    """Return the difference, without an interval if it favors a method that failed more often."""
    if not comparison.difference:
        return None
    estimate = comparison.difference.estimate
    return Estimate(estimate.mean) if comparison.favors_failed_method else estimate


def _find_constant_columns(rows: list[Row], *columns: str) -> Row:
    """Return {column: value} for those of `columns` that have the same value in all `rows`."""
    return {
        column: rows[0][column]
        for column in columns
        if rows
        and rows[0].get(column) is not None
        and all(row.get(column) == rows[0][column] for row in rows)
    }


def _format_comparison_caption(
    comparisons: list[Comparison], shared: Row, display_names: DisplayNames
) -> str:
    """Return the caption of the table of score differences between methods.

    `shared` has the values of the columns that are equal in all rows, such as the data set. The
    table hides those columns, so the caption states their values.
    """
    scope = "".join(
        f" {preposition} {getattr(shared[column], 'display_name', shared[column])}"
        for column, preposition in (("metric", "in"), ("dataset", "on"), ("over", "over"))
        if shared.get(column)
    )
    unit = ", in points" if all(comparison.metric.is_percent for comparison in comparisons) else ""
    sentences = [f"Each method minus its baseline,{scope}: mean [95% interval]{unit}."]
    differences = [comparison.difference for comparison in comparisons if comparison.difference]
    if any(item.variance and len(item.repeat_differences) > 1 for item in differences):
        sentences.append("Intervals are from a two-way random-effects model (Satterthwaite's t).")
    sentences.append("A difference is clear if p is below 0.05.")
    if len(comparisons) > 1:
        sentences.append("Holm's method corrects p for the number of comparisons.")
    if any(comparison.favors_failed_method for comparison in comparisons):
        sentences.append("A difference in favor of a method that failed more often is not tested.")
    if any(comparison.is_untuned for comparison in comparisons):
        sentences.append("The methods were not tuned.")
    sentences += dict.fromkeys(
        f"{display_names(comparison.challenger)} and {display_names(comparison.baseline)} "
        f"also differ in: {describe_other_differences(comparison.other_differences)}."
        for comparison in comparisons
        if any(None not in values for values in comparison.other_differences.values())
    )
    return " ".join(sentences)


def _format_score_caption(title: str, rows: list[Row], metrics: list[Metric]) -> str:
    scores = [cell for row in rows for cell in row.values() if isinstance(cell, Score)]
    metrics_by_name = {format_metric_name(metric): metric for metric in metrics}
    minimized = [name for name, m in metrics_by_name.items() if m.spec.is_minimized]
    unitless = [name for name, metric in metrics_by_name.items() if not metric.is_percent]
    has_percent = len(unitless) < len(metrics_by_name)
    if has_percent:
        title += ", in percent"
    if any(score.standard_deviation is not None for score in scores):
        title += f": mean \N{PLUS-MINUS SIGN} standard deviation over {_describe_repeats(rows)}"
    sentences = [f"{title}."]
    if any(score.is_best for score in scores):
        sentences.append("Bold marks the best mean, whether or not its lead is clear.")
    if has_percent and unitless:
        sentences.append(f"Not in percent: {', '.join(unitless)}.")
    if minimized:
        sentences.append(f"Lower is better for {' and '.join(minimized)}.")
    sentences += describe_unmeasurable_cells(rows)
    if _BEST_EPOCH_ERROR_COLUMN in rows[0]:
        sentences.append(_EPOCH_NOTE)
    return " ".join(sentences)


def _describe_repeats(rows: list[Row]) -> str:
    """Return the number of runs that each score in the table `rows` averages, such as `5 seeds`.

    If the number differs between rows, return only the unit, such as `seeds`.
    """
    if counts := _find_constant_columns(rows, *_REPEAT_COUNT_COLUMNS):
        return " or ".join(format_count(n, unit.removesuffix("s")) for unit, n in counts.items())
    return " or ".join(unit for unit in _REPEAT_COUNT_COLUMNS if any(row[unit] for row in rows))


def _select_metrics(study: Study, config: ComparisonConfig) -> list[Metric]:
    """Return the metrics to show as columns of a score table.

    The evaluation protocol's default columns come first, then the metrics that `config` requests.
    """
    declared = study.result_spec.select_column_metrics(study.metrics)
    return list(dict.fromkeys(declared + config.select_metrics(study.metrics)))


def _build_score_rows(study: Study, config: ComparisonConfig) -> list[Row]:
    display_names, metrics = config.display_names, _select_metrics(study, config)
    label_columns = study.result_spec.label_columns
    rows = []
    for variant in study.variants:
        label = variant.format_label_without(*label_columns) if label_columns else variant.label
        row: Row = {
            "dataset": display_names.make_cell(study.dataset),
            "method": display_names.make_cell(label),
            **{column: variant.scores[column].iloc[0] for column in label_columns},
        }
        rows.append(row | _build_score_cells(study, variant, metrics))
    ranked_rows = [
        row for row, item in zip(rows, study.variants, strict=True) if can_rank(study, item)
    ]
    for metric in metrics:
        mark_best_scores(ranked_rows, format_metric_name(metric), metric.spec)
    mark_best_scores(ranked_rows, _BEST_EPOCH_ERROR_COLUMN, TRAINING.get_metric("val_error").spec)
    return rows


def _build_score_cells(study: Study, variant: Variant, metrics: list[Metric]) -> Row:
    headline = study.main_metric
    headline_scores = variant.select_scores(headline)
    repeat_count = len(compute_repeat_means(headline_scores))
    cells: Row = dict.fromkeys(_REPEAT_COUNT_COLUMNS)
    if get_repeat_unit(headline_scores, study.has_epochs) == "seed":
        cells["seeds"] = repeat_count
    elif "split" in headline_scores or repeat_count > 1:
        cells["folds" if headline.spec.resampling_unit == "fold" else "splits"] = repeat_count
    cells["failed"] = variant.failures.count or None
    for metric in metrics:
        column = format_metric_name(metric)
        if study.has_epochs and metric != headline:
            initial_scores = variant.select_scores(metric, epoch=0)
            cells[column + _INITIAL_SUFFIX] = _aggregate_score(initial_scores)
        cells[column] = _aggregate_score(variant.select_scores(metric))
        if cells[column] and not variant.has_final_scores(metric):
            cells[column] = Score(nan)
        if study.has_epochs and metric.key == study.result_spec.main_key:
            cells[_BEST_EPOCH_ERROR_COLUMN] = _aggregate_score(select_best_epochs(variant, metric))
    return cells


def _aggregate_score(rows: pd.DataFrame) -> Score | None:
    return Score.from_values(compute_repeat_means(rows))
