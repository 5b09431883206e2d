"""The settings that control a report, such as `baseline`, `columns` and `display_names`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.runs.metric_specs import Metric


@dataclass(frozen=True)
class ComparisonConfig:
    """The user's choice of baseline, metrics and display names for a report.

    Attributes:
        baseline: Selects the method that all other methods are compared with, by comma-separated
            setting values or `key=value` terms, such as `relu` or `optimizer.lr=0.01`. If None,
            methods that differ in exactly one setting are compared.
        metric_names: The metrics on which methods are compared. If empty, the default metrics of
            each evaluation protocol (`ResultSpec.headline_keys`) are used.
        display_names: Maps method and data set labels to the names shown in tables and figures.
        columns: Selects and orders the main table's columns, such as `lfw`, `ijbc/1e-4` and
            `average`. If empty, it has each benchmark's main metrics, their average and the costs.
        rows: Selects and orders its methods, each by its name or by a term of its label. If empty,
            it has all methods.
        cleared_keys: The settings, such as `baseline`, whose stored value is discarded.
    """

    baseline: str | None = None
    metric_names: Sequence[str] = ()
    display_names: DisplayNames = field(default_factory=DisplayNames)
    columns: Sequence[str] = ()
    rows: Sequence[str] = ()
    cleared_keys: Collection[str] = ()

    def select_metrics(self, metrics: Collection[Metric]) -> list[Metric]:
        """Return the `metrics` that are named in `self.metric_names`, in the order of that list."""
        return [
            metric
            for name in self.metric_names
            for metric in metrics
            if matches_metric_name(metric, name)
        ]


def matches_metric_name(metric: Metric, name: str) -> bool:
    """Return whether `name` is the key or the display name of `metric`, ignoring case."""
    return name.casefold() in (metric.key.casefold(), format_metric_name(metric).casefold())
