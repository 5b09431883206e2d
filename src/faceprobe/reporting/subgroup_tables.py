"""Builds the tables of each method's scores by subgroup, and of the gaps between the subgroups."""

import pandas as pd

from faceprobe.reporting.labels import DisplayNames, NameCell, format_metric_name
from faceprobe.reporting.repeats import compute_seed_means
from faceprobe.reporting.statistics import average_estimates
from faceprobe.reporting.studies import Study, group_by_result_spec
from faceprobe.reporting.tables import Score, Table, hide_unmeasurable_columns
from faceprobe.runs.results import Row

SUBGROUP_TABLE_NAMES = r"\w+_subgroup(s|_summary)"  # A regular expression.


def build_subgroup_tables(studies: list[Study], display_names: DisplayNames) -> list[Table]:
    """Return two tables for each protocol in `studies` whose jobs scored subgroups.

    The first has a row for each method and subgroup, with confidence intervals. The second has a
    row for each method, with summaries of the main metric over the subgroups.
    """
    tables = []
    for group in group_by_result_spec(studies):
        if not (rows := _build_rows(group, display_names, is_summary=False)):
            continue
        summary_rows = _build_rows(group, display_names, is_summary=True)
        spec, metric = group[0].result_spec, group[0].main_metric
        hidden_columns, scope = [], ""
        if len({row["dataset"] for row in rows}) == 1:
            hidden_columns, scope = ["dataset"], f" on {rows[0]['dataset'].display_name}"
        unit = ", in percent" * metric.is_percent
        caption = f"{spec.title}{scope} by subgroup{unit}, with 95% intervals over the samples."
        summary_caption = (
            f"The {format_metric_name(metric)}{scope}, summarized over the subgroups. The skewed "
            "error ratio is the worst subgroup's error divided by the best one's."
        )
        if any(row["seeds"] > 1 for row in rows):
            caption += " Values and bounds are means over the seeds."
            summary_caption += " Mean \N{PLUS-MINUS SIGN} standard deviation over the seeds."
        else:
            hidden_columns.append("seeds")
        contents = {
            "subgroups": (caption, rows),
            "subgroup_summary": (summary_caption, summary_rows),
        }
        for suffix, (text, table_rows) in contents.items():
            table = Table(f"{spec.name}_{suffix}", text, table_rows, None, hidden_columns)
            tables.append(hide_unmeasurable_columns(table))
    return tables


def _build_rows(studies: list[Study], display_names: DisplayNames, is_summary: bool) -> list[Row]:
    rows, build_cells = [], _build_summary_cells if is_summary else _build_subgroup_cells
    for study in studies:
        for variant in study.variants:
            scores = variant.subset_scores
            # The `subset` of a summary is the column's name, and that of a subgroup COLUMN=VALUE.
            is_selected = scores.degradation.isna() & (
                (scores.subset == scores.subgroup) == is_summary
            )
            rows += [
                {
                    "dataset": display_names.make_cell(study.dataset),
                    "method": display_names.make_cell(variant.label),
                    "subgroup": NameCell(
                        subset, "=".join(map(display_names, subset.split("=", 1)))
                    ),
                    "seeds": len(compute_seed_means(subset_rows)),
                }
                | build_cells(study, subset_rows)
                for subset, subset_rows in scores[is_selected].groupby("subset", sort=False)
            ]
    return rows


def _build_subgroup_cells(study: Study, scores: pd.DataFrame) -> Row:
    cells: Row = {"samples": int(scores["count"].max())}
    for name, rows in scores.groupby("metric", sort=False):
        cells[format_metric_name(study.get_subset_metric(str(name)))] = average_estimates(rows)
    return cells


def _build_summary_cells(study: Study, scores: pd.DataFrame) -> Row:
    return {
        format_metric_name(study.get_subset_metric(str(name))): Score.from_values(
            compute_seed_means(rows)
        )
        for name, rows in scores.groupby("metric", sort=False)
    }
