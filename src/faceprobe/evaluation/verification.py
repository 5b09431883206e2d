"""Evaluates 1:1 face verification, which decides whether two images show the same identity.

Accuracy is cross-validated: each fold of pairs uses the distance threshold that is most accurate on
the other folds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from faceprobe.data.pair_dataset import PairDataset
from faceprobe.data.recropped_images import count_recropped_images
from faceprobe.data.sources.pairs import PairList
from faceprobe.errors import require
from faceprobe.evaluation.data_source import DataSource
from faceprobe.evaluation.protocol import Embeddings, EvaluationProtocol, ProtocolInputs, Scores
from faceprobe.evaluation.rates import ROC_FILENAME, build_roc_table, describe_unmeasurable_rates
from faceprobe.evaluation.result_specs import VERIFICATION
from faceprobe.formatting import format_count
from faceprobe.matching.distances import Device, compute_paired_distances
from faceprobe.matching.thresholds import (
    compute_equal_error_rate,
    compute_roc_auc,
    compute_tar_at_far,
    compute_threshold_at_far,
    find_max_accuracy_threshold,
    is_far_measurable,
)
from faceprobe.runs.results import Row

_PAIR_BATCH_SIZE = 1024


@dataclass(frozen=True, kw_only=True)
class VerificationInputs(ProtocolInputs):
    """The face images and the image pairs for a verification evaluation.

    Attributes:
        pair_dataset: Each pair's two indices into `faces`, its cross-validation fold, and whether
            both images show the same identity.
        trained_pair_count: The number of pairs that show an identity the model was trained on.
    """

    pair_dataset: PairDataset
    trained_pair_count: int = 0


@dataclass(frozen=True, kw_only=True)
class VerificationScores(Scores):
    """The scores of a verification evaluation, together with the distances that they are from.

    Attributes:
        distances: Maps each feature extractor's name to the (P,) distances of the pairs.
    """

    distances: dict[str, np.ndarray]


@dataclass(frozen=True)
class VerificationProtocol(EvaluationProtocol):
    """Scores how well a distance threshold separates same-identity from different-identity pairs.

    Attributes:
        pairs: The path of the verification pair list. If None, the data set's official list is
            used.
        false_accept_rates: The false accept rates, as fractions, at which to report the true accept
            rate (TAR@FAR).
        device: The GPU on which to compute the distances. None means the CPU.
        training_crop_method: The face detector that cropped the model's training images.
    """

    result_spec = VERIFICATION

    pairs: Path | None = None
    false_accept_rates: Sequence[float] = ()
    device: Device = None
    training_crop_method: str = "none"

    def load_inputs(self, source: DataSource) -> VerificationInputs:
        """Load the verification pair list `self.pairs` and the face images that it refers to.

        Raises:
            UserError: The evaluated model was trained on one of those images.
        """
        pair_dataset = source.load_pairs(self.pairs)
        faces, trained, notes = pair_dataset.faces, source.trained_images, []
        seen_count = trained.compute_seen_face_mask(faces).sum() or count_recropped_images(
            faces, trained, self.training_crop_method
        )
        require(
            not seen_count,
            f"The model was trained on at least {seen_count} of the images in the verification "
            f"pair list ({self.pairs or source.dataset.name}), which would inflate its scores. Set "
            "pairs to another pair list or, in `faceprobe verify`, set include_trained=true to "
            "allow this.",
        )
        identity_count, trained_pair_count = pair_dataset.count_overlap(trained.identities)
        if identity_count:
            notes.append(
                f"Judging by their names, the model was trained on "
                f"{format_count(identity_count, 'identity', 'identities')} in this list, shown in "
                f"{trained_pair_count:,} of its {len(pair_dataset.pair_indices):,} pairs. The "
                "scores overstate its accuracy on unseen identities."
            )
        if undetected_count := sum(not sample.is_detected for sample in faces.samples):
            notes.append(
                f"No face was found in {undetected_count:,} of {len(faces):,} images; they were "
                "used whole."
            )
        if excluded_count := pair_dataset.excluded_pair_count:
            notes.append(
                f"Excluded {format_count(excluded_count, 'pair')} with an unreadable image."
            )
        fingerprints = {"images": pair_dataset.compute_fingerprint()}
        impostor_count = int((~pair_dataset.pairs.is_genuine).sum())
        rate_notes = describe_unmeasurable_rates(
            self.false_accept_rates, impostor_count, "impostor pair"
        )
        if rate_notes:  # A finished job without this key has a number for such a rate.
            fingerprints["unmeasurable_rates"] = "omitted"
        return VerificationInputs(
            faces=faces,
            pair_dataset=pair_dataset,
            trained_pair_count=trained_pair_count,
            fingerprints=fingerprints,
            # A list names no identities, and a paper's counts are those of its retrieval set.
            facts={"people": None, "paper_counts": None, "pairs": len(pair_dataset.pair_indices)},
            notes=notes + rate_notes,
        )

    def compute_scores(
        self, inputs: VerificationInputs, embeddings: Sequence[Embeddings]
    ) -> VerificationScores:
        """Return accuracy, ROC AUC, equal error rate and TAR@FAR for each item of `embeddings`.

        The result's `outcomes` table has each pair's accuracy, 0 or 100. Its `identity` column
        holds the pair's cross-validation fold, because confidence intervals are computed over
        folds.
        """
        pair_dataset, pairs = inputs.pair_dataset, inputs.pair_dataset.pairs
        counts = {
            "pairs": len(pairs.names),
            "images": len(inputs.faces),
            "images_without_face": sum(not item.is_detected for item in inputs.faces.samples),
            "pairs_left_out": pair_dataset.excluded_pair_count,
        }
        if inputs.trained_pair_count:
            counts["pairs_with_trained_identity"] = inputs.trained_pair_count
        table = pd.DataFrame(pairs.names, columns=["path1", "path2"])
        table = table.assign(same=pairs.is_genuine, fold=pairs.folds)
        folds = pd.DataFrame({"identity": self.list_resampling_units(inputs)})
        rows, outcomes, curves = [], [], []
        for item in embeddings:
            table[item.method] = distances = _compute_distances(
                item, pair_dataset.pair_indices, self.device
            )
            is_correct = compute_pair_correctness(distances, pairs)
            metric_rows = self._compute_metric_rows(distances, is_correct, pairs)
            metric_rows += [{"metric": name, "value": count} for name, count in counts.items()]
            rows += [{"method": item.method, "distance": item.distance} | r for r in metric_rows]
            outcomes.append(folds.assign(method=item.method, accuracy=100.0 * is_correct))
            genuine, impostor = distances[pairs.is_genuine], distances[~pairs.is_genuine]
            curves.append(build_roc_table(item.method, genuine, impostor))
        return VerificationScores(
            rows=rows,
            outcomes=pd.concat(outcomes),
            tables={"pairs.csv": table, ROC_FILENAME: pd.concat(curves)},
            distances={item.method: table[item.method].to_numpy() for item in embeddings},
        )

    def list_probe_indices(self, inputs: VerificationInputs) -> np.ndarray:
        """Return the indices into `inputs.faces` of the images that are the second of a pair."""
        return np.unique(inputs.pair_dataset.pair_indices[:, 1])

    def list_sample_attributes(self, inputs: VerificationInputs) -> pd.DataFrame:
        """Return the attributes of each pair, from the pair list and from a manifest."""
        return inputs.pair_dataset.list_attributes()

    def compute_subgroup_outcomes(
        self, inputs: VerificationInputs, scores: VerificationScores, subgroups: np.ndarray
    ) -> pd.DataFrame:
        """Return each pair's outcomes at its subgroup's threshold, and at shared thresholds.

        `accuracy` treats each subgroup as a pair list of its own, as RFW does. `shared_accuracy`
        uses the cross-validated threshold of all pairs. `fmr_at_RATE` and `fnmr_at_RATE` use the
        threshold at which the impostor pairs of the whole list are accepted at RATE.

        Args:
            inputs: The pairs.
            scores: Their outcomes and distances.
            subgroups: Each pair's subgroup, or "" for a pair that is in none.
        """
        pairs, tables = inputs.pair_dataset.pairs, []
        for method, outcomes in scores.outcomes.groupby("method", sort=False):
            distances, columns = scores.distances[str(method)], {}
            impostor = distances[~pairs.is_genuine]
            for rate in self.false_accept_rates:
                errors = np.full(len(distances), np.nan)
                if is_far_measurable(rate, len(impostor)):
                    is_accepted = distances < compute_threshold_at_far(impostor, rate)
                    errors = 100.0 * (is_accepted != pairs.is_genuine)
                columns[f"fmr_at_{rate:g}"] = np.where(pairs.is_genuine, np.nan, errors)
                columns[f"fnmr_at_{rate:g}"] = np.where(pairs.is_genuine, errors, np.nan)
            accuracy = np.empty(len(distances))
            for indices in outcomes.groupby(subgroups).indices.values():
                subgroup = distances[indices], pairs.is_genuine[indices], pairs.folds[indices]
                accuracy[indices] = 100 * _cross_validate_threshold(*subgroup)
            tables.append(
                outcomes.assign(accuracy=accuracy, shared_accuracy=outcomes.accuracy, **columns)
            )
        return pd.concat(tables)

    def list_resampling_units(self, inputs: VerificationInputs) -> list[str]:
        """Return each pair's cross-validation fold, as a label such as "fold 3".

        Confidence intervals treat the pairs of one fold as one statistical unit.
        """
        return [f"fold {fold}" for fold in inputs.pair_dataset.pairs.folds]

    def _compute_metric_rows(
        self, distances: np.ndarray, is_correct: np.ndarray, pairs: PairList
    ) -> list[Row]:
        """Return the `results.csv` rows of the verification metrics, with values in percent.

        Each fold gets its accuracy and, if it has both genuine and impostor pairs, its ROC AUC and
        equal error rate. The last rows cover all pairs: the equal error rate, and the true accept
        rate at each of `self.false_accept_rates`, which is NaN if that rate is not measurable.
        """
        rows: list[Row] = []
        for fold in np.unique(pairs.folds).tolist():
            in_fold = pairs.folds == fold
            fold_pairs = distances[in_fold], pairs.is_genuine[in_fold]
            rates = {"accuracy": is_correct[in_fold].mean()}
            if len(set(pairs.is_genuine[in_fold])) == 2:
                rates["auc"] = compute_roc_auc(*fold_pairs)
                rates["equal_error_rate_by_fold"] = compute_equal_error_rate(*fold_pairs)
            rows += [{"metric": m, "split": fold, "value": 100 * rate} for m, rate in rates.items()]
        overall = [("equal_error_rate", compute_equal_error_rate(distances, pairs.is_genuine))]
        genuine, impostor = distances[pairs.is_genuine], distances[~pairs.is_genuine]
        for far in self.false_accept_rates:
            overall.append((f"true_accepts_at_{far:g}", compute_tar_at_far(genuine, impostor, far)))
        return rows + [{"metric": metric, "value": 100 * rate} for metric, rate in overall]


def compute_pair_correctness(distances: np.ndarray, pairs: PairList) -> np.ndarray:
    """Return a (P,) bool array: whether a distance threshold classifies each pair correctly.

    The pairs of each fold are classified with the threshold that is most accurate on the other
    folds.

    Args:
        distances: (P,) the distance between the two images of each pair.
        pairs: Each pair's cross-validation fold, and whether its images show the same identity.
    """
    outcomes = _cross_validate_threshold(distances, pairs.is_genuine, pairs.folds)
    is_undecided = np.isnan(outcomes)
    fold = pairs.folds[is_undecided.argmax()]
    require(
        not is_undecided.any(),
        f"No distance threshold can be selected for fold {fold} of the verification pair list, "
        "because the other folds do not include both genuine (same-identity) and impostor "
        "(different-identity) pairs. Put pairs of each kind in at least two folds.",
    )
    return outcomes == 1


def _cross_validate_threshold(
    distances: np.ndarray, is_genuine: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Return 1 or 0 for each pair's correctness, or NaN if the other folds have only one class."""
    outcomes = np.full(len(distances), np.nan)
    for fold in np.unique(folds):
        in_fold = folds == fold
        if 0 < is_genuine[~in_fold].sum() < (~in_fold).sum():
            threshold = find_max_accuracy_threshold(distances[~in_fold], is_genuine[~in_fold])
            outcomes[in_fold] = (distances[in_fold] < threshold) == is_genuine[in_fold]
    return outcomes


def _compute_distances(
    embeddings: Embeddings, pair_indices: np.ndarray, device: Device
) -> np.ndarray:
    batches = np.split(pair_indices, range(_PAIR_BATCH_SIZE, len(pair_indices), _PAIR_BATCH_SIZE))
    references, probes = embeddings.reference_vectors, embeddings.vectors
    return np.concatenate(
        [
            compute_paired_distances(references[first], probes[second], embeddings.distance, device)
            for first, second in map(np.transpose, batches)
        ]
    )
