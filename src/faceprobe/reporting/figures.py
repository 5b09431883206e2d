"""Builds line charts of results: training curves, retrieval precision and error."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import pandas as pd

from faceprobe.evaluation.result_specs import CLASSIFICATION, TRAINING, VERIFICATION
from faceprobe.reporting.charts import Line, LineChart, Panel
from faceprobe.reporting.comparison_pairs import CURVE_AXES
from faceprobe.reporting.curve_figures import (
    CURVE_CHART_NAMES,
    build_curve_charts,
    build_degradation_charts,
)
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.repeats import compute_repeat_means, get_repeat_column
from faceprobe.reporting.settings import UNSET_VALUE
from faceprobe.reporting.studies import Study
from faceprobe.runs.metric_specs import Metric

_AXIS_LABELS = {
    "dimensions": "PCA dimensions",
    "dct_fraction": "fraction of DCT coefficients kept",
    "training_images": "training images per identity",
}
_EPOCH_CHART_METRICS = {
    "validation_error": TRAINING.get_metric("val_error"),
    "validation_map": TRAINING.get_metric("map"),
    "held_out_map": TRAINING.get_metric("map", "held_out"),
    "training_error": TRAINING.get_metric("train_error", "train"),
}
_SITE_METRIC_LABELS = {"active": "positive activations (%)", "learned": "learned parameter"}
CHART_NAMES = (
    *_EPOCH_CHART_METRICS,
    *(f"{prefix}_by_site" for prefix in _SITE_METRIC_LABELS),
    *("benchmarks", "arp_by_k", *CURVE_CHART_NAMES),
    *(f"error_by_{axis}" for axis in CURVE_AXES),
)


def build_study_charts(studies: list[Study], display_names: DisplayNames) -> list[LineChart]:
    """Return a report's line charts, such as validation error by epoch, with a line per method.

    Each item of `studies` holds the results of one command on one data set, and becomes one
    subplot. Charts for which there is no data are omitted.
    """
    training = [study for study in studies if study.has_epochs]
    scoring = [study for study in studies if not study.has_epochs]
    arp_panels = _build_panels(scoring, "k", "ARP (%)", _iter_arp_lines)
    charts = [
        *(_build_epoch_chart(training, name) for name in _EPOCH_CHART_METRICS),
        _build_benchmark_chart(training, display_names),
        *(_build_site_chart(training, prefix) for prefix in _SITE_METRIC_LABELS),
        *build_curve_charts(scoring),
        *build_degradation_charts(scoring, display_names),
        LineChart("arp_by_k", "Precision against the number retrieved.", arp_panels),
        *(_build_error_chart(scoring, axis) for axis in CURVE_AXES),
    ]
    return [_apply_display_names(chart, display_names) for chart in charts if chart.panels]


def build_training_chart(
    epochs: pd.DataFrame, steps: pd.DataFrame, benchmark_names: Iterable[str] = ()
) -> LineChart:
    """Plot a training job's losses, scores, learning rate, throughput and learned parameters.

    Args:
        epochs: The metrics logged per epoch, from the job's `epochs.csv`.
        steps: The metrics logged per training step, from the job's `steps.csv`.
        benchmark_names: The pair lists that the job verified at each validation.
    """

    def build_lines(table: pd.DataFrame, labels: dict[str, str]) -> list[Line]:
        return [
            Line(label, table.epoch, table[key]) for key, label in labels.items() if key in table
        ]

    def build_step_panel(y_label: str, key: str) -> Panel:
        options = {"ylim": (0, 1.1 * steps[key].max() or 1)} if key in steps else {}
        return Panel("", "epoch", y_label, build_lines(steps, {key: batch_label}), options)

    batch_label = "one training batch"
    loss_lines = build_lines(epochs, {"train_loss": "training", "val_loss": "validation"})
    loss_lines += build_lines(steps, {"train_loss_step": batch_label})
    error_lines = build_lines(epochs, {"train_error": "training", "val_error": "validation"})
    map_lines = build_lines(epochs, {"map": "validation", "held_out/map": "held-out identities"})
    parameter_lines = build_lines(epochs, dict.fromkeys(epochs.filter(regex="^learned/"), ""))
    benchmark_labels = {_get_benchmark_key(name): name for name in benchmark_names}
    panels = [
        Panel("", "epoch", "loss", loss_lines),
        Panel("", "epoch", "error (%)", error_lines),
        Panel("", "epoch", "mAP (%)", map_lines),
        Panel("", "epoch", "verification accuracy (%)", build_lines(epochs, benchmark_labels)),
        build_step_panel("learning rate", "lr"),
        build_step_panel("images per second", "images_per_second"),
        Panel("", "epoch", "learned parameters", parameter_lines),
    ]
    return LineChart("curves", "", [panel for panel in panels if panel.lines])


def _build_epoch_chart(studies: list[Study], name: str) -> LineChart:
    metric = _EPOCH_CHART_METRICS[name]
    # The jobs of `faceprobe compare` call their validation error the test error.
    names = (format_metric_name(study.result_spec.get_metric(*metric[:2])) for study in studies)
    metric_name = " or ".join(dict.fromkeys(names))
    iter_lines = partial(_iter_epoch_lines, metric=metric)
    panels = _build_panels(studies, "epoch", f"{metric_name} (%)", iter_lines)
    epoch_note = "" if metric.subset == "train" else "; epoch 0 is before training"
    caption = f"The {metric_name} by epoch{epoch_note}."
    return LineChart(name, caption, panels)


def _build_benchmark_chart(studies: list[Study], display_names: DisplayNames) -> LineChart:
    """Plot the accuracy on each benchmark by epoch, with a subplot for each training set too."""
    panels = []
    for study in studies:
        jobs = (job for variant in study.variants for job in variant.jobs)
        for name in dict.fromkeys(name for job in jobs for name in job.benchmark_names):
            title = display_names(name)
            if len(studies) > 1:
                title += f", trained on {display_names(study.dataset)}"
            metric = study.result_spec.get_metric(_get_benchmark_key(name))
            if lines := list(_iter_epoch_lines(study, metric)):
                panels.append(Panel(title, "epoch", "verification accuracy (%)", lines))
    caption = "The accuracy on each benchmark by epoch; epoch 0 is before training."
    return LineChart("benchmarks", caption, panels)


def _get_benchmark_key(name: str) -> str:
    return f"{name}/{VERIFICATION.main_key}"


def _build_site_chart(studies: list[Study], prefix: str) -> LineChart:
    """Plot a metric of each activation layer at the last epoch, with the layers in network order.

    `prefix` selects the metric: `active` for the percentage of outputs above zero, or `learned` for
    the values of the activation's learned parameters.
    """
    y_label, panels = _SITE_METRIC_LABELS[prefix], []
    for study in studies:
        all_sites = (variant.jobs[0].record.facts.get("sites", []) for variant in study.variants)
        sites = list(dict.fromkeys(chain.from_iterable(all_sites)))
        names = {metric.name for metric in study.metrics if metric.name.startswith(f"{prefix}/")}
        if not _is_activation_studied(study):
            # Only the learned scalars outside the backbone, such as a logit scale, remain.
            site_prefixes = "active/", *(f"learned/{site}." for site in sites)
            names = {name for name in names if not name.startswith(site_prefixes)}
        tick_labels = sorted(
            (name.removeprefix(f"{prefix}/") for name in names),
            key=lambda label: (_find_site_index(label, sites), label),
        )
        metrics = [TRAINING.get_metric(f"{prefix}/{label}") for label in tick_labels]
        lines = []
        for variant in study.variants:
            values = pd.DataFrame(
                [compute_repeat_means(variant.select_scores(metric)) for metric in metrics]
            ).reset_index(drop=True)
            if not values.empty:
                lines.append(Line.from_runs(variant.label, values))
        if lines:
            panels.append(Panel(study.dataset, "site", y_label, lines, x_tick_labels=tick_labels))
    caption = f"At each activation site after training: the {y_label.removesuffix(' (%)')}."
    return LineChart(f"{prefix}_by_site", caption, panels)


def _is_activation_studied(study: Study) -> bool:
    """Return whether the user varied the activation, or chose it for the only method."""
    if not study.variants[1:]:
        return "activation.name" not in study.variants[0].derived_keys
    return any(
        key.startswith("activation.") and key not in variant.implied_keys
        for variant in study.variants
        for key in variant.varying_settings
    )


def _build_error_chart(studies: list[Study], axis: str) -> LineChart:
    x_label = _AXIS_LABELS[axis]
    panels = _build_panels(studies, x_label, "error (%)", partial(_iter_error_lines, axis=axis))
    return LineChart(f"error_by_{axis}", f"Mean error against the {x_label}.", panels)


def _build_panels(
    studies: list[Study], x_label: str, y_label: str, iter_lines: Callable[[Study], Iterable[Line]]
) -> list[Panel]:
    panels = [Panel(study.dataset, x_label, y_label, list(iter_lines(study))) for study in studies]
    return [panel for panel in panels if panel.lines]


def _iter_epoch_lines(study: Study, metric: Metric) -> Iterator[Line]:
    for variant in study.variants:
        scores = variant.scores
        rows = scores[(scores.metric == metric.name) & (scores.subset == metric.subset)]
        if len(rows):
            repeat_means = rows.groupby(["epoch", get_repeat_column(rows)]).value.mean()
            yield Line.from_runs(variant.label, repeat_means.unstack())


def _iter_arp_lines(study: Study) -> Iterator[Line]:
    for variant in study.variants:
        rows = variant.scores[variant.scores.metric.str.startswith("arp_at_")]
        curve = rows.value.groupby(rows.metric.str.removeprefix("arp_at_").astype(int)).mean()
        if len(curve) > 1:
            yield Line(variant.label, curve.index, curve)


def _iter_error_lines(study: Study, axis: str) -> Iterator[Line]:
    points_by_label = defaultdict(list)
    for variant in study.variants:
        if (value := variant.varying_settings.get(axis, UNSET_VALUE)) != UNSET_VALUE:
            error = variant.select_scores(CLASSIFICATION.get_metric("error")).value.mean()
            points_by_label[variant.format_label_without(axis)].append((float(value), error))
    for label, points in points_by_label.items():
        if len(points) > 1:
            yield Line(label, *zip(*sorted(points), strict=True))


def _find_site_index(name: str, sites: list[str]) -> int:
    """Return the index in `sites`, a list of activation layer names, of the layer for `name`.

    `name` is either `LAYER` or `LAYER.PARAMETER`. If no layer matches, `len(sites)` is returned.
    """
    indices = (index for index, site in enumerate(sites) if f"{name}.".startswith(f"{site}."))
    return next(indices, len(sites))


def _apply_display_names(chart: LineChart, display_names: DisplayNames) -> LineChart:
    def rename_panel(panel: Panel) -> Panel:
        lines = [replace(line, label=display_names(line.label)) for line in panel.lines]
        return replace(panel, title=display_names(panel.title), lines=lines)

    return replace(chart, panels=list(map(rename_panel, chart.panels)))
