"""Evaluates 1:N identification, which searches a gallery for the identity of each probe."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from faceprobe.data.gallery_splits import GallerySplitConfig
from faceprobe.errors import require
from faceprobe.evaluation.data_source import DataSource
from faceprobe.evaluation.identification_inputs import (
    IdentificationInputs,
    load_image_inputs,
    load_template_inputs,
)
from faceprobe.evaluation.intervals import summarize_outcomes
from faceprobe.evaluation.open_set import OpenSetScorer, format_tpir_name
from faceprobe.evaluation.protocol import Embeddings, EvaluationProtocol, Scores
from faceprobe.evaluation.rates import describe_unmeasurable_rates
from faceprobe.evaluation.result_specs import CMC_CURVE, IDENTIFICATION, OPEN_SET_CURVE
from faceprobe.matching.distances import Device
from faceprobe.matching.groups import build_weight_column, compute_group_weights, draw_one_per_group
from faceprobe.matching.identification import GallerySearch, compute_probe_scores, search_gallery
from faceprobe.matching.templates import pool_templates
from faceprobe.matching.thresholds import is_far_measurable, validate_false_accept_rate

_DEFAULT_FALSE_ACCEPT_RATES = (0.01, 0.1)
_MAX_CURVE_RANK = 100


@dataclass(frozen=True)
class IdentificationProtocol(EvaluationProtocol):
    """Scores the rank of each probe's mates in a gallery, and the rejection of non-mated probes.

    Attributes:
        ks: The cutoffs of the rank-K identification rates. Rank-1 is always reported.
        false_accept_rates: The false positive identification rates (FPIR), as fractions, at which
            to report the TPIR. None means 0.01 and 0.1 if some probes are non-mated, or else none.
        split: How to draw the gallery from a data set that has no predefined split.
        device: The GPU on which to compute the distances. None means the CPU.
    """

    result_spec = IDENTIFICATION

    ks: Sequence[int] = (1, 5, 10, 20)
    false_accept_rates: Sequence[float] | None = None
    split: GallerySplitConfig = field(default_factory=GallerySplitConfig)
    device: Device = None

    def __post_init__(self) -> None:
        for rate in self.false_accept_rates or ():
            validate_false_accept_rate(rate)

    def load_inputs(self, source: DataSource) -> IdentificationInputs:
        """Load the probes and the galleries, without the images that the model was trained on."""
        load = load_template_inputs if source.dataset.has_templates else load_image_inputs
        inputs = load(source, self.split)
        probe_labels = inputs.labels[inputs.probes]
        require(
            all(np.isin(probe_labels, inputs.labels[item]).any() for item in inputs.galleries),
            f"In dataset={source.dataset.name}, no probe has the identity of a gallery image. "
            "Spell each identity in the same way on both sides.",
        )
        impostor_count = min(mask.sum() for mask in _list_impostor_masks(inputs))
        require(
            impostor_count or not self.false_accept_rates,
            "false_accept_rates needs probes whose identity is not in the gallery, but there are "
            "none. Remove it, or draw such probes with split.held_out=0.5.",
        )
        rates = self._select_rates(impostor_count)
        notes = describe_unmeasurable_rates(rates, impostor_count, "non-mated probe")
        return replace(inputs, notes=[*inputs.notes, *notes])

    def list_probe_indices(self, inputs: IdentificationInputs) -> np.ndarray:
        """Return the indices of the probe images, or of the images in the probe templates."""
        templates = inputs.templates
        return templates.list_image_indices(inputs.probes) if templates else inputs.probes

    def list_sample_attributes(self, inputs: IdentificationInputs) -> pd.DataFrame:
        """Return the identity and the manifest's columns of each probe. A template has none."""
        return pd.DataFrame() if inputs.templates else super().list_sample_attributes(inputs)

    def compute_scores(
        self, inputs: IdentificationInputs, embeddings: Sequence[Embeddings]
    ) -> Scores:
        """Return rank-K, mAP and TPIR@FPIR with their intervals, and their curves.

        The `outcomes` have a row for each probe and each item of `embeddings`.
        """
        weights = compute_group_weights(inputs.similarity_groups, inputs.probes)
        impostor_masks = _list_impostor_masks(inputs)
        impostor_count = min(mask.sum() for mask in impostor_masks)
        rates = self._select_rates(impostor_count)
        rows, outcomes, rank_curves, open_set_curves = [], [], [], []
        for item in embeddings:
            searches = self._search_galleries(inputs, item)
            mate_ranks = _merge_mate_ranks(searches)
            is_mated = np.isfinite(mate_ranks[:, 0])
            scores = compute_probe_scores(mate_ranks[is_mated], sorted({1, *self.ks}))
            table = _describe_probes(inputs, searches, mate_ranks[:, 0])
            table = table.join(pd.DataFrame(scores, np.flatnonzero(is_mated)))
            open_set = OpenSetScorer(searches, impostor_masks, weights)
            for rate in rates:
                if is_far_measurable(rate, impostor_count):
                    table = table.assign(**open_set.compute_outcomes(rate))
            metrics = map(self.result_spec.get_metric, [*scores, *map(format_tpir_name, rates)])
            counts = {
                "mated_probes": is_mated.sum(),
                "non_mated_probes": np.any([~search.is_mated for search in searches], 0).sum(),
                "gallery_size": sum(map(len, inputs.galleries)),
            }
            metric_rows = [summarize_outcomes(table, metric) for metric in metrics]
            metric_rows += [{"metric": name, "value": count} for name, count in counts.items()]
            rows += [{"method": item.method, "distance": item.distance} | r for r in metric_rows]
            outcomes.append(table.assign(method=item.method))
            rank_curve = _build_rank_curve(inputs, mate_ranks[is_mated, 0], weights[is_mated])
            rank_curves.append(pd.DataFrame({"method": item.method, **rank_curve}))
            if impostor_count > 1:
                open_set_curves.append(open_set.build_curve(item.method))
        curves = {CMC_CURVE.filename: rank_curves, OPEN_SET_CURVE.filename: open_set_curves}
        tables = {filename: pd.concat(parts) for filename, parts in curves.items() if parts}
        return Scores(rows=rows, outcomes=pd.concat(outcomes), tables=tables)

    def _select_rates(self, impostor_count: int) -> list[float]:
        if self.false_accept_rates is None:
            return list(_DEFAULT_FALSE_ACCEPT_RATES) if impostor_count else []
        return list(dict.fromkeys(self.false_accept_rates))

    def _search_galleries(
        self, inputs: IdentificationInputs, item: Embeddings
    ) -> list[GallerySearch]:
        vectors, labels, groups = item.vectors, inputs.labels, inputs.similarity_groups
        if inputs.templates:
            vectors = pool_templates(inputs.templates.pooling_matrix, vectors)
        return [
            search_gallery(
                vectors[inputs.probes],
                labels[inputs.probes],
                vectors[gallery],
                labels[gallery],
                item.distance,
                None if groups is None else groups[gallery],
                self.device,
            )
            for gallery in inputs.galleries
        ]


def _list_impostor_masks(inputs: IdentificationInputs) -> list[np.ndarray]:
    """Return a (Q,) mask of each gallery's non-mated probes, with one of each similarity group."""
    representatives = draw_one_per_group(inputs.similarity_groups, inputs.probes, [0])
    is_counted, labels = np.isin(inputs.probes, representatives), inputs.labels
    return [is_counted & ~np.isin(labels[inputs.probes], labels[item]) for item in inputs.galleries]


def _merge_mate_ranks(searches: Sequence[GallerySearch]) -> np.ndarray:
    """Return the (Q, R) ranks of each probe's mates in the one gallery that has any."""
    ranks = np.sort(np.hstack([search.mate_ranks for search in searches]), axis=1)
    return ranks[:, : max(search.mate_ranks.shape[1] for search in searches)]


def _describe_probes(
    inputs: IdentificationInputs,
    searches: Sequence[GallerySearch],
    first_ranks: np.ndarray,
) -> pd.DataFrame:
    """Return a row for each probe with its name, its best mate's rank and its nearest entry."""
    distances = np.array([search.nearest_distances for search in searches])
    pairs = zip(inputs.galleries, searches, strict=True)
    entries = [gallery[search.nearest_indices] for gallery, search in pairs]
    nearest = np.choose(distances.argmin(axis=0), entries)
    columns = {
        "path": inputs.names[inputs.probes],
        "identity": inputs.identities[inputs.probes],
        "mate_rank": np.where(np.isfinite(first_ranks), first_ranks, np.nan),
        "nearest": inputs.names[nearest],
        "nearest_distance": distances.min(axis=0),
    }
    return pd.DataFrame(columns | build_weight_column(inputs.similarity_groups, inputs.probes))


def _build_rank_curve(
    inputs: IdentificationInputs, first_ranks: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the columns of the cumulative match characteristic (CMC) of the mated probes."""
    ranks = np.arange(1, min(_MAX_CURVE_RANK, max(map(len, inputs.galleries))) + 1)
    rates = np.average(first_ranks <= ranks[:, None], axis=1, weights=weights)
    return {"rank": ranks, "rate": 100 * rates}
