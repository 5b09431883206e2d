"""Predicts a query face's identity from its embedding's distances to all faces in a gallery."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from faceprobe.gallery.calibration import Threshold
from faceprobe.gallery.identities import MARGIN_RANK, IdentityIndex
from faceprobe.gallery.quality import (
    compute_degraded_centroid_distances,
    estimate_low_quality_threshold,
)
from faceprobe.gallery.store import StoredFaces
from faceprobe.inference.embedder_spec import EmbedderSpec
from faceprobe.matching.distances import ValidatedVectors, iter_distance_bands
from faceprobe.matching.search import nearest, select_nearest_columns

_QUALITY_SAMPLE_SIZE = 20_000


class Candidate(NamedTuple):
    """A gallery face's index, its distance from a query, and whether it is accepted as a match."""

    face_index: int
    distance: float
    is_accepted: bool


class Decision(NamedTuple):
    """The search result for one query face, with gallery faces given by index.

    `nearest_candidates` are its nearest gallery faces. `accepted_candidate` is the face that
    determines its identity, or None if no face is accepted. `is_low_quality` is true if the query's
    image quality is too low for recognition.
    """

    nearest_candidates: list[Candidate]
    accepted_candidate: Candidate | None
    is_low_quality: bool


class Recognizer:
    """Holds a gallery's face embeddings in memory, and identifies query faces against them.

    Args:
        faces: The embeddings and labels of the gallery's N faces.
        spec: The model and preprocessing that computed the embeddings.
        centroids: (1 + K, D) mean embeddings of clean and degraded synthetic faces, from
            `compute_degraded_centroids`. They are used to detect low-quality faces.

    Attributes:
        is_low_quality: (N,) whether a face's quality is too low for recognition.
        is_usable: (N,) whether a face can be accepted as a match. It is false for a low-quality
            face, and for an unlabeled face in a labeled photo.
    """

    def __init__(self, faces: StoredFaces, spec: EmbedderSpec, centroids: np.ndarray) -> None:
        self.faces, self.distance, self._centroids = faces, spec.descriptor.distance, centroids
        self.vectors = ValidatedVectors.from_array(faces.vectors, self.distance)
        self.identity_index = IdentityIndex(faces.identities)
        calibration = spec.calibration
        if calibration and spec.is_unmodified_pretrained:
            self._low_quality_distance = calibration.low_quality_distance
        else:
            subjects = np.flatnonzero(faces.is_subject)
            sample = faces.vectors[subjects[:: max(1, len(subjects) // _QUALITY_SAMPLE_SIZE)]]
            self._low_quality_distance = estimate_low_quality_threshold(
                sample, centroids, self.distance
            )
        self._confident_distance = calibration.confident_match_distance if calibration else 0.0
        self._sharp_distance = calibration.sharp_distance if calibration else np.inf
        self.is_low_quality = self._detect_low_quality(faces.vectors, faces.is_blurred)
        self.is_low_quality[self._find_verified_indices()] = False
        self.is_usable = ~self.is_low_quality & ~faces.is_bystander

    def classify_faces(
        self,
        vectors: np.ndarray,
        is_blurred: np.ndarray,
        self_indices: list[np.ndarray],
        k: int,
        threshold: Threshold,
    ) -> Iterator[Decision]:
        """Yield the `k` nearest gallery faces and the accepted match, if any, of each query face.

        Args:
            vectors: (Q, D) embeddings of the Q query faces.
            is_blurred: (Q,) whether a query's crop lacks fine detail.
            self_indices: For each query, the indices of the gallery's faces from the same photo.
            k: The number of nearest faces to list.
            threshold: The distance limits for accepting a match.
        """
        is_low_quality = self._detect_low_quality(vectors, is_blurred)
        face_indices = np.arange(len(self.vectors))
        queries = ValidatedVectors.from_array(vectors, self.distance)
        for rows, band in iter_distance_bands(queries, self.vectors, self.distance):
            nearest_indices = select_nearest_columns(
                band, min(k, len(face_indices)), face_indices, np.full(len(band), -1)
            )
            columns = band, nearest_indices, self_indices[rows], is_low_quality[rows]
            for query in zip(*columns, strict=True):
                yield self._classify_face(*query, threshold)

    def find_identity_faces(self, name: str, threshold: Threshold) -> list[Candidate]:
        """Return the gallery's faces labeled `name`, then the unlabeled faces recognized as `name`.

        An unlabeled face is recognized if searching for it with `threshold` accepts a face labeled
        `name`. Recognized faces are sorted by distance; labeled faces have distance 0.
        """
        vectors, labels = self.faces.vectors, self.identity_index.labels
        label = self.identity_index.names.index(name)
        indices = self.identity_index.face_indices_by_label[label]
        labeled = [Candidate(int(index), 0.0, not self.is_low_quality[index]) for index in indices]
        distances = nearest(vectors, vectors[indices], 1, self.distance)[0][:, 0]
        nearby = np.flatnonzero((labels < 0) & (distances < (threshold.value or 0)))
        if not len(nearby):
            return labeled
        decisions = self.classify_faces(
            vectors[nearby], self.is_low_quality[nearby], list(nearby[:, None]), 1, threshold
        )
        recognized = [
            Candidate(int(index), accepted.distance, True)
            for index, (_, accepted, _) in zip(nearby, decisions, strict=True)
            if accepted and labels[accepted.face_index] == label
        ]
        return labeled + sorted(recognized, key=lambda candidate: candidate.distance)

    def get_face_indices(self, face_ids: list[int]) -> np.ndarray:
        """Convert the database ids `face_ids` to indices into `self.faces`, omitting absent ids."""
        indices = np.searchsorted(self.faces.ids, face_ids).clip(max=len(self.faces.ids) - 1)
        return indices[self.faces.ids[indices] == face_ids]

    def _classify_face(
        self,
        distances: np.ndarray,
        nearest_indices: np.ndarray,
        self_indices: np.ndarray,
        is_low_quality: bool,
        threshold: Threshold,
    ) -> Decision:
        find_nearest_per_identity = self.identity_index.find_nearest_per_identity
        usable_distances = np.where(self.is_usable, distances, np.inf)
        usable_distances[self_indices] = np.inf
        ranked = find_nearest_per_identity(usable_distances)
        third_nearest = usable_distances[ranked[-1]] if len(ranked) == MARGIN_RANK else np.inf
        is_low_quality = bool(
            (is_low_quality and usable_distances.min() >= self._confident_distance)
            or third_nearest < threshold.crowded_below
        )
        max_distance = -np.inf
        if not is_low_quality and threshold.value is not None:
            max_distance = min(threshold.value, third_nearest - threshold.margin)

        def make_candidate(index: int) -> Candidate:
            is_accepted = bool(self.is_usable[index] and distances[index] < max_distance)
            return Candidate(int(index), float(distances[index]), is_accepted)

        # The first accepted face decides, in this order: a verified label, a guessed label, the
        # label of the query's own photo, and the nearest face even if it is unlabeled.
        by_priority = ranked[:1]
        if self.faces.is_guessed[by_priority].any():
            verified_distances = np.where(self.faces.is_guessed, np.inf, usable_distances)
            by_priority = find_nearest_per_identity(verified_distances)[:1] + by_priority
        by_priority += [index for index in self_indices if self.identity_index.labels[index] >= 0]
        nearest_index = int(usable_distances.argmin())
        if np.isfinite(usable_distances[nearest_index]):
            by_priority.append(nearest_index)
        candidates = map(make_candidate, by_priority)
        accepted = next((candidate for candidate in candidates if candidate.is_accepted), None)
        return Decision(list(map(make_candidate, nearest_indices)), accepted, is_low_quality)

    def _find_verified_indices(self) -> list[int]:
        """Return the indices of faces that were flagged as low-quality but are still recognizable.

        Such a face is within `Calibration.confident_match_distance` of an unflagged face with the
        same identity label.
        """
        vectors, labels, verified = self.faces.vectors, self.identity_index.labels, []
        for label in np.unique(labels[self.is_low_quality & (labels >= 0)]):
            indices = self.identity_index.face_indices_by_label[label]
            is_flagged = self.is_low_quality[indices]
            flagged, good = indices[is_flagged], indices[~is_flagged]
            if len(good):
                distances = nearest(vectors[flagged], vectors[good], 1, self.distance)[0][:, 0]
                verified += flagged[distances < self._confident_distance].tolist()
        return verified

    def _detect_low_quality(self, vectors: np.ndarray, is_blurred: np.ndarray) -> np.ndarray:
        distances = compute_degraded_centroid_distances(vectors, self._centroids, self.distance)
        is_low_quality = distances < self._low_quality_distance
        if is_blurred.any():
            # Hard shadows can fail the blur check, but they do not move the vector as blur does.
            distances = nearest(vectors[is_blurred], self._centroids[1:], 1, self.distance)[0]
            is_low_quality[is_blurred] |= distances[:, 0] < self._sharp_distance
        return is_low_quality
