"""Evaluates face retrieval: for each query image, all other images are ranked by distance.

It follows the protocol of Dubey and Chakraborty's paper on the average-biased ReLU (AB-ReLU).
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from faceprobe.data.predefined_splits import select_predefined_split
from faceprobe.data.split_units import sample_query_indices
from faceprobe.errors import require_choice
from faceprobe.evaluation.data_source import DataSource
from faceprobe.evaluation.protocol import Embeddings, EvaluationProtocol, ProtocolInputs, Scores
from faceprobe.evaluation.result_specs import RETRIEVAL
from faceprobe.matching.distances import DISTANCES, Device
from faceprobe.matching.groups import build_weight_column
from faceprobe.matching.metrics import RetrievalScores, score_retrieval
from faceprobe.progress import track_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RetrievalInputs(ProtocolInputs):
    """The face images for a retrieval evaluation, and which of them are used as queries.

    Attributes:
        query_indices: (Q,) indices into `faces` of the query images, or None to use every image.
    """

    query_indices: np.ndarray | None


@dataclass(frozen=True, kw_only=True)
class RankedScores(Scores):
    """The scores of a retrieval evaluation, together with each query's nearest neighbors.

    Attributes:
        rankings: Maps each (feature extractor name, distance name) to its per-query scores and
            nearest neighbors.
    """

    rankings: dict[tuple[str, str], RetrievalScores]


@dataclass(frozen=True)
class RetrievalProtocol(EvaluationProtocol):
    """Scores retrieval by ranking all other images by their distance from each query image.

    A retrieved image is correct if it shows the same identity as the query. A group of similar
    images counts as one image, and is not retrieved for its own images.

    Attributes:
        ks: The values of K for the metrics that score the top K results, such as precision at K.
        distances: The names of the distances to rank by, each of which is scored separately. If
            None, each set of embeddings is ranked by its default, `Embeddings.distance`.
        device: The GPU on which to compute the distances. None means the CPU.
        scored_split: The part of a predefined split to score. See `select_predefined_split`.
    """

    result_spec = RETRIEVAL

    ks: Sequence[int] = (1, 5, 10)
    distances: Sequence[str] | None = None
    device: Device = None
    scored_split: str | None = None

    def __post_init__(self) -> None:
        for distance in self.distances or ():
            require_choice("distance", distance, DISTANCES)

    def load_inputs(self, source: DataSource) -> RetrievalInputs:
        """Load the images that the model was not trained on, and select the query images.

        If `dataset.queries_per_person` is set, up to that many queries are sampled from each
        identity. Otherwise every image is a query.
        """
        faces = select_predefined_split(source.load_unseen_faces(), self.scored_split)
        query_count = source.dataset.queries_per_person
        indices = sample_query_indices(faces, query_count, source.seed) if query_count else None
        fingerprints = {"split": faces.compute_fingerprint(indices)}
        return RetrievalInputs(faces=faces, query_indices=indices, fingerprints=fingerprints)

    def compute_scores(
        self, inputs: RetrievalInputs, embeddings: Sequence[Embeddings]
    ) -> RankedScores:
        """Return the mean and per-query retrieval metrics for each item of `embeddings`.

        Each item is scored once for every distance in `self.distances`, or with its default
        distance if `self.distances` is None.
        """
        faces, rows, outcomes, rankings = inputs.faces, [], [], {}
        cases = [
            (item.method, distance, item.vectors)
            for item in embeddings
            for distance in dict.fromkeys(self.distances or [item.distance])
        ]
        for method, distance, vectors in track_progress(cases, "Searching"):
            description = f"descriptor {method}"
            rankings[method, distance] = ranking = score_retrieval(
                vectors,
                faces.labels,
                self.ks,
                distance,
                inputs.query_indices,
                description,
                self.device,
                faces.similarity_groups,
            )
            columns = {"method": method, "distance": distance}
            values = ranking.compute_means() | {
                "queries": len(ranking.query_indices),
                "unmatched_queries": ranking.unmatched_query_count,
            }
            rows += [columns | {"metric": name, "value": value} for name, value in values.items()]
            paths, identities = zip(
                *map(faces.get_name_and_identity, ranking.query_indices), strict=True
            )
            per_query = {name: scores.round(4) for name, scores in ranking.per_query.items()}
            per_query |= build_weight_column(faces.similarity_groups, ranking.query_indices)
            outcomes.append(
                pd.DataFrame({**columns, "path": paths, "identity": identities, **per_query})
            )
        if count := ranking.unmatched_query_count:
            log.info("Excluded %s queries whose identity has no other image.", f"{count:,}")
        return RankedScores(rows=rows, outcomes=pd.concat(outcomes), rankings=rankings)
