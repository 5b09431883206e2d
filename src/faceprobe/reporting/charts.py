"""Multi-panel matplotlib line charts with a uniform style, rendered without using pyplot."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from faceprobe.storage.atomic import write_atomically

# The Okabe-Ito palette, which color-blind readers can distinguish.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Line styles and markers change with the color, so that lines also differ in grayscale.
_LINE_STYLES = ("-", "--", ":", "-.", (0, (5, 1.5, 1, 1.5, 1, 1.5)))
_MARKERS = "os^Dv<P>X"
_MAX_MARKERS_PER_LINE = 13
_MARKER_DISTANCE = 0.12  # As a fraction of a subplot's diagonal.
_MAX_PANELS_PER_ROW = 3
_MAX_TICK_LABELS = 18
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_ERROR_BAND_NOTE = "mean over runs, with a band of one standard error"
_RC_PARAMS: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers require embedded TrueType fonts.
    "text.parse_math": False,  # A $ in a name must not start math mode.
}


@dataclass(frozen=True)
class Line:
    """The data of one curve in a line chart.

    Attributes:
        label: The curve's legend entry, or "" for no entry. Curves with equal labels get the same
            color, line style and marker.
        x: The (N,) x coordinates.
        y: The (N,) y coordinates.
        band: The (N,) lower and (N,) upper y limits of a shaded error band, or None for no band.
        circled_index: The index of a point to mark with a circle, or None.
    """

    label: str
    x: Any
    y: Any
    band: tuple[Any, Any] | None = None
    circled_index: int | None = None

    @classmethod
    def from_runs(cls, label: str, values: pd.DataFrame) -> Line:
        """Return the mean of several runs' curves, with a band of one standard error.

        `values` is indexed by x and has a column for each run. A single run gives no band.
        """
        mean, error = values.mean(axis=1), values.sem(axis=1).fillna(0)
        band = (mean - error, mean + error) if values.shape[1] > 1 else None
        return cls(label, values.index, mean, band)


@dataclass(frozen=True)
class Panel:
    """One subplot of a line chart: its title, its axis labels and its curves.

    Attributes:
        y_label: The y axis label. If it contains "%", the axis is limited to the range 0 to 100.
        axes_options: Keyword arguments for matplotlib's `Axes.set`, such as `xlim`.
        x_tick_labels: For a categorical x axis, the labels of the ticks at x = 0, 1, 2 and so on.
            Empty for a numeric axis.
        is_logarithmic: Whether the x axis is logarithmic.
    """

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    axes_options: dict[str, Any] = field(default_factory=dict)
    x_tick_labels: Sequence[str] = ()
    is_logarithmic: bool = False


@dataclass(frozen=True)
class BaseChart:
    """Base class of the charts. A subclass implements `_draw`, which `save` calls to render it.

    Attributes:
        name: The filename of the saved chart, without the extension.
        caption: The text shown below the chart in the HTML report.
    """

    name: str
    caption: str

    def save(self, directory: Path, formats: Sequence[str] = ("png", "pdf")) -> None:
        """Render the chart into `directory`, as one file for each extension in `formats`."""
        with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = self._draw()
            # Compute the layout once. Otherwise every savefig call would recompute it.
            ConstrainedLayoutEngine().execute(figure)
            figure.set_layout_engine(None)
            for extension in formats:
                path = directory / f"{self.name}.{extension}"
                with write_atomically(path, durable=False) as partial_path:
                    figure.savefig(partial_path, format=extension, dpi=170)

    def _draw(self) -> Figure:
        raise NotImplementedError


@dataclass(frozen=True)
class LineChart(BaseChart):
    """A figure with a grid of line-plot subplots (`panels`), and one shared legend below them."""

    panels: Sequence[Panel]

    @property
    def legend_title(self) -> str | None:
        """The explanation of the error bands, or None if no line has one."""
        has_band = any(line.band for panel in self.panels for line in panel.lines)
        return _ERROR_BAND_NOTE if has_band else None

    def _draw(self) -> Figure:
        labels = list(dict.fromkeys(line.label for panel in self.panels for line in panel.lines))
        styles = {label: _get_line_style(index) for index, label in enumerate(labels)}
        legend_labels = [label for label in labels if label]
        tick_labels = [label for panel in self.panels for label in panel.x_tick_labels]

        # All sizes are in inches.
        column_count = 2 if len(self.panels) == 4 else min(len(self.panels), _MAX_PANELS_PER_ROW)
        row_count = ceil(len(self.panels) / column_count)
        width = max(5.0, 3.4 * column_count)
        legend_entry_width = 0.85 + 0.07 * max(map(len, labels))
        legend_column_count = max(1, min(len(legend_labels), int(width / legend_entry_width)))
        legend_row_count = ceil(len(legend_labels) / legend_column_count) + bool(self.legend_title)
        row_height = 2.9 + 0.055 * max(map(len, tick_labels), default=0)
        height = row_height * row_count + 0.2 * legend_row_count

        figure = Figure((width, height), layout="constrained")
        handles: dict[str, Line2D] = {}
        for number, panel in enumerate(self.panels, 1):
            axes = figure.add_subplot(row_count, column_count, number)
            handles |= _draw_panel(axes, panel, styles)
        if legend_labels:
            figure.legend(
                [handles[label] for label in legend_labels],
                legend_labels,
                loc="outside lower center",
                ncols=legend_column_count,
                handlelength=3,
                title=self.legend_title,
                title_fontsize=8,
            )
        return figure


def _get_line_style(index: int) -> dict[str, Any]:
    choices = {"color": _COLORS, "linestyle": _LINE_STYLES, "marker": _MARKERS}
    return {key: values[index % len(values)] for key, values in choices.items()}


def _draw_panel(axes: Axes, panel: Panel, styles: dict[str, dict[str, Any]]) -> dict[str, Line2D]:
    """Draw `panel` on `axes`, and return the legend handle of each line by its label."""
    handles = {}
    for index, line in enumerate(panel.lines):
        style, point_count = styles[line.label], len(line.x)
        marker_spacing: Any = ceil(point_count / _MAX_MARKERS_PER_LINE) or 1
        if panel.is_logarithmic and marker_spacing > 1:
            # These are distances along the line. The offset keeps coinciding lines visible.
            marker_spacing = _MARKER_DISTANCE * index / len(panel.lines), _MARKER_DISTANCE
        (handles[line.label],) = axes.plot(
            line.x,
            line.y,
            **style,
            markevery=marker_spacing,
            markersize=3.5 if line.label else 0,
            linewidth=1.4 if point_count < 4000 else 0.4,
        )
        if (circled := line.circled_index) is not None:
            point = line.x[circled], line.y[circled]
            axes.plot(
                *point, "o", markersize=11, fillstyle="none", color=style["color"], clip_on=False
            )
        if line.band:
            axes.fill_between(line.x, *line.band, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label, **panel.axes_options)
    if "%" in panel.y_label:
        low, high = axes.get_ylim()
        # On a span below 2 points, a change of a few hundredths would look like a trend.
        span = min(max(high - low, 2), 100)
        bottom = min(max((low + high - span) / 2, 0), 100 - span)
        axes.set_ylim(bottom - span / 50, bottom + span + span / 50)
    if tick_labels := panel.x_tick_labels:
        step = ceil(len(tick_labels) / _MAX_TICK_LABELS)
        axes.set_xticks(range(0, len(tick_labels), step), tick_labels[::step], rotation=90, size=7)
    elif panel.is_logarithmic:
        _set_logarithmic_axis(axes)
    elif "xticks" not in panel.axes_options and all(
        np.array_equal(line.x, np.round(line.x)) for line in panel.lines
    ):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return handles


def _set_logarithmic_axis(axes: Axes) -> None:
    """Make the x axis logarithmic. Its tick labels are plain text, since math mode is disabled."""

    def format_tick(value: float, _: int) -> str:
        if value >= 1 or not spans_decades:
            return f"{value:g}"
        return "10" + str(round(np.log10(value))).translate(_SUPERSCRIPTS)

    spans_decades = axes.dataLim.xmax > 100 * axes.dataLim.xmin
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=[1] if spans_decades else [1, 2, 5], numticks=10))
    axes.xaxis.set_major_formatter(FuncFormatter(format_tick))
    axes.xaxis.set_minor_formatter(NullFormatter())
