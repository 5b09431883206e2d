"""Classes that declare a job's metrics: their names, units, and whether higher is better.

Reports and hyperparameter sweepers read these declarations instead of guessing from metric names.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from math import inf
from typing import Any, Literal, NamedTuple, Self

import pandas as pd

from faceprobe.errors import require, require_choice
from faceprobe.runs.results import OUTCOMES_FILENAME, ROW_SETTINGS, is_overall_score

HELD_OUT_PREFIX = "held_out/"
_DIRECTIONS = ("minimize", "maximize")
_PLACEHOLDER_PATTERNS = {"{number}": r"([\d.e+-]+)", "{name}": "(.+)"}


@dataclass(frozen=True)
class MetricSpec:
    """Declares how one metric, or a parameterized family of metrics, is reported and compared.

    Attributes:
        name: The metric's name in `results.csv`. A family's name has one placeholder, `{number}` or
            `{name}`: `arp_at_{number}` matches `arp_at_5` and `arp_at_10`.
        direction: `minimize` if lower values are better, `maximize` if higher ones are, or None.
        display_name: Its name in reports, with the same placeholder. Default: `name`, with spaces
            for underscores.
        unit: `percent` if the values are percentages, whose differences are then reported in
            percentage points. None for a plain number.
        resampling_unit: What its confidence interval treats as a random sample, in addition to the
            seeds: each `identity`, or each cross-validation `fold` of a verification pair list.
        is_binary: Whether each sample scores either 0 or 100, as for accuracy. The confidence
            interval then allows for errors so rare that the test set contains none.
        is_macro_averaged: Whether its mean weights identities equally, instead of images.
        superseded_by: The name of a metric that replaces this one in the default columns of a
            report's table, if the results have both.
        is_bounded: Whether a percentage lies between 0 and 100, as a rate does and a relative error
            does not. Its confidence intervals are then limited to that range.
    """

    name: str
    direction: Literal["minimize", "maximize"] | None
    display_name: str = ""
    unit: Literal["percent"] | None = "percent"
    resampling_unit: Literal["identity", "fold"] = "identity"
    is_binary: bool = False
    is_macro_averaged: bool = False
    superseded_by: str | None = None
    is_bounded: bool = True

    def __post_init__(self) -> None:
        setting = f"metric {self.name}:"
        require_choice(f"{setting} direction", self.direction or "minimize", _DIRECTIONS)
        require_choice(f"{setting} unit", self.unit or "percent", ["percent"])
        require_choice(f"{setting} resampling_unit", self.resampling_unit, ["identity", "fold"])

    @property
    def is_minimized(self) -> bool:
        """Whether lower values are better. A metric without a `direction` is not minimized."""
        return self.direction == "minimize"

    def to_cost(self, value: float) -> float:
        """Return `value`, a score or a difference of scores, signed so that lower is better."""
        return value if self.is_minimized else -value

    def select_best(self, values: Iterable[float]) -> float:
        """Return the lowest of `values` if the metric is minimized, and otherwise the highest."""
        return min(values, key=self.to_cost)


@dataclass(frozen=True)
class CurveSpec:
    """Declares a CSV file in a job's directory as a curve, which reports draw for all methods.

    Attributes:
        filename: The file's name. It has the column `method`, and each method's points in ascending
            order of x. Its stem names the figure.
        caption: The figure's caption.
        x_column: The column of the x values.
        y_column: The column of the y values.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        is_logarithmic: Whether the x axis is logarithmic.
        x_factor: Multiplies the x values, such as 0.01 to draw percentages as fractions.
    """

    filename: str
    caption: str
    x_column: str
    y_column: str
    x_label: str
    y_label: str
    is_logarithmic: bool = False
    x_factor: float = 1.0


@cache
def match_metric_name(pattern: str, name: str) -> str | None:
    """Match a metric `name`, such as `arp_at_5`, against a `pattern`, such as `arp_at_{number}`.

    Returns:
        The text that the placeholder `{number}` or `{name}` matched, "" if `pattern` has no
        placeholder and equals `name`, or None if `name` does not match.
    """
    for placeholder, regex in _PLACEHOLDER_PATTERNS.items():
        prefix, has_placeholder, suffix = pattern.partition(placeholder)
        if has_placeholder:
            match = re.fullmatch(re.escape(prefix) + regex + re.escape(suffix), name)
            return match[1] if match else None
    return "" if pattern == name else None


def find_metric_spec(specs: Sequence[MetricSpec], name: str) -> MetricSpec:
    """Return the first of the metric declarations `specs` that matches the metric `name`.

    If none matches, return a new `MetricSpec` whose `direction` and `unit` are None.
    """
    matches = (spec for spec in specs if match_metric_name(spec.name, name) is not None)
    return next(matches, None) or MetricSpec(name, None, unit=None)


class Metric(NamedTuple):
    """Identifies one metric as measured on one subset of the data.

    Attributes:
        name: The metric's name in `results.csv`.
        subset: `train`, `val`, or `held_out` for identities that were excluded from training.
        spec: The declaration of the metric's unit, display name and optimization direction.
    """

    name: str
    subset: str
    spec: MetricSpec

    @property
    def key(self) -> str:
        """The metric's name as written in settings, such as `map` or `held_out/map`.

        The prefix is present only if `subset` is `held_out`.
        """
        return HELD_OUT_PREFIX * (self.subset == "held_out") + self.name

    @property
    def is_percent(self) -> bool:
        """Whether the metric's values are percentages."""
        return self.spec.unit == "percent"

    @property
    def max_difference(self) -> float:
        """The largest possible difference between two of the metric's values."""
        return 100.0 if self.is_percent and self.spec.is_bounded else inf

    @property
    def extreme_scores(self) -> list[float]:
        """The best and the worst possible value of a percentage that has a direction."""
        return sorted([0.0, 100.0], key=self.spec.to_cost)

    def is_saturated(self, scores: Iterable[float]) -> bool:
        """Return whether all `scores` are the best possible value, such as an error of 0."""
        if not self.spec.direction or self.max_difference == inf:
            return False
        return set(scores) == {self.extreme_scores[0]}


@dataclass(frozen=True)
class ResultSpec:
    """Declares which metrics an evaluation protocol produces, and how reports present them.

    Attributes:
        title: The caption of the report's score table.
        metrics: The declaration of each metric. Any other value in the results, such as a count, is
            treated as neither better when higher nor better when lower.
        headline_keys: The metrics on which reports test whether one method is significantly better
            than another, and which the main table shows. Default: the first of `metrics`.
        column_keys: The metrics that the score table shows. Default: all that have a `direction`.
        main_cutoff: The number that replaces `{number}` in `headline_keys` and `column_keys`, such
            as 10 for `arp_at_10`. If the results lack that metric, the largest available number is
            used. None selects every available number.
        label_columns: The settings, such as `distance`, that get their own column in the score
            table instead of appearing in each row's method label.
        outcomes_filename: The CSV file in a job's directory that has the per-sample scores, from
            which confidence intervals are computed. None if they are computed from per-fold scores
            in `results.csv` instead.
        name: The score table's file name, without an extension. faceprobe sets it automatically for
            a custom protocol.
        curves: The job's CSV files that are drawn as curves, such as a ROC.
        measures_cost: Whether a job also measures the model's parameters, FLOPs and latency, for
            the main table.
    """

    title: str
    metrics: Sequence[MetricSpec]
    headline_keys: Sequence[str] = ()
    column_keys: Sequence[str] = ()
    main_cutoff: int | None = None
    label_columns: Sequence[str] = ()
    outcomes_filename: str | None = OUTCOMES_FILENAME
    name: str = "results"
    curves: Sequence[CurveSpec] = ()
    measures_cost: bool = False

    def __post_init__(self) -> None:
        require(
            self.metrics,
            f"The ResultSpec '{self.title}' declares no metrics. Pass at least one MetricSpec in "
            "its `metrics` argument.",
        )
        curve_filenames = (curve.filename for curve in self.curves)
        for filename in (self.name, self.outcomes_filename or self.name, *curve_filenames):
            require(
                re.fullmatch(r"\w[\w.]*", filename),
                "The name and the file names of a ResultSpec may contain only letters, "
                f"digits, underscores and dots, and must not start with a dot. Got '{filename}'.",
            )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a `ResultSpec` from the dict `stored`, which `to_stored` returned."""
        metrics = [MetricSpec(**item) for item in stored["metrics"]]
        curves = [CurveSpec(**item) for item in stored.get("curves", ())]
        return cls(**{**stored, "metrics": metrics, "curves": curves})

    def to_stored(self) -> dict[str, Any]:
        """Return this `ResultSpec` as a JSON-compatible dict, to be saved in `job.json`."""
        return asdict(self)

    def with_metrics(self, metrics: Sequence[MetricSpec]) -> Self:
        """Return a copy that also declares `metrics`, and shows them in the score table."""
        added = [spec for spec in dict.fromkeys(metrics) if spec not in self.metrics]
        column_keys = self.column_keys and [*self.column_keys, *(spec.name for spec in added)]
        return replace(self, metrics=[*self.metrics, *added], column_keys=column_keys)

    def expand_names(self, display_names: Mapping[str, str]) -> Self:
        """Return a copy in which `{name}` stands only for the keys of `display_names`.

        `{name}/accuracy` then declares the accuracy on each benchmark of a job, and not a metric
        such as `gap/accuracy` that a user's code logs.
        """

        def expand_keys(keys: Sequence[str]) -> list[str]:
            expanded = (key.replace("{name}", name) for key in keys for name in display_names)
            return list(dict.fromkeys([*(key for key in keys if "{name}" not in key), *expanded]))

        metrics = [spec for spec in self.metrics if "{name}" not in spec.name] + [
            replace(
                spec,
                name=spec.name.replace("{name}", name),
                display_name=spec.display_name.replace("{name}", display_name),
            )
            for name, display_name in display_names.items()
            for spec in self.metrics
            if "{name}" in spec.name
        ]
        return replace(
            self,
            metrics=metrics,
            headline_keys=expand_keys(self.headline_keys),
            column_keys=expand_keys(self.column_keys),
        )

    @property
    def main_key(self) -> str:
        """The name of the primary metric: the first of `headline_keys`, or else of `metrics`."""
        return self.headline_keys[0] if self.headline_keys else self.metrics[0].name

    @property
    def default_objective_key(self) -> str:
        """The metric that a sweeper optimizes by default, which is normally `main_key`.

        A family, such as `arp_at_{number}`, has no single value. It is replaced by the first single
        metric with the same direction, or else by its member at `main_cutoff`.
        """
        if not any(placeholder in self.main_key for placeholder in _PLACEHOLDER_PATTERNS):
            return self.main_key
        member_key = self.main_key.replace("{number}", str(self.main_cutoff or "{number}"))
        directions = [spec.direction for spec in self.metrics if spec.name == self.main_key]
        specs = (spec for spec in self.metrics if spec.direction in directions)
        return next((spec.name for spec in specs if "{" not in spec.name), member_key)

    def get_metric(self, key: str, subset: str = "val") -> Metric:
        """Return the `Metric`, with its declaration, for the metric name `key` on a data `subset`.

        If `key` starts with `held_out/`, that prefix is removed and the subset is `held_out`.
        """
        name = key.removeprefix(HELD_OUT_PREFIX)
        subset = subset if name == key else "held_out"
        return Metric(name, subset, find_metric_spec(self.metrics, name))

    def select_headline_metrics(self, available: Sequence[Metric]) -> list[Metric]:
        """Return the `available` metrics on which reports test methods for significant differences.

        These are the ones in `headline_keys`, in that order. If there are none, the result contains
        only the first entry of `metrics` that is available.
        """
        headline = self._select_metrics(self.headline_keys or [self.main_key], available)
        return headline or self._select_metrics([spec.name for spec in self.metrics], available)[:1]

    def select_column_metrics(self, available: Sequence[Metric]) -> list[Metric]:
        """Return the `available` metrics that a report's score table shows, in column order."""
        if self.column_keys:
            columns = self._select_metrics(self.column_keys, available)
            return columns or self.select_headline_metrics(available)
        names = {metric.name for metric in available}
        return [m for m in available if m.spec.direction and m.spec.superseded_by not in names]

    def compute_objective(self, results: pd.DataFrame, key: str) -> float:
        """Return the value of the metric `key` that a hyperparameter sweeper optimizes for a job.

        If the job's `results` table has epochs, this is the last epoch's value. Otherwise, the
        values are averaged over the data splits for each configuration that the job evaluated, such
        as each distance function, and the best mean is returned.
        """
        results = results[is_overall_score(results)]
        keys = results.metric
        if "subset" in results:
            keys = keys.mask(results.subset == "held_out", HELD_OUT_PREFIX + keys)
        require(
            key in set(keys),
            f"optimized_metric={key} is not among the results of this job. Set it to one of these "
            f"metrics: {', '.join(keys.unique())}.",
        )
        rows = results[keys == key]
        if "epoch" in rows:
            require(
                rows.epoch.max() == results.epoch.max(),
                f"optimized_metric={key} is NaN or was not logged at the last epoch.",
            )
            return float(rows.value[rows.epoch.idxmax()])
        method_columns = [column for column in ROW_SETTINGS if column in rows]
        means = rows.groupby(method_columns, dropna=False).value.mean()
        return float(means.min() if self.get_metric(key).spec.is_minimized else means.max())

    def _select_metrics(self, keys: Sequence[str], available: Sequence[Metric]) -> list[Metric]:
        selected: list[Metric] = []
        for key in keys:
            parameters = ((metric, match_metric_name(key, metric.key)) for metric in available)
            matches = {metric: value for metric, value in parameters if value is not None}
            if matches and self.main_cutoff and "{number}" in key:
                by_cutoff = {float(value): metric for metric, value in matches.items()}
                selected.append(by_cutoff.get(self.main_cutoff) or by_cutoff[max(by_cutoff)])
            else:
                selected += matches
        return list(dict.fromkeys(selected))
