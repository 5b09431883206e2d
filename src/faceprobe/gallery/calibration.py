"""Fits a gallery's match threshold to a target false-accept rate, using its labeled faces."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from faceprobe.gallery.identities import MARGIN_RANK, IdentityIndex
from faceprobe.gallery.quality import compute_lower_outlier_bound
from faceprobe.inference.calibration import Calibration
from faceprobe.matching.distances import ValidatedVectors, iter_distance_bands
from faceprobe.matching.thresholds import compute_threshold_at_far

MAX_PROBES = 4000
MIN_IDENTITIES = 20

_TAIL_PROBE_COUNT = 100
_MIN_EXTRAPOLATED_THRESHOLD = 1e-6  # A photo must always match itself.
_HUB_OUTLIER_DEVIATIONS = 4


@dataclass(frozen=True)
class Threshold:
    """The distance limits that decide whether a gallery face is accepted as a query's match.

    The gallery file stores these fields by name.

    Attributes:
        value: The distance that a match must be below. If None, no match is accepted.
        false_accept_rate: The target fraction of searches for an identity that is not in the
            gallery that nevertheless return an accepted match.
        source: How `value` was obtained, for display.
        margin: The minimum difference between the query's distance to the third nearest identity
            and its distance to an accepted match.
        crowded_below: If three identities are all nearer to a query than this distance, the query
            is treated as a low-quality image and gets no match.
    """

    value: float | None
    false_accept_rate: float
    source: str
    margin: float = 0.0
    crowded_below: float = 0.0

    def __str__(self) -> str:
        value = "" if self.value is None else f"{self.value:.4g}, "
        return f"Threshold: {value}{self.source}."


def fit_threshold(
    vectors: np.ndarray,
    identities: Sequence[str],
    distance: str,
    false_accept_rate: float,
    calibration: Calibration | None = None,
    is_fine_tuned: bool = False,
    trained_identities: Container[str] = (),
) -> Threshold:
    """Return the match threshold at which a gallery search has the given false-accept rate.

    Labeled faces serve as impostor queries: each is searched against the faces of all other
    identities. The rate is per search, not per pair, so the threshold decreases as the gallery
    grows. With too few labeled faces, the threshold is extrapolated from a normal distribution of
    the impostor distances, or taken from `calibration`.

    Args:
        vectors: (N, D) embeddings of the gallery's faces.
        identities: The label of each face, or "" if it has none.
        distance: The name of the distance metric, such as `cosine`.
        false_accept_rate: The fraction of impostor searches that may find an accepted match.
        calibration: Default thresholds measured on the pretrained backbone, or None if there are
            none for this backbone and preprocessing.
        is_fine_tuned: Whether the model differs from the pretrained one. If true, `calibration`
            can lower a threshold, but is never its only source.
        trained_identities: The identities that the model was trained on. Training separates them
            further than any impostor is from them, so their faces are not used as impostors.
    """
    index = IdentityIndex(identities)
    labeled = np.flatnonzero(index.labels >= 0)
    is_untrained = np.array([name not in trained_identities for name in index.names], bool)
    untrained = labeled[is_untrained[index.labels[labeled]]]
    if len(labeled) and not len(untrained):
        source = (
            "none, since the model was trained on every indexed identity, so that none of them can "
            "stand in for an impostor; index other identities too, or set threshold= in search"
        )
        return Threshold(None, false_accept_rate, source)
    probes, identity_count = (
        untrained[_sample_by_identity(index.labels[untrained])],
        is_untrained.sum(),
    )
    # An unlabeled face may show any identity, so it cannot count as an impostor here. In a search
    # it is one more chance of a false match, and the reduced rate allows for that.
    labeled_rate = false_accept_rate * len(labeled) / max(len(identities), 1)
    rate_per_pair = false_accept_rate / max(len(identities), 1)
    default = calibration.interpolate_threshold(rate_per_pair) if calibration else np.inf
    if identity_count >= MIN_IDENTITIES and len(probes) * labeled_rate >= 1:
        rows = _iter_impostor_distances(vectors, index, probes, distance)
        ranked = np.array([row[index.find_nearest_per_identity(row)] for row in rows])
        nearest, third_nearest = ranked[:, 0], ranked[:, MARGIN_RANK - 1]
        # A degraded face that the quality checks miss is a hub: it is near to several identities.
        hub_distance = compute_lower_outlier_bound(third_nearest, _HUB_OUTLIER_DEVIATIONS)
        value = compute_threshold_at_far(nearest[third_nearest >= hub_distance], labeled_rate)
        margin = -compute_threshold_at_far(nearest - third_nearest, false_accept_rate)
        source = (
            f"fitted on {len(probes):,} faces of {identity_count:,} identities to accept "
            f"{false_accept_rate:.2%} of impostors"
        )
        if is_fine_tuned and default < value:
            value = default
            source = "the pretrained backbone's, which is stricter than the fitted one"
        return Threshold(value, false_accept_rate, source, margin, hub_distance)

    estimates: dict[str, float] = {}
    if len(index.names) >= 2:
        rows = _iter_impostor_distances(vectors, index, probes[:_TAIL_PROBE_COUNT], distance)
        distances = np.concatenate([row[labeled][np.isfinite(row[labeled])] for row in rows])
        tail = distances.mean() + distances.std() * NormalDist().inv_cdf(rate_per_pair)
        source = "extrapolated from the distances between identities"
        estimates[source] = max(tail, _MIN_EXTRAPOLATED_THRESHOLD)
    if calibration and (estimates or not is_fine_tuned):
        estimates["the backbone's default for this many faces"] = default
    qualifier = "" if is_untrained.all() else " that the model was not trained on"
    reason = (
        f"{len(untrained)} labeled faces of {identity_count} identities{qualifier} are too few to "
        "fit one"
    )
    if not estimates:
        return Threshold(None, false_accept_rate, f"none, since {reason}; set threshold= in search")
    source, value = min(estimates.items(), key=lambda item: item[1])
    margin = calibration.margin if calibration else 0.0
    return Threshold(float(value), false_accept_rate, f"{source}, since {reason}", margin)


def _sample_by_identity(labels: np.ndarray) -> np.ndarray:
    """Return up to `MAX_PROBES` indices into `labels`, sampled evenly across the identities.

    Every identity contributes one random face before any identity contributes a second.
    """
    shuffled = np.random.RandomState(0).permutation(len(labels))
    order = np.argsort(labels[shuffled], kind="stable")
    sorted_labels = labels[shuffled][order]
    rounds = np.empty(len(labels), np.int64)
    rounds[order] = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return shuffled[np.argsort(rounds, kind="stable")][:MAX_PROBES]


def _iter_impostor_distances(
    vectors: np.ndarray, index: IdentityIndex, probes: np.ndarray, distance: str
) -> Iterator[np.ndarray]:
    """Yield the (N,) distances from each face in `probes` to all N embeddings in `vectors`.

    `probes` holds indices into `vectors`. Distances to faces of the probe's own identity are set to
    infinity.
    """
    gallery = ValidatedVectors.from_array(vectors, distance)
    queries = ValidatedVectors.from_array(vectors[probes], distance)
    for query_slice, band in iter_distance_bands(queries, gallery, distance):
        for label, row in zip(index.labels[probes[query_slice]], band, strict=True):
            row[index.face_indices_by_label[label]] = np.inf
            yield row
