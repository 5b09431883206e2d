"""Draws all methods' declared curves, such as the ROC, and their scores under degradations."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from faceprobe.data.degradation_levels import DEGRADATIONS
from faceprobe.evaluation.result_specs import BUILT_IN_RESULT_SPECS
from faceprobe.reporting.charts import Line, LineChart, Panel
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.repeats import SEED_COLUMNS
from faceprobe.reporting.studies import Study
from faceprobe.reporting.variants import Variant
from faceprobe.runs.metric_specs import CurveSpec
from faceprobe.runs.results import ROW_SETTINGS, read_csv

# Regular expressions for the names of this module's charts.
CURVE_CHART_NAMES = (
    *(Path(item.filename).stem for spec in BUILT_IN_RESULT_SPECS.values() for item in spec.curves),
    r"degradations_\w+",
)


def build_curve_charts(studies: list[Study]) -> Iterator[LineChart]:
    """Yield a chart for each curve that the specs of `studies` declare, such as the ROC.

    A chart has a subplot for each data set, and a line for each method.
    """
    curves, panels = {}, defaultdict(list)
    for study in studies:
        for curve in study.result_spec.curves:
            name = Path(curve.filename).stem
            curves[name] = curve
            lines = (_read_curve(variant, curve) for variant in study.variants)
            if stored_lines := [line for line in lines if line]:
                labels = study.dataset, curve.x_label, curve.y_label
                panel = Panel(*labels, stored_lines, is_logarithmic=curve.is_logarithmic)
                panels[name].append(panel)
    for name, chart_panels in panels.items():
        yield LineChart(name, curves[name].caption, chart_panels)


def build_degradation_charts(
    studies: list[Study], display_names: DisplayNames
) -> Iterator[LineChart]:
    """Yield a chart for each of `studies`: its main metric by each degradation's strength."""
    for study in studies:
        degradations = study.subset_scores.degradation.dropna().unique()
        panels = [_build_degradation_panel(study, name) for name in degradations]
        if not panels:
            continue
        # With one scale, the degradations can be compared with each other.
        values = pd.concat(line.y for panel in panels for line in panel.lines).dropna()
        for panel in panels if values.nunique() > 1 else ():
            margin = (values.max() - values.min()) / 10
            panel.axes_options["ylim"] = values.min() - margin, values.max() + margin
        name = re.sub(r"\W+", "_", f"degradations_{study.result_spec.name}_{study.dataset}")
        metric_name, dataset = format_metric_name(study.main_metric), display_names(study.dataset)
        caption = f"The {metric_name} on {dataset} with degraded probes, mildest first."
        yield LineChart(name, caption, panels)


def _read_curve(variant: Variant, curve: CurveSpec) -> Line | None:
    """Return the mean of the curves of a method's jobs, or None if they stored none."""
    runs, settings = [], variant.scores.iloc[0]
    for directory in variant.scores.job.unique():
        if (path := Path(directory, curve.filename)).is_file():
            points = read_csv(path)
            for key in points.columns.intersection(list(ROW_SETTINGS)):
                points = points[points[key] == settings[key]]
            if len(points):
                runs.append(points.groupby(curve.x_column)[curve.y_column].last())
    if not runs:
        return None
    # Runs may have different x values. Each curve is a step function, defined from its first one.
    values = pd.concat(runs, axis=1).sort_index().ffill().dropna()
    return Line.from_runs(variant.label, values.set_axis(values.index * curve.x_factor))


def _build_degradation_panel(study: Study, name: str) -> Panel:
    """Plot the main metric on undegraded images at x = 0, and then at each strength of `name`."""
    metric, degradation = study.main_metric, DEGRADATIONS[name]
    is_descending = degradation.default_strengths[0] > degradation.default_strengths[-1]
    measured = study.subset_scores.strength[study.subset_scores.degradation == name]
    strengths = sorted(set(measured), reverse=is_descending)
    positions = {strength: index for index, strength in enumerate(strengths, 1)}
    lines = []
    for variant in study.variants:
        scores = variant.subset_scores
        rows = scores[(scores.degradation == name) & (scores.metric == metric.name)]
        if len(rows):
            # Only the seeds that were degraded, so that every point averages the same models.
            seeds = rows[list(SEED_COLUMNS)].drop_duplicates()
            undegraded = variant.select_scores(metric).merge(seeds).assign(x=0)
            points = pd.concat([undegraded, rows.assign(x=rows.strength.map(positions))])
            means = points.groupby(["x", *SEED_COLUMNS]).value.mean()
            lines.append(Line.from_runs(variant.label, means.unstack(list(SEED_COLUMNS))))
    ticks = ["none", *(f"{strength:g}" for strength in strengths)]
    y_label = format_metric_name(metric) + " (%)" * metric.is_percent
    options = {"xticks": range(len(ticks)), "xticklabels": ticks}
    return Panel(name, degradation.strength_label, y_label, lines, options)
