"""Builds gallery search results by adding photo paths and bounding boxes to the matched faces."""

from pathlib import Path

import numpy as np

from faceprobe.gallery.answers import Answer, Match
from faceprobe.gallery.calibration import Threshold
from faceprobe.gallery.recognizer import Candidate, Recognizer
from faceprobe.gallery.store import GalleryStore
from faceprobe.inference.photos import Face
from faceprobe.storage.digests import compute_file_sha256

_BORDERLINE_FRACTION = 0.9  # An accepted match beyond this fraction of the threshold is borderline.


def build_answers(
    store: GalleryStore,
    recognizer: Recognizer,
    queries: list[tuple[Path, Face]],
    k: int,
    threshold: Threshold,
) -> list[Answer]:
    """Search the gallery, and return the nearest faces and the identity for each query face.

    Args:
        store: The gallery's file.
        recognizer: The in-memory index of the faces in `store`.
        queries: Each query face, with the path of its photo.
        k: The number of nearest faces to list.
        threshold: The distance limits for accepting a match.
    """
    digests = {path: compute_file_sha256(path) for path in {path for path, _ in queries}}
    face_ids = store.find_face_ids_by_sha256(digests.values())
    self_indices = [recognizer.get_face_indices(face_ids[digests[path]]) for path, _ in queries]
    vectors = np.array([face.vector for _, face in queries])
    is_blurred = np.array([face.is_blurred for _, face in queries])
    decisions = list(recognizer.classify_faces(vectors, is_blurred, self_indices, k, threshold))
    candidates = [
        candidate
        for decision in decisions
        for candidate in (*decision.nearest_candidates, decision.accepted_candidate)
        if candidate
    ]
    matches = iter(build_matches(store, recognizer, candidates, threshold))
    answers = []
    for (path, face), decision in zip(queries, decisions, strict=True):
        nearest = [next(matches) for _ in decision.nearest_candidates]
        evidence = next(matches) if decision.accepted_candidate else None
        is_poor = decision.is_low_quality
        answers.append(Answer(str(path), face.box, nearest, evidence=evidence, is_poor=is_poor))
    return answers


def build_matches(
    store: GalleryStore, recognizer: Recognizer, candidates: list[Candidate], threshold: Threshold
) -> list[Match]:
    """Convert each candidate (a face index and a distance) to a `Match` with its photo and label.

    Args:
        store: The gallery's file, which has the photo paths and the bounding boxes.
        recognizer: The in-memory index of the faces in `store`.
        candidates: Indices into `recognizer.faces`, each with its distance from a query.
        threshold: The match threshold. An accepted match whose distance exceeds 90% of it is marked
            `is_borderline`.
    """
    faces = recognizer.faces
    stored_faces = store.describe_faces(faces.ids[candidate.face_index] for candidate in candidates)
    borderline_distance = _BORDERLINE_FRACTION * (threshold.value or 0)
    matches = []
    for (index, distance, is_accepted), face in zip(candidates, stored_faces, strict=True):
        is_uncertain = distance > borderline_distance or bool(faces.is_guessed[index])
        match = Match(
            face.path,
            face.identity,
            distance,
            is_accepted,
            face.box,
            is_bystander=face.is_bystander,
            is_poor=bool(recognizer.is_low_quality[index]),
            is_borderline=is_accepted and is_uncertain,
        )
        matches.append(match)
    return matches
