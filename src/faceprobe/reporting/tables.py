"""Result tables and their export to CSV, Markdown and LaTeX, with special characters escaped."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from faceprobe.reporting.labels import NameCell
from faceprobe.reporting.markup import escape_latex, escape_markdown
from faceprobe.reporting.statistics import Estimate
from faceprobe.runs.metric_specs import MetricSpec
from faceprobe.runs.results import Row, write_csv
from faceprobe.storage.atomic import write_text

_NOT_MEASURABLE = "n/a"


@dataclass(frozen=True)
class Score:
    """A table cell with the mean of a metric over several seeds or data splits.

    Attributes:
        mean: The mean, or NaN if the metric is not measurable.
        standard_deviation: The standard deviation over the seeds or splits. None if there is only
            one.
        is_best: Whether this is the best mean of its column on its data set, and is shown in bold.
        decimal_count: The number of decimals to display.
    """

    mean: float
    standard_deviation: float | None = None
    is_best: bool = False
    decimal_count: int = 2

    @classmethod
    def from_values(cls, values: pd.Series) -> Score | None:
        """Return the mean and the standard deviation of `values`, or None if there are none."""
        if values.empty:
            return None
        return cls(values.mean(), values.std() if values.count() > 1 else None)


class Heading(NamedTuple):
    """A column's heading in LaTeX and HTML: its `label`, below a `group` that spans columns."""

    label: str
    group: str = ""


class FormattedCell(NamedTuple):
    """A table cell's text before Markdown, LaTeX or HTML escaping. `is_best` makes it bold."""

    text: str
    is_best: bool = False


@dataclass(frozen=True)
class Table:
    """A table that can be printed, shown in the HTML report, or saved as CSV, Markdown and LaTeX.

    Attributes:
        name: The filename of the saved table, without the extension.
        caption: The explanatory text shown with the table.
        rows: One dict per row, from column name to cell. A cell is a string, a number, a
            `NameCell`, a `Score`, an `Estimate`, or None for an empty cell.
        signed_column: The name of the column whose `Estimate` cells are shown with an explicit + or
            - sign, or None if there is no such column.
        hidden_columns: The names of the columns that are written only to the CSV file.
        headings: The headings that replace column names in LaTeX and HTML, by column name.
        empty_cell_text: The text that is displayed for an empty cell.
        max_printed_row_count: The number of rows that the command line prints. None prints all.
        keeps_empty_columns: Whether the CSV file also has the columns without any value.
    """

    name: str
    caption: str
    rows: list[Row]
    signed_column: str | None = None
    hidden_columns: Collection[str] = ()
    headings: Mapping[str, Heading] = field(default_factory=dict)
    empty_cell_text: str = ""
    max_printed_row_count: int | None = 60
    keeps_empty_columns: bool = False

    @property
    def columns(self) -> list[str]:
        """The names of the displayed columns: those that are neither empty nor hidden."""
        return [name for name in self._list_nonempty_columns() if name not in self.hidden_columns]

    def get_heading(self, column: str) -> Heading:
        """Return the heading of `column` in LaTeX and HTML: by default, its capitalized name."""
        return self.headings.get(column, Heading(capitalize_heading(column)))

    def list_heading_groups(self) -> list[tuple[str, int]]:
        """Return (group, column count) for each run of columns, or [] if no column has a group."""
        groups = [self.get_heading(column).group for column in self.columns]
        return [(group, len(list(run))) for group, run in groupby(groups)] if any(groups) else []

    def is_numeric(self, column: str) -> bool:
        """Return whether `column` has only numbers and empty cells, and so is right-aligned."""
        return not any(isinstance(row.get(column), str | NameCell) for row in self.rows)

    def format_cells(self) -> list[list[FormattedCell]]:
        """Return the display text of each cell, as one list per row, ordered as `self.columns`."""
        columns, empty_cell = self.columns, FormattedCell(self.empty_cell_text)
        return [
            [
                empty_cell
                if row.get(name) is None
                else _format_cell(row[name], name == self.signed_column)
                for name in columns
            ]
            for row in self.rows
        ]

    def save(self, directory: Path) -> None:
        """Write the table into `directory` as a .csv, a .md and a .tex file."""
        write_csv(directory / f"{self.name}.csv", self._to_dataframe())
        write_text(directory / f"{self.name}.md", self.to_markdown())
        write_text(directory / f"{self.name}.tex", self.to_latex())

    def to_markdown(self) -> str:
        """Return the table as Markdown. The caption is appended if there are `hidden_columns`."""
        header = [FormattedCell(name) for name in self.columns]
        lines = [
            f"| {' | '.join(map(_format_markdown_cell, cells))} |"
            for cells in (header, *self.format_cells())
        ]
        alignments = ("---:" if self.is_numeric(column) else "---" for column in self.columns)
        lines.insert(1, f"|{'|'.join(alignments)}|")
        if self.hidden_columns:
            lines += ["", _format_markdown_cell(FormattedCell(self.caption))]
        return "\n".join(lines) + "\n"

    def to_latex(self) -> str:
        """Return LaTeX source for the table and its caption, to be included with `\\input`.

        The document must load the booktabs package. If it also loads graphicx, a table that is
        wider than the line is scaled down to fit.
        """
        # Below a centered heading that is wider than they are, numbers are centered too.
        number_alignment = "c" if self.list_heading_groups() else "r"
        alignments = "".join(number_alignment if self.is_numeric(c) else "l" for c in self.columns)
        columns = zip(*self.format_cells(), strict=True)
        rows = zip(*map(_format_latex_column, columns, alignments, strict=True), strict=True)
        lines = [
            r"\par\smallskip{\noindent\footnotesize\setlength{\tabcolsep}{5pt}"
            r"\providecommand{\resizebox}[3]{#3}%",
            r"\hspace*{\fill}\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            *self._iter_latex_header_lines(),
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}\hspace*{\fill}",
            rf"\par\smallskip\noindent {escape_latex(self.caption)}\par}}",
        ]
        return "\n".join(lines) + "\n"

    def _iter_latex_header_lines(self) -> Iterator[str]:
        cells, rules, end = [], [], 0
        for group, column_count in self.list_heading_groups():
            start, end = end + 1, end + column_count
            cells.append(rf"\multicolumn{{{column_count}}}{{c}}{{{escape_latex(group)}}}")
            rules += [rf"\cmidrule(lr){{{start}-{end}}}"] if group else []
        if cells:
            yield " & ".join(cells) + r" \\"
            yield "".join(rules)
        labels = (self.get_heading(column).label for column in self.columns)
        yield " & ".join(map(escape_latex, labels)) + r" \\"

    def _list_nonempty_columns(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) not in (None, "") for row in self.rows)]

    def _to_dataframe(self) -> pd.DataFrame:
        columns = list(self.rows[0]) if self.keeps_empty_columns else self._list_nonempty_columns()
        tables = [
            pd.DataFrame(
                [_flatten_cell(column, row.get(column)) for row in self.rows], dtype=object
            )
            for column in columns
        ]
        return pd.concat(tables, axis=1)


def capitalize_heading(text: str) -> str:
    """Return `text` with a capital first letter, unless it starts like `mAP` or `head.margin`."""
    return text[0].upper() + text[1:] if re.match(r"(?!\w+\.\w)[a-z]{2}", text) else text


def describe_unmeasurable_cells(rows: Sequence[Row]) -> list[str]:
    """Return the caption's sentence that explains `n/a`, if any cell of `rows` shows it."""
    has_any = any(_is_unmeasurable(cell) for row in rows for cell in row.values())
    return [f"{_NOT_MEASURABLE}: not measurable on these data."] if has_any else []


def hide_unmeasurable_columns(table: Table) -> Table:
    """Return `table` with its all-`n/a` columns hidden, and any `n/a` explained in its caption."""
    hidden = [
        name for name in table.columns if all(_is_unmeasurable(row.get(name)) for row in table.rows)
    ]
    shown_rows = [{name: row[name] for name in row if name not in hidden} for row in table.rows]
    sentences = [table.caption, *describe_unmeasurable_cells(shown_rows)]
    if hidden:
        sentences.append(f"Not measurable on these data: {', '.join(hidden)}.")
    return replace(
        table, caption=" ".join(sentences), hidden_columns=[*table.hidden_columns, *hidden]
    )


def mark_best_scores(rows: Sequence[Row], column: str, spec: MetricSpec) -> None:
    """Set `is_best`, in place, on the scores in `column` of `rows` that have the best mean.

    Means are compared as they are displayed. No score is marked if the metric's `spec` has no
    direction, or if all means are equal.
    """
    scored_rows = [row for row in rows if row.get(column) and not _is_unmeasurable(row[column])]
    means = [round(row[column].mean, row[column].decimal_count) for row in scored_rows]
    if spec.direction and len(set(means)) > 1:
        best_mean = spec.select_best(means)
        for row, mean in zip(scored_rows, means, strict=True):
            if mean == best_mean:
                row[column] = replace(row[column], is_best=True)


def _is_unmeasurable(cell: Any) -> bool:
    return isinstance(cell, Score | Estimate) and isnan(cell.mean)


def _flatten_cell(column: str, cell: Any) -> Row:
    """Convert one table cell to a dict from CSV column name to value.

    A mean with a standard deviation or a confidence interval becomes several columns, such as
    `COLUMN`, `COLUMN low` and `COLUMN high`. A `NameCell` becomes its `raw_name`.
    """
    match cell:
        case Score(mean, None) | Estimate(mean, None):
            return {column: mean}
        case Score(mean, deviation):
            return {column: mean, f"{column} deviation": deviation}
        case Estimate(mean, lower, upper):
            return {column: mean, f"{column} low": lower, f"{column} high": upper}
    return {column: cell.raw_name if isinstance(cell, NameCell) else cell}


def _format_cell(cell: Any, is_signed: bool) -> FormattedCell:
    if _is_unmeasurable(cell):
        return FormattedCell(_NOT_MEASURABLE)
    if isinstance(cell, Score):
        text = f"{cell.mean:.{cell.decimal_count}f}"
        if cell.standard_deviation is not None:
            text += f" \N{PLUS-MINUS SIGN} {cell.standard_deviation:.{cell.decimal_count}f}"
        return FormattedCell(text, cell.is_best)
    if isinstance(cell, Estimate):
        format_spec = "+z.2f" if is_signed else ".2f"
        text = f"{cell.mean:{format_spec}}"
        if cell.lower_bound is not None:
            text += f" [{cell.lower_bound:{format_spec}}, {cell.upper_bound:{format_spec}}]"
        return FormattedCell(text)
    if isinstance(cell, float):
        return FormattedCell("<0.001" if 0 < cell < 0.0005 else f"{cell:.3f}")
    text = cell.display_name if isinstance(cell, NameCell) else str(cell)
    return FormattedCell(re.sub(r"[\x00-\x1f\x7f]", " ", text))


def _format_markdown_cell(cell: FormattedCell) -> str:
    escaped = escape_markdown(cell.text)
    return f"**{escaped}**" if cell.is_best else escaped


def _format_latex_column(cells: Sequence[FormattedCell], alignment: str) -> list[str]:
    """Format a column's `cells`, padded so that numbers line up at their decimal points."""
    sources = [_format_latex_cell(cell, is_numeric=alignment != "l") for cell in cells]
    if alignment != "l" and any(r"\pm" in text for text in sources):
        sources = [text + r"\phantom{${}\pm 0.00$}" * (r"\pm" not in text) for text in sources]
    if alignment == "c":
        widths = [len(cell.text.partition(".")[0]) for cell in cells]
        paddings = (r"\phantom{0}" * (max(widths) - width) for width in widths)
        sources = [padding + text for padding, text in zip(paddings, sources, strict=True)]
    return sources


def _format_latex_cell(cell: FormattedCell, is_numeric: bool) -> str:
    if not (is_numeric and re.search(r"\d", cell.text)):
        return escape_latex(cell.text)
    number = cell.text.replace(" [", r"\;[").replace("\N{PLUS-MINUS SIGN}", r"\pm")
    return rf"{{\boldmath${number}$}}" if cell.is_best else f"${number}$"
