"""Evaluates identity classification on repeated train/test splits, for `faceprobe classify`.

It follows the protocol of Arora, Vishwakarma and Garg's paper on radial basis function (RBF)
networks. PCA and the classifier are fitted only on the training images of each split, of
which each group of similar images contributes one.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from faceprobe.data.faces import FaceDataset
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import Split, split_faces
from faceprobe.errors import require
from faceprobe.evaluation.data_source import DataSource
from faceprobe.evaluation.pipelines import Trial
from faceprobe.evaluation.protocol import Embeddings, EvaluationProtocol, ProtocolInputs, Scores
from faceprobe.evaluation.result_specs import CLASSIFICATION
from faceprobe.matching.dct import compute_block_dct, compute_vector_dct
from faceprobe.matching.groups import build_weight_column, compute_group_weights, draw_one_per_group
from faceprobe.matching.pca import PCA, normalize_signs, project_onto_row_span
from faceprobe.matching.rbf_classifier import RBFClassifier
from faceprobe.matching.search import nearest
from faceprobe.progress import track_progress
from faceprobe.runs.results import Row
from faceprobe.storage.digests import compute_digest

MAX_ELEMENT_COUNT = 500_000_000  # Images times dimensions, held in float64.
_UNKNOWN_LABEL = -1

type LabeledSplits = Sequence[tuple[Row, Split]]  # Each split with its columns in results.csv.
type _PCACache = dict[tuple[object, ...], Tensor]


@dataclass(frozen=True, kw_only=True)
class ClassificationInputs(ProtocolInputs):
    """The face images to classify, together with their train/test splits.

    Attributes:
        splits: One `(columns, split)` pair for each distinct split, where `columns` holds the
            values that identify the split in `results.csv`.
    """

    splits: LabeledSplits


class _InputSpec(NamedTuple):
    """Identifies the preprocessing that is computed once and reused for every train/test split.

    Attributes:
        source: The name of the input features: `pixels`, `backbone` or a descriptor's name.
        block_fraction: The fraction of coefficients that the block DCT retains, or None if the
            pipeline has no block DCT.
        preserves_axes: Whether the next step depends on the coordinate axes. If so, the vectors
            must not be rotated into fewer dimensions to save time.
    """

    source: str
    block_fraction: float | None
    preserves_axes: bool

    @classmethod
    def from_trial(cls, trial: Trial) -> _InputSpec:
        steps = _get_per_split_steps(trial)
        is_per_dimension = trial.rbf is not None and trial.rbf.spread == "per_dimension"
        fraction = trial.dct_fraction if "block_dct" in trial.pipeline.steps else None
        preserves_axes = steps[0] == "dct" if steps else is_per_dimension
        return cls(trial.pipeline.source, fraction, preserves_axes)


@dataclass(frozen=True)
class ClassificationProtocol(EvaluationProtocol):
    """Measures how often classifiers assign test images to the wrong identity.

    Every classifier configuration is fitted and tested on the same train/test splits.

    Attributes:
        trials: The configurations to evaluate. Each is a pipeline (features, transforms and a
            classifier) with one combination of hyperparameter values.
        sources: For each item of the `embeddings` passed to `compute_scores`, in order, the
            `Pipeline.source` name that refers to it.
        split: How to divide each identity's images between training and testing.
        repeat_count: The number of times to draw a random split, or a random set of k folds.
        training_image_counts: The numbers of training images per identity to evaluate, each in
            place of `split.train`. If None, `split.train` is used.
        false_accept_rate: The fraction of the images of unknown identities that an RBF classifier
            is calibrated to accept. If set, its false reject rate is also reported, as is its false
            accept rate on any held-out identities. If None, no image is rejected.
    """

    result_spec = CLASSIFICATION

    trials: Sequence[Trial]
    sources: Sequence[str]
    split: SplitConfig
    repeat_count: int
    training_image_counts: Sequence[int] | None = None
    false_accept_rate: float | None = None

    def load_inputs(self, source: DataSource) -> ClassificationInputs:
        """Load the images that the model was not trained on, and draw train/test splits of them."""
        faces = source.load_unseen_faces()
        known_identities = source.trained_images.identities.intersection(faces.identities)
        splits = self._draw_splits(faces, known_identities)
        fingerprints = {"split": splits[0][1].compute_fingerprints(faces)}
        if self.split.held_out and known_identities:  # They may change only a later split.
            fingerprints["known_identities"] = [compute_digest(sorted(known_identities))]
        return ClassificationInputs(
            faces=faces,
            splits=splits,
            fingerprints=fingerprints,
            facts=_describe_splits(faces, splits),
        )

    def compute_scores(
        self, inputs: ClassificationInputs, embeddings: Sequence[Embeddings]
    ) -> Scores:
        """Fit and test each classifier configuration in `self.trials` on each train/test split.

        The result's `rows` hold the error rates, in percent. Its `outcomes` table has a row for
        each test image of each split, in which the column `error_N` is 100 if `self.trials[N]`
        misclassified the image, and 0 otherwise.
        """
        faces, sources = inputs.faces, dict(zip(self.sources, embeddings, strict=True))
        trials_by_input = defaultdict(list)
        for index, trial in enumerate(self.trials):
            trials_by_input[_InputSpec.from_trial(trial)].append((index, trial))
        rows: list[Row] = []
        errors = defaultdict(list)
        for spec, trials in trials_by_input.items():
            vectors = _compute_input_vectors(sources[spec.source], spec, faces.median_crop_shape)
            description = f"Classifying with {trials[0][1].pipeline.name}"
            for split_columns, split in track_progress(inputs.splits, description):
                train_indices = torch.from_numpy(split.train)
                pca_cache: _PCACache = {}
                for index, trial in trials:
                    features = _apply_steps(vectors, trial, train_indices, pca_cache)
                    is_wrong, scores = _score_trial(
                        features.numpy(), faces, split, trial, self.false_accept_rate
                    )
                    errors[index].append(is_wrong)
                    columns = trial.to_columns() | split_columns | {"trial": index}
                    rows += [columns | {"metric": m, "value": v} for m, v in scores.items()]
        order = {trial.pipeline.name: index for index, trial in enumerate(self.trials)}
        rows.sort(key=lambda row: order[row["method"]])
        return Scores(rows=rows, outcomes=_build_outcome_table(faces, inputs.splits, errors))

    def _draw_splits(self, faces: FaceDataset, known_identities: Set[str]) -> LabeledSplits:
        is_predefined, counts = bool(faces.samples[0].record.split), self.training_image_counts
        require(
            self.split.train != "all",
            "split.train=all leaves no test images to classify. Set split.train to a number or a "
            "fraction of each identity's images, such as 0.5.",
        )
        require(
            not (is_predefined and counts),
            f"training_images={counts} cannot be applied, because the data set has a predefined "
            "train/test split. Remove the training_images setting.",
        )
        require(
            not (self.split.folds and counts),
            f"split.folds={self.split.folds} and training_images={counts} both determine the "
            "number of training images per identity. Remove one of the two settings.",
        )
        configs = [
            ({"training_images": count}, replace(self.split, train=count))
            for count in dict.fromkeys(counts or ())
        ]
        distinct: dict[tuple[object, ...], tuple[Row, Split]] = {}  # A repeated split counts once.
        for columns, config in configs or [({}, self.split)]:
            folds = range(config.folds) if config.folds and config.fold is None else [config.fold]
            repeats = range(1 if is_predefined else self.repeat_count)
            for index, (repeat, fold) in enumerate(product(repeats, folds)):
                split = split_faces(faces, replace(config, fold=fold), repeat, known_identities)
                key = config.train, split.train.tobytes(), split.val.tobytes()
                # Similar images would each add a term to the PCA and a center to the RBF network.
                train = draw_one_per_group(
                    faces.similarity_groups, split.train, [config.seed, repeat]
                )
                split = replace(split, train=train)
                distinct.setdefault(key, (columns | {"split": index}, split))
        return list(distinct.values())


def _describe_splits(faces: FaceDataset, splits: LabeledSplits) -> dict[str, Any]:
    """Return the sizes of the train/test `splits`, to be stored in the job's metadata.

    `test_to_train` gives the ratio of test to training images, and `training_images` lists the
    distinct numbers of training images per identity. Both are dicts keyed by the requested number
    of training images per identity, as a string, or by "" if no number was requested.
    """
    by_count = {str(columns.get("training_images", "")): split for columns, split in splits}
    return {
        "test_to_train": {key: len(item.val) / len(item.train) for key, item in by_count.items()},
        "training_images": {
            key: sorted(set(np.unique(faces.labels[item.train], return_counts=True)[1].tolist()))
            for key, item in by_count.items()
        },
    }


def _build_outcome_table(
    faces: FaceDataset, splits: LabeledSplits, errors: Mapping[int, list[np.ndarray]]
) -> pd.DataFrame:
    split_columns = pd.DataFrame([columns for columns, _ in splits])
    images = pd.DataFrame(
        map(faces.get_name_and_identity, range(len(faces))), columns=["path", "identity"]
    )
    error_columns = {
        f"error_{index}": np.uint8(100) * np.concatenate(errors[index]) for index in sorted(errors)
    }
    weights = [build_weight_column(faces.similarity_groups, split.val) for _, split in splits]
    tables = (
        split_columns.loc[split_columns.index.repeat([len(split.val) for _, split in splits])],
        images.loc[np.concatenate([split.val for _, split in splits])],
        pd.DataFrame(error_columns),
        pd.concat(map(pd.DataFrame, weights)),
    )
    return pd.concat([table.reset_index(drop=True) for table in tables], axis=1)


def _get_per_split_steps(trial: Trial) -> list[str]:
    return [step for step in trial.pipeline.steps if step != "block_dct"]


def _compute_input_vectors(
    embeddings: Embeddings, spec: _InputSpec, image_shape: tuple[int, int]
) -> Tensor:
    source = embeddings.vectors
    require(
        source.size <= MAX_ELEMENT_COUNT,
        f"{len(source):,} images with {source.shape[1]:,} features each exceed the limit of "
        f"{MAX_ELEMENT_COUNT:,} values in total for `faceprobe classify`. Use fewer images, or "
        "shorter feature vectors, such as with pipelines=deep_rbf backbone=mobilefacenet.",
    )
    vectors = torch.from_numpy(source.astype(np.float64))
    if spec.block_fraction is not None:
        vectors = compute_block_dct(vectors.reshape(-1, *image_shape), spec.block_fraction)
    return vectors if spec.preserves_axes else project_onto_row_span(vectors)


def _apply_steps(
    vectors: Tensor, trial: Trial, train_indices: Tensor, pca_cache: _PCACache
) -> Tensor:
    """Return the (N, D) `vectors` after the PCA and vector DCT steps of `trial.pipeline`.

    PCA is fitted only on the rows at `train_indices`. `pca_cache` stores the projections on all
    components, keyed by the steps before the PCA, so that calls with the same `vectors` and
    `train_indices` can reuse them.
    """
    applied: tuple[object, ...] = ()
    for step in _get_per_split_steps(trial):
        if step == "pca":
            if applied not in pca_cache:
                scores = PCA.fit(vectors[train_indices]).transform(vectors)
                pca_cache[applied] = normalize_signs(scores, train_indices)
            vectors = pca_cache[applied][:, : trial.dimensions]
            applied += (step, trial.dimensions)
        else:
            assert trial.dct_fraction is not None
            vectors = compute_vector_dct(vectors, trial.dct_fraction)
            applied += (step, trial.dct_fraction)
    return vectors


def _score_trial(
    features: np.ndarray, faces: FaceDataset, split: Split, trial: Trial, far: float | None
) -> tuple[np.ndarray, dict[str, float]]:
    """Fit the classifier of `trial` on the rows `split.train`, and test it on `split.val`.

    Returns:
        A bool array that marks the misclassified test images, and a dict of rates in percent. The
        dict has `error`. For an RBF classifier with a target false accept rate `far`, it also has
        `false_rejects` and, if `split` has held-out identities, `false_accepts`.
    """

    def compute_percentage(mask: np.ndarray, indices: np.ndarray) -> float:
        weights = compute_group_weights(faces.similarity_groups, indices)
        return float(100 * weights[mask].sum() / weights.sum())

    labels = faces.labels
    train_features, train_labels, scores = features[split.train], labels[split.train], {}
    if trial.rbf is None:
        indices = nearest(features[split.val], train_features, 1, "euclidean")[1]
        predicted = train_labels[indices[:, 0]]
    else:
        classifier = RBFClassifier(
            **asdict(trial.rbf), false_accept_rate=far, unknown=_UNKNOWN_LABEL
        )
        classifier.fit(train_features, train_labels)
        if far is not None:
            is_rejected = classifier.predict(features[split.val]) == _UNKNOWN_LABEL
            scores["false_rejects"] = compute_percentage(is_rejected, split.val)
            if len(split.held_out):
                is_accepted = classifier.predict(features[split.held_out]) != _UNKNOWN_LABEL
                scores["false_accepts"] = compute_percentage(is_accepted, split.held_out)
            classifier.threshold_ = None  # `error` is the closed-set error, as for any pipeline.
        predicted = classifier.predict(features[split.val])
    is_wrong = predicted != labels[split.val]
    return is_wrong, scores | {"error": compute_percentage(is_wrong, split.val)}
