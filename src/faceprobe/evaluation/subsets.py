"""Adds scores by subgroup and under degradations to those of any evaluation protocol.

They are the rows of `results.csv` that have a `subset`, such as `sex=female` or `blur=2`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from faceprobe.data.degradation_levels import DegradationLevel, degrade_faces
from faceprobe.errors import require
from faceprobe.evaluation.protocol import (
    EmbeddingFunction,
    Embeddings,
    EvaluationProtocol,
    ProtocolInputs,
    Scores,
)
from faceprobe.evaluation.subgroups import compute_subgroup_rows, select_subgroups
from faceprobe.formatting import format_count
from faceprobe.runs.results import ROW_SETTINGS, Row
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class SubsetScorer:
    """Computes a protocol's scores for each subgroup and for each degradation level.

    Attributes:
        protocol: The evaluation protocol.
        inputs: What `protocol.load_inputs` returned.
        column: The attribute that defines the subgroups, or None.
        subgroups: Each scored sample's value of that attribute, or "" if it has none.
        levels: The degradations, each at one strength.
        probe_indices: The indices into `inputs.faces` of the images to degrade.
        seed: The seed of the random degradations.
    """

    protocol: EvaluationProtocol
    inputs: ProtocolInputs
    column: str | None = None
    subgroups: np.ndarray = field(default_factory=lambda: np.empty(0, object))
    levels: Sequence[DegradationLevel] = ()
    probe_indices: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    seed: int = 0

    def with_subgroups(self, column: str | None, dataset_name: str) -> Self:
        """Return a scorer that also scores each value of the samples' attribute `column`."""
        if column is None:
            return self
        attributes = self.protocol.list_sample_attributes(self.inputs)
        subgroups = select_subgroups(attributes, column, dataset_name)
        return replace(self, column=column, subgroups=subgroups)

    def with_degradations(self, levels: Sequence[DegradationLevel], seed: int) -> Self:
        """Return a scorer that also scores the probes at each of `levels`, drawn with `seed`."""
        if not levels:
            return self
        probe_indices = np.asarray(self.protocol.list_probe_indices(self.inputs))
        return replace(self, levels=levels, probe_indices=probe_indices, seed=seed)

    @property
    def fingerprints(self) -> dict[str, Any]:
        """The subgroups and the strengths, as inputs of the job's hash. Empty without either."""
        fingerprints: dict[str, Any] = {}
        if self.column:
            fingerprints["subgroups"] = compute_digest(self.subgroups.tolist())
        if self.levels:
            fingerprints["degradations"] = [list(level) for level in self.levels]
        return fingerprints

    @property
    def notes(self) -> list[str]:
        """A caveat if some samples are in no subgroup."""
        if not (unassigned_count := int((self.subgroups == "").sum())):
            return []
        return [
            f"The scores by {self.column} omit {unassigned_count:,} of "
            f"{format_count(len(self.subgroups), 'sample')}, which have no single value for it."
        ]

    def compute_rows(
        self, scores: Scores, embeddings: Sequence[Embeddings], embed: EmbeddingFunction
    ) -> list[Row]:
        """Return the `results.csv` rows of all subgroups and degradation levels.

        Args:
            scores: The protocol's scores for `embeddings`.
            embeddings: The feature vectors of the undegraded `inputs.faces`.
            embed: The function that computed `embeddings`.
        """
        rows = list(self._iter_subgroup_rows(scores))
        for level in self.levels:
            probes = embed(degrade_faces(self.inputs.faces, self.probe_indices, level, self.seed))
            degraded = list(map(self._replace_probes, embeddings, probes, strict=True))
            labels = {
                "subset": f"{level.name}={level.strength:g}",
                "degradation": level.name,
                "strength": level.strength,
                "severity": level.severity,
            }
            rows += [
                row | labels for row in self.protocol.compute_scores(self.inputs, degraded).rows
            ]
        return rows

    def _iter_subgroup_rows(self, scores: Scores) -> Iterator[Row]:
        if self.column is None:
            return
        outcomes = self.protocol.compute_subgroup_outcomes(self.inputs, scores, self.subgroups)
        keys = [key for key in ROW_SETTINGS if key in outcomes]
        for values, samples in outcomes.groupby(keys, sort=False):
            require(
                len(samples) == len(self.subgroups),
                f"{type(self.protocol).__name__}.list_sample_attributes returned "
                f"{len(self.subgroups):,} rows, but a method has {len(samples):,} outcomes. "
                f"subgroup={self.column} needs one row for each outcome.",
            )
            # A report identifies a method by all its settings, and `outcomes` may have fewer.
            method = dict(zip(keys, values, strict=True))
            overall = next(row for row in scores.rows if method.items() <= row.items())
            settings = {key: overall[key] for key in ROW_SETTINGS if key in overall}
            spec = self.protocol.result_spec
            for row in compute_subgroup_rows(samples, self.subgroups, self.column, spec):
                yield settings | row

    def _replace_probes(self, original: Embeddings, probes: Embeddings) -> Embeddings:
        vectors = np.array(original.vectors)
        vectors[self.probe_indices] = probes.vectors
        return replace(original, vectors=vectors, undegraded_vectors=original.vectors)
