"""Builds a table that compares measured scores with the scores published in two papers.

The table also states where the evaluation setup differs from the paper's. The published scores are
in this package's CSV files. They are from Dubey and Chakraborty (AB-ReLU) and from Arora,
Vishwakarma and Garg (RBF with variant spread).
"""

import csv
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from faceprobe.evaluation.result_specs import CLASSIFICATION, RETRIEVAL
from faceprobe.reporting.labels import DisplayNames, format_metric_name
from faceprobe.reporting.repeats import compute_repeat_means
from faceprobe.reporting.statistics import Estimate
from faceprobe.reporting.studies import Study
from faceprobe.reporting.tables import Table
from faceprobe.reporting.variants import Variant
from faceprobe.runs.results import Row

_DESCRIPTOR_BY_ACTIVATION = {
    "sigmoid": "35_sigmoid",
    "relu": "35R",
    "lrelu": "35_leaky_relu",
    "frelu": "35_frelu",
    "abrelu": "35AR",
}
_RBF_PAPER_SETTINGS = {"dct_fraction": 0.85, "spread": "variance", "centres": "all"}
# The relative tolerance of the image count, because detectors differ in the faces that they find.
_COUNT_TOLERANCE = 0.02


class _PublishedScore(NamedTuple):
    """A score that a paper reports for a method that faceprobe also evaluated.

    Attributes:
        metric_key: The name of the metric, such as `arp_at_10`.
        percent: The published value, in percent.
        mismatches: Phrases that state how the evaluation setup differs from the paper's. Empty if
            the two scores are comparable.
    """

    metric_key: str
    percent: float
    mismatches: list[str]


def build_published_table(studies: list[Study], display_names: DisplayNames) -> Table:
    """Return a table of the measured scores in `studies` next to the published ones.

    It has a row for each score that the AB-ReLU paper or the RBF paper also reports. The `status`
    column states whether the evaluation setup matches the paper's.
    """
    rows = []
    for study in studies:
        for variant in study.variants:
            for key, percent, mismatches in _iter_published_scores(study, variant):
                metric = study.result_spec.get_metric(key)
                if (scores := variant.select_scores(metric)).empty:
                    continue
                status = f"not comparable: {', '.join(mismatches)}" if mismatches else "comparable"
                rows.append(
                    {
                        "dataset": display_names.make_cell(study.dataset),
                        "method": display_names.make_cell(variant.label),
                        "metric": format_metric_name(metric),
                        "ours": Estimate(compute_repeat_means(scores).mean()),
                        "published": Estimate(percent),
                        "status": status,
                    }
                )
    caption = "Published figures: Dubey and Chakraborty; Arora, Vishwakarma and Garg. Percent."
    return Table("published", caption, rows)


@cache
def _read_published_csv(name: str) -> list[Row]:
    text = (files(__package__) / f"published_{name}.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def _iter_published_scores(study: Study, variant: Variant) -> Iterator[_PublishedScore]:
    if study.result_spec.name == RETRIEVAL.name:
        yield from _iter_published_retrieval_scores(variant)
    elif study.result_spec.name == CLASSIFICATION.name:
        yield from _iter_published_classification_scores(variant)


def _iter_published_retrieval_scores(variant: Variant) -> Iterator[_PublishedScore]:
    result, settings = variant.scores.iloc[0], variant.jobs[0].record.settings
    paper_query_count = 3 if result.dataset == "polyunir" else None
    mismatches = _find_data_mismatches(variant) + _select_true_conditions(
        {
            "other weights": settings["backbone.name"] != "vggface" or settings.get("checkpoint"),
            "other activations": settings["activation.name"] != "native",
            "mirror images added": settings["mirror"],
            "other queries": settings["dataset.queries_per_person"] != paper_query_count,
        }
    )
    activation_rows = [
        row | {"descriptor": _DESCRIPTOR_BY_ACTIVATION[row["activation"]]}
        for row in _read_published_csv("activations")
    ]
    percent_by_key: dict[str, float] = {}
    configuration = result.dataset, result.method, result.distance
    for row in _read_published_csv("retrieval") + activation_rows:
        if (row["dataset"], row["descriptor"], row["distance"]) == configuration:
            percent_by_key.setdefault(f"{row['metric']}_at_{row['k']}", float(row["percent"]))
    for key, percent in percent_by_key.items():
        metric_mismatches = ["its formula is a guess"] if key.startswith("anmrr") else []
        yield _PublishedScore(key, percent, mismatches + metric_mismatches)


def _iter_published_classification_scores(variant: Variant) -> Iterator[_PublishedScore]:
    result, record = variant.scores.iloc[0].dropna(), variant.jobs[0].record
    if any(result.get(key, value) != value for key, value in _RBF_PAPER_SETTINGS.items()):
        return
    training_image_counts = record.facts["training_images"][str(result.get("training_images", ""))]
    mismatches = _find_data_mismatches(variant) + _select_true_conditions(
        {
            "not 5 training images": training_image_counts != [5],
            "identities held out": record.settings["split.held_out"],
            "the paper cropped Yale and tested on 75 images": result.dataset == "yale",
        }
    )
    dimension_rows = [
        row
        for row in _read_published_csv("dimensions")
        if int(row["dimensions"]) == result.get("dimensions")
    ]
    pipeline_rows = _read_published_csv("pipelines") if result.get("dimensions", 80) == 80 else []
    # Both tables have 80 dimensions. Prefer the one that corresponds to the sweep.
    if "dimensions" in variant.varying_settings:
        rows = dimension_rows + pipeline_rows
    else:
        rows = pipeline_rows + dimension_rows
    for row in rows:
        if (row["dataset"], row["pipeline"]) == (result.dataset, result.method):
            yield _PublishedScore("error", float(row["error_percent"]), mismatches)
            return


def _find_data_mismatches(variant: Variant) -> list[str]:
    record = variant.jobs[0].record
    paper_image_count, paper_identity_count = record.facts["paper_counts"] or (0, 0)
    has_paper_counts = record.facts["people"] == paper_identity_count and (
        abs(record.facts["images"] - paper_image_count) <= _COUNT_TOLERANCE * paper_image_count
    )
    return _select_true_conditions(
        {
            "other images": not has_paper_counts,
            "another crop": record.inputs["crop"]["method"] != record.facts["paper_crop"],
            "normalised light": record.inputs["illumination"]["method"] != "none",
        }
    )


def _select_true_conditions(conditions: dict[str, object]) -> list[str]:
    return [description for description, is_true in conditions.items() if is_true]
