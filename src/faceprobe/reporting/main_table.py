"""Builds a paper's main table: methods by benchmarks, with an average and each model's cost."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import compress

import pandas as pd

from faceprobe.errors import format_suggestion, require
from faceprobe.reporting.compared_methods import ComparedMethod
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.cost_columns import COST_COLUMNS, CostColumn, find_common_hardware
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.missing_runs import describe_missing_runs
from faceprobe.reporting.score_columns import ScoreColumn, list_score_columns, select_score_columns
from faceprobe.reporting.tables import (
    Heading,
    Score,
    Table,
    capitalize_heading,
    describe_unmeasurable_cells,
    mark_best_scores,
)
from faceprobe.runs.metric_specs import Metric
from faceprobe.runs.results import Row

MAIN_TABLE_NAME = "main"


@dataclass(frozen=True)
class _AverageColumn:
    """The mean of the score `columns`, which all have the same unit and direction."""

    columns: tuple[ScoreColumn, ...]

    @property
    def metric(self) -> Metric:
        return self.columns[0].metric

    @property
    def is_defined(self) -> bool:
        specs = [column.metric.spec for column in self.columns]
        return len(specs) > 1 and len({(spec.unit, spec.direction) for spec in specs}) == 1

    def can_rank(self, method: ComparedMethod) -> bool:
        return all(column.can_rank(method) for column in self.columns)

    def compute_seed_means(self, method: ComparedMethod) -> pd.Series:
        """Return each seed's average, or nothing if `method` lacks a column's score.

        If the columns have different seeds, the result is one value: the mean of their means.
        """
        first, *others = means = [column.compute_seed_means(method) for column in self.columns]
        if any(values.empty for values in means):
            return pd.Series(dtype=float)
        if not all(first.index.equals(values.index) for values in others):
            means = [pd.Series(values.mean()) for values in means]
        return pd.concat(means, axis=1).mean(axis=1, skipna=False)


type _Column = ScoreColumn | _AverageColumn | CostColumn


def build_main_table(methods: list[ComparedMethod], config: ComparisonConfig) -> Table | None:
    """Return the table of `methods` by their scores and their cost.

    `config.columns` and `config.rows` select and order them. Without `config.columns`, the result
    is None if there is only one column, which a protocol's own table shows already.

    Raises:
        UserError: If an item of `config.columns` or `config.rows` matches nothing.
    """
    methods = _select_methods(methods, config) if config.rows else methods
    display_names, available = config.display_names, list_score_columns(methods)
    if config.columns:
        columns = _select_columns(available, methods, config)
    else:
        columns = _list_default_columns(available, methods)
        if len(columns) < 2 and not config.rows:
            return None

    rows: list[Row] = [
        {"method": display_names.make_cell(method.label), "name": display_names(method.label)}
        for method in methods
    ]
    headings = _build_headings(columns, display_names)
    seed_counts: list[set[int]] = [set() for _ in methods]
    for column, name in zip(columns, headings, strict=True):
        if isinstance(column, CostColumn):
            for row, cell in zip(rows, column.build_cells(methods), strict=True):
                row[name] = cell
            continue
        for row, method, counts in zip(rows, methods, seed_counts, strict=True):
            row[name] = Score.from_values(values := column.compute_seed_means(method))
            counts.update([len(values)] if isinstance(column, ScoreColumn) and len(values) else [])
        ranked_rows = list(compress(rows, map(column.can_rank, methods)))
        mark_best_scores(ranked_rows, name, column.metric.spec)
    for row, counts in zip(rows, seed_counts, strict=True):
        row["seeds"] = _format_count_range(counts)

    repeated_counts = {row["seeds"] for row in rows} - {"1", ""}
    hidden_columns = ["name"] if len(repeated_counts) > 1 else ["name", "seeds"]
    caption = _format_caption(columns, rows, repeated_counts, find_common_hardware(methods))
    studies = dict.fromkeys(column.study for column in columns if isinstance(column, ScoreColumn))
    sentences = [
        *_describe_subgroup_sizes(columns, display_names),
        *describe_missing_runs(list(studies), display_names),
    ]
    caption = " ".join([caption, *sentences])
    return Table(MAIN_TABLE_NAME, caption, rows, None, hidden_columns, headings, "\N{EN DASH}")


def _select_methods(
    methods: list[ComparedMethod], config: ComparisonConfig
) -> list[ComparedMethod]:
    selected = []
    for selector in config.rows:
        matches = [method for method in methods if method.matches(selector, config.display_names)]
        require(
            matches,
            f"rows={selector} matches none of the evaluated methods: "
            f"{'; '.join(method.label for method in methods) or 'there are none'}.",
        )
        selected += matches
    return list(dict.fromkeys(selected))


def _list_default_columns(
    available: list[ScoreColumn], methods: list[ComparedMethod]
) -> list[_Column]:
    """Return each benchmark's main metrics, their average, the subgroups, and the costs."""
    main = [column for column in available if column.is_headline]
    average = _AverageColumn(tuple(column for column in main if not column.subset))
    return [
        *average.columns,
        *([average] if average.is_defined else []),
        *(column for column in main if column.is_subgroup),
        *(column for column in COST_COLUMNS.values() if any(column.build_cells(methods))),
    ]


def _select_columns(
    available: list[ScoreColumn], methods: list[ComparedMethod], config: ComparisonConfig
) -> list[_Column]:
    columns: list[_Column] = []
    for selector in dict.fromkeys(config.columns):
        if cost := COST_COLUMNS.get(selector.casefold()):
            require(
                any(cost.build_cells(methods)),
                f"columns={selector} was measured by none of these jobs. `faceprobe verify` and "
                "`faceprobe identify` measure it.",
            )
            columns.append(cost)
        elif selector.casefold() == "average":
            scores = dict.fromkeys(item for item in columns if isinstance(item, ScoreColumn))
            columns.append(average := _AverageColumn(tuple(scores)))
            require(
                average.is_defined,
                "In columns, average is the mean of the scores before it. It needs at least two, "
                f"with one unit and direction, but they are: [{', '.join(c.key for c in scores)}].",
            )
        else:
            matches = select_score_columns(available, selector, config.display_names)
            require(matches, _describe_unknown_column(selector, available))
            columns += matches
    return list(dict.fromkeys(columns))


def _describe_unknown_column(selector: str, available: list[ScoreColumn]) -> str:
    datasets = dict.fromkeys(column.study.dataset for column in available)
    names = [*datasets, "average", *COST_COLUMNS]
    dataset = selector.partition("/")[0]
    if scores := [column for column in available if column.study.dataset == dataset]:
        terms = (
            *(column.metric.name for column in scores if column.metric.spec.direction),
            *(column.subset for column in scores if column.subset),
        )
        advice = f"After {dataset}/, write any of: {', '.join(dict.fromkeys(terms))}."
    else:
        advice = f"The columns are: {', '.join(names)}.{format_suggestion(selector, names)}"
    return f"columns={selector} matches no score in these runs. {advice}"


def _build_headings(columns: list[_Column], display_names: DisplayNames) -> dict[str, Heading]:
    """Return each column's heading, by a distinct name for the CSV file and the console."""
    scores = [column for column in columns if isinstance(column, ScoreColumn)]
    counts = Counter(column.format_heading(display_names) for column in scores)
    has_one_metric = _find_only_metric_name(scores) is not None
    headings = {}
    for column in columns:
        if not isinstance(column, ScoreColumn):
            heading = Heading(column.heading if isinstance(column, CostColumn) else "Average")
            headings[heading.label] = heading
            continue
        label, group = heading = column.format_heading(display_names)
        if counts[heading] > 1:
            group += f" ({column.study.result_spec.name} {column.study.dataset})"
        headings[f"{group}: {label}"] = Heading(group) if has_one_metric else Heading(label, group)
    return headings


def _find_only_metric_name(scores: list[ScoreColumn]) -> str | None:
    """Return the name of the metric if all `scores` are overall scores of the same one."""
    names = {format_metric_name(column.metric) for column in scores}
    return min(names) if len(names) == 1 and not any(column.subset for column in scores) else None


def _describe_subgroup_sizes(columns: list[_Column], display_names: DisplayNames) -> list[str]:
    """Return a sentence for each data set with the sample counts of its subgroups in `columns`."""
    sizes = defaultdict[str, dict[str, None]](dict)
    for column in columns:
        if isinstance(column, ScoreColumn) and column.is_subgroup:
            name = column.format_heading(display_names).label
            sizes[column.study.dataset][f"{name} {column.count_subset_samples():,}"] = None
    return [
        f"Samples in {display_names(dataset)}: {'; '.join(items)}."
        for dataset, items in sizes.items()
    ]


def _format_count_range(counts: set[int]) -> str:
    return " to ".join(dict.fromkeys(str(select(counts)) for select in (min, max) if counts))


def _format_caption(
    columns: list[_Column], rows: list[Row], seed_counts: set[str], hardware: str | None
) -> str:
    scores = [column for column in columns if isinstance(column, ScoreColumn)]
    cells = [cell for row in rows for cell in row.values() if isinstance(cell, Score)]
    metrics = {format_metric_name(column.metric): column.metric for column in scores}
    unitless = [name for name, metric in metrics.items() if not metric.is_percent]
    minimized = [name for name, metric in metrics.items() if metric.spec.is_minimized]

    summary = capitalize_heading(_find_only_metric_name(scores) or "scores")
    if len(unitless) < len(metrics):
        summary += " in percent" + (f", except {' and '.join(unitless)}" if unitless else "")
    if seed_counts:
        count = f"{min(seed_counts)} " if len(seed_counts) == 1 else ""
        summary += f": mean \N{PLUS-MINUS SIGN} standard deviation over {count}seeds"
    sentences = [f"{summary}."] if scores else []
    if any(cell.is_best for cell in cells):
        sentences.append("The best score of each column is in bold.")
    if minimized:
        sentences.append(f"Lower is better for {' and '.join(minimized)}.")
    for column in columns:
        if isinstance(column, _AverageColumn) and len(column.columns) < len(scores):
            sentences.append(f"The average is over the first {len(column.columns)} scores.")
    sentences += describe_unmeasurable_cells(rows)
    notes = (column.note for column in columns if isinstance(column, CostColumn))
    return " ".join([*sentences, *(note.format(hardware=hardware) for note in notes if note)])
