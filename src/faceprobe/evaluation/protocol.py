"""The base class for evaluation protocols, their input and output types, and `run_protocol`.

An evaluation protocol, such as verification, selects images and scores their embeddings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from faceprobe.data.faces import FaceDataset
from faceprobe.errors import require
from faceprobe.evaluation.data_source import DataSource
from faceprobe.matching.groups import build_weight_column
from faceprobe.runs.metric_specs import ResultSpec
from faceprobe.runs.results import Row


@dataclass(frozen=True, kw_only=True)
class ProtocolInputs:
    """The images that an evaluation protocol scores, with metadata about them.

    A subclass adds data that is specific to one protocol, such as train/test splits.

    Attributes:
        faces: The N face images for which embeddings are computed.
        fingerprints: Hashes of other inputs that affect the scores, such as a split. They are part
            of the job's hash, so stored results are not reused if one of them changes.
        facts: JSON-compatible metadata that is saved with the job but does not affect its hash.
        notes: Caveats to print with the scores, such as the number of unreadable images.
    """

    faces: FaceDataset
    fingerprints: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Embeddings:
    """The feature vectors that one feature extractor (a descriptor) computed for N face images.

    Attributes:
        method: The descriptor's name, which labels its scores in the results.
        distance: The name of the default distance for comparing the vectors, such as `cosine`.
        vectors: (N, D) float32, one row for each image, in the order of `ProtocolInputs.faces`.
        undegraded_vectors: While the probes' rows of `vectors` are those of degraded images, the
            original (N, D) vectors. Otherwise None.
    """

    method: str
    distance: str
    vectors: np.ndarray
    undegraded_vectors: np.ndarray | None = None

    @property
    def reference_vectors(self) -> np.ndarray:
        """The (N, D) vectors to compare probes with, which are never those of degraded images."""
        return self.vectors if self.undegraded_vectors is None else self.undegraded_vectors


type EmbeddingFunction = Callable[[FaceDataset], Sequence[Embeddings]]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The aggregate and per-sample scores that an evaluation protocol computes.

    A subclass adds the data for that protocol's plots, such as ROC curves.

    Attributes:
        rows: The aggregate scores, as rows of `results.csv`. Each is a dict with at least the keys
            `method`, `metric` and `value`.
        outcomes: The per-sample scores, from which confidence intervals are computed. A row has the
            sample's `path`, its `identity` and a column for each metric.
        tables: Additional tables to write to the job's output directory, keyed by file name.
    """

    rows: list[Row]
    outcomes: pd.DataFrame
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)


class EvaluationProtocol(ABC):
    """The base class for evaluation protocols, which select images and score their embeddings.

    A subclass sets `result_spec`, implements `compute_scores` and takes its options as constructor
    arguments. faceprobe computes and caches the embeddings, saves and logs the scores, and
    generates a report with confidence intervals.

    Attributes:
        result_spec: Declares the metrics that `compute_scores` returns, including their names and
            whether higher or lower values are better.
    """

    result_spec: ClassVar[ResultSpec]

    def load_inputs(self, source: DataSource) -> ProtocolInputs:
        """Load the images to score from `source`: by default, all but the training images."""
        return ProtocolInputs(faces=source.load_unseen_faces())

    @abstractmethod
    def compute_scores(self, inputs: Any, embeddings: Sequence[Embeddings]) -> Scores:
        """Return aggregate and per-sample scores for the metrics that `result_spec` declares.

        Args:
            inputs: The images and other evaluation data that `load_inputs` returned.
            embeddings: The feature vectors of `inputs.faces`, with one item for each feature
                extractor (descriptor) that is evaluated.
        """

    def list_resampling_units(self, inputs: Any) -> list[str]:
        """Return a group label for each scored sample, for computing confidence intervals.

        Samples with the same label are treated as one statistical unit. By default, the label is
        the identity of each image in `inputs.faces`. A protocol that scores pairs returns their
        folds.
        """
        return [sample.record.identity for sample in inputs.faces.samples]

    def list_probe_indices(self, inputs: Any) -> np.ndarray:
        """Return the indices into `inputs.faces` of the probes: by default, of all the images.

        The setting `degradations` applies to these images.
        """
        return np.arange(len(inputs.faces))

    def list_sample_attributes(self, inputs: Any) -> pd.DataFrame:
        """Return the columns that the setting `subgroup` may name, with a row for each outcome.

        By default, these are the identity and the manifest's columns of each probe.
        """
        records = (inputs.faces.samples[index].record for index in self.list_probe_indices(inputs))
        return pd.DataFrame(record.attributes | {"identity": record.identity} for record in records)

    def compute_subgroup_outcomes(
        self, inputs: Any, scores: Any, subgroups: np.ndarray
    ) -> pd.DataFrame:
        """Return the per-sample scores to average within each subgroup: by default, the outcomes.

        Args:
            inputs: What `load_inputs` returned.
            scores: What `compute_scores` returned.
            subgroups: Each sample's subgroup, or "" for a sample that is in none.
        """
        return scores.outcomes

    def average_image_scores(
        self, faces: FaceDataset, scores: Mapping[str, Mapping[str, np.ndarray]]
    ) -> Scores:
        """Average per-image scores, and return a `Scores` with the means and the per-image values.

        A metric that `result_spec` declares as macro-averaged weights all identities equally; any
        other weights all images equally. A group of similar images (`faces.similarity_groups`) has
        the weight of one image, and a score of NaN is omitted.

        Args:
            faces: The N scored images.
            scores: `scores[method][metric]` is the (N,) array of per-image scores, where `method`
                is the name of the evaluated feature extractor and `metric` is the metric's name.
        """
        images = pd.DataFrame(
            map(faces.get_name_and_identity, range(len(faces))), columns=["path", "identity"]
        )
        weight_column = build_weight_column(faces.similarity_groups, np.arange(len(faces)))
        weights, rows, outcomes = weight_column.get("weight", 1.0), [], []
        for method, values_by_metric in scores.items():
            for metric, values in values_by_metric.items():
                require(
                    np.shape(values) == (len(faces),),
                    f"scores[{method!r}][{metric!r}] has shape {np.shape(values)}, but it must be "
                    f"a 1-D array with one score for each of the {len(faces):,} images.",
                )
                series = pd.Series(values, dtype=float)
                is_macro_averaged = self.result_spec.get_metric(metric).spec.is_macro_averaged
                units = faces.labels if is_macro_averaged else np.zeros(len(faces))
                totals = (weights * series).groupby(units).sum()
                means = totals / (weights * series.notna()).groupby(units).sum()
                rows.append({"method": method, "metric": metric, "value": means.mean()})
            outcomes.append(images.assign(method=method, **values_by_metric, **weight_column))
        return Scores(rows=rows, outcomes=pd.concat(outcomes))


def run_protocol(
    protocol: EvaluationProtocol,
    inputs: ProtocolInputs,
    embeddings: Sequence[Embeddings],
) -> Scores:
    """Return the scores that `protocol` gives to the embeddings of `inputs.faces`.

    Args:
        protocol: The evaluation protocol that computes the scores.
        inputs: The images and other evaluation data that `protocol.load_inputs` returned.
        embeddings: The feature vectors of `inputs.faces`, with one item for each feature extractor.

    Raises:
        UserError: The scores include none of the metrics that `protocol.result_spec` declares.
    """
    scores = protocol.compute_scores(inputs, embeddings)
    result_spec, names = protocol.result_spec, dict.fromkeys(row["metric"] for row in scores.rows)
    require(
        result_spec.select_headline_metrics([result_spec.get_metric(name) for name in names]),
        f"{type(protocol).__name__}.compute_scores returned the metrics {list(names)}, but none of "
        "them is declared in the class's result_spec.metrics. Use the same metric names in both.",
    )
    return scores
