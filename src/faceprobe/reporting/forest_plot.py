"""Forest plots, which show score differences between methods with their confidence intervals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from faceprobe.reporting.charts import BaseChart
from faceprobe.reporting.comparisons import Comparison
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.runs.metric_specs import Metric

_MAX_ROWS_PER_FIGURE, _LABEL_WIDTH, _MAX_REPEAT_MARKERS = 40, 44, 30
_CAPTION = (
    "Each difference with its 95% interval. A filled square is a clear difference; the small dots "
    "are single seeds or splits."
)
_DIRECTION_HINTS = {None: "", "minimize": "; left is better", "maximize": "; right is better"}


@dataclass(frozen=True)
class ForestPlot(BaseChart):
    """A chart with a row for each comparison of two methods: the score difference and its interval.

    The rows are grouped into one subplot for each combination of data set and metric.
    """

    comparisons: Sequence[Comparison]
    display_names: DisplayNames

    def _draw(self) -> Figure:
        groups = defaultdict(list)
        for comparison in self.comparisons:
            groups[comparison.dataset, comparison.metric].append(comparison)
        labels = {key: list(map(self._format_label, group)) for key, group in groups.items()}
        heights = list(map(_compute_panel_height, labels.values()))
        figure = Figure((6.5, sum(heights) + 0.8 * len(groups)), layout="constrained")
        panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
        for axes, ((dataset, metric), group) in zip(panels, groups.items(), strict=True):
            for row_index, comparison in enumerate(group):
                _draw_row(axes, row_index, comparison)
            axes.axvline(0, color="black", linewidth=0.8)
            axes.set_yticks(range(len(group)), labels[dataset, metric])
            axes.set(
                title=self.display_names(dataset),
                xlabel=_format_axis_label(metric),
                ylim=(len(group) - 0.4, -0.6),
            )
            axes.grid(visible=False, axis="y")
            axes.tick_params(axis="y", length=0)
            axes.spines["left"].set_visible(False)
        return figure

    def _format_label(self, comparison: Comparison) -> str:
        label = " vs ".join(map(self.display_names, (comparison.challenger, comparison.baseline)))
        if comparison.context:
            label += f" ({self.display_names(comparison.context)})"
        return fill(label, _LABEL_WIDTH, break_on_hyphens=False)


def build_forest_plots(
    comparisons: list[Comparison], display_names: DisplayNames
) -> list[ForestPlot]:
    """Return forest plots of the score differences in `comparisons`, with at most 40 rows per plot.

    Comparisons that have no confidence interval, or that favor a failed method, are omitted.
    """
    with_interval = [
        comparison
        for comparison in comparisons
        if comparison.difference
        and comparison.difference.estimate.lower_bound is not None
        and not comparison.favors_failed_method
    ]
    pages = batched(with_interval, _MAX_ROWS_PER_FIGURE, strict=False)
    return [
        ForestPlot("forest" if number == 1 else f"forest_{number}", _CAPTION, page, display_names)
        for number, page in enumerate(pages, 1)
    ]


def _compute_panel_height(labels: list[str]) -> float:
    """Return the height in inches of a subplot that has a row for each tick label in `labels`."""
    max_line_count = max(label.count("\n") + 1 for label in labels)
    return len(labels) * (0.14 + 0.14 * max_line_count) + 0.3


def _draw_row(axes: Axes, y: int, comparison: Comparison) -> None:
    assert comparison.difference
    estimate, repeats = comparison.difference.estimate, comparison.difference.repeat_differences
    if 1 < len(repeats) <= _MAX_REPEAT_MARKERS:
        axes.plot(repeats, [y + 0.25] * len(repeats), ".", color="#777777", ms=3.5, alpha=0.7)
    bounds = [estimate.lower_bound or 0, estimate.upper_bound or 0]
    axes.plot(bounds, [y, y], "-|", color="black", linewidth=1.2, ms=5)
    fill_color = "black" if comparison.is_significant else "white"
    axes.plot(estimate.mean, y, "s", color="black", markerfacecolor=fill_color, ms=6)


def _format_axis_label(metric: Metric) -> str:
    unit = " (points)" if metric.is_percent else ""
    hint = _DIRECTION_HINTS[metric.spec.direction]
    return f"difference in {format_metric_name(metric)}{unit}{hint}"
