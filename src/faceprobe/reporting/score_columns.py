"""Lists the scores that the main table can show, and selects those that the user names."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from faceprobe.reporting.compared_methods import ComparedMethod
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.missing_runs import can_rank
from faceprobe.reporting.repeats import compute_seed_means
from faceprobe.reporting.selectors import normalize_term
from faceprobe.reporting.studies import Study
from faceprobe.reporting.tables import Heading, capitalize_heading
from faceprobe.runs.metric_specs import Metric, match_metric_name


@dataclass(frozen=True)
class ScoreColumn:
    """One metric on one data set, or on a subset of it.

    Attributes:
        study: The results of one protocol on the data set.
        metric: The metric.
        subset: The `subset` of `results.csv`, such as `sex=female` or `blur=2`, or "" for none.
        is_subgroup: Whether `subset` is a subgroup, rather than their summary or a degradation.
    """

    study: Study
    metric: Metric
    subset: str = ""
    is_subgroup: bool = False

    @property
    def key(self) -> str:
        """The column's full name in the `columns` setting, such as `lfw/sex=female/accuracy`."""
        return "/".join(filter(None, (self.study.dataset, self.subset, self.metric.name)))

    @cached_property
    def is_headline(self) -> bool:
        """Whether the protocol declares the metric as one of its main ones."""
        return self.metric in self.study.result_spec.select_headline_metrics(self.study.metrics)

    def list_terms(self, display_names: DisplayNames) -> set[str]:
        """Return the terms that select this column, normalized."""
        study, metric = self.study, self.metric
        terms = (
            *(study.dataset, display_names(study.dataset), study.variants[0].jobs[0].dataset_name),
            *(study.result_spec.name, self.subset, self.subset.partition("=")[0]),
            *(metric.name, format_metric_name(metric)),
            match_metric_name(metric.spec.name, metric.name) or "",
        )
        return {normalize_term(term) for term in terms if term}

    def format_heading(self, display_names: DisplayNames) -> Heading:
        """Return the heading, such as `Rank-1` below `TinyFace`, or `female` below its column."""
        dataset, metric_name = display_names(self.study.dataset), format_metric_name(self.metric)
        if not self.subset:
            return Heading(capitalize_heading(metric_name), dataset)
        kind, _, value = self.subset.partition("=")
        if not value:
            value, metric_name = metric_name, format_metric_name(self.study.main_metric)
        return Heading(display_names(value), f"{dataset} {metric_name} by {display_names(kind)}")

    def count_subset_samples(self) -> int:
        """Return the number of samples, such as pairs, on which the subgroup was scored."""
        scores = self.study.subset_scores
        return int(scores["count"][scores.subset == self.subset].max())

    def can_rank(self, method: ComparedMethod) -> bool:
        """Return whether the score of `method` may be marked as the best of this column."""
        return self.study in method.variants and can_rank(self.study, method.variants[self.study])

    def compute_seed_means(self, method: ComparedMethod) -> pd.Series:
        """Return the score of `method` for each of its seeds, which is empty if it has none."""
        if not (variant := method.variants.get(self.study)):
            return pd.Series(dtype=float)
        if not self.subset:
            return compute_seed_means(variant.select_scores(self.metric))
        scores = variant.subset_scores
        is_selected = (scores.subset == self.subset) & (scores.metric == self.metric.name)
        return compute_seed_means(scores[is_selected])


def list_score_columns(methods: list[ComparedMethod]) -> list[ScoreColumn]:
    """Return every score that any of `methods` has, with the oldest study's first."""
    oldest_first = sorted(
        dict.fromkeys(study for method in methods for study in method.variants),
        key=lambda study: study.variants[0].jobs[0].record.provenance["started"],
    )
    return [column for study in oldest_first for column in _iter_study_columns(study)]


def select_score_columns(
    columns: list[ScoreColumn], selector: str, display_names: DisplayNames
) -> list[ScoreColumn]:
    """Return the `columns` that match each of the terms in `selector`, such as `lfw/sex/accuracy`.

    Unless a term requires otherwise, they are overall scores, and a protocol's main metrics.
    """
    terms = set(map(normalize_term, selector.split("/")))
    matches = [column for column in columns if terms <= column.list_terms(display_names)]
    matches = [column for column in matches if not column.subset] or matches
    return [column for column in matches if column.is_headline] or matches


def _iter_study_columns(study: Study) -> Iterator[ScoreColumn]:
    yield from (ScoreColumn(study, metric) for metric in study.metrics)
    for row in study.subset_scores.drop_duplicates(["subset", "metric"]).to_dict("records"):
        is_subgroup = pd.isna(row["degradation"]) and row["subset"] != row["subgroup"]
        yield ScoreColumn(study, study.get_subset_metric(row["metric"]), row["subset"], is_subgroup)
