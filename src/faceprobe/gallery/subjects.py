"""Decides which face gets the identity label in each gallery photo that has several faces.

That face is called the photo's subject, and is stored first among the photo's faces.
"""

import numpy as np

from faceprobe.gallery.recognizer import Recognizer
from faceprobe.gallery.store import GalleryStore, UnverifiedLabels
from faceprobe.inference.labeling_rule import LabeledPhoto, select_named_face, select_references
from faceprobe.matching.search import nearest


def update_subjects(store: GalleryStore, recognizer: Recognizer, threshold: float) -> bool:
    """Assign the label of each multi-face photo to the face that matches the labeled identity.

    Faces are compared with single-face photos of that identity. If no face matches, the photo's
    faces become unlabeled. Returns whether any label was moved to another face or removed.

    Args:
        store: The gallery, which also records the labels that could not be verified.
        recognizer: The in-memory index of the faces that are currently in `store`.
        threshold: The embedding distance below which two faces match.
    """
    faces, is_low_quality = recognizer.faces, recognizer.is_low_quality
    starts = np.flatnonzero(faces.is_subject).tolist()
    ends = dict(zip(starts, [*starts[1:], len(faces.ids)], strict=True))
    photos = _describe_labeled_photos(store, recognizer, ends)
    new_subjects, unverified = {}, UnverifiedLabels([], [])
    for start, references in select_references(photos).items():
        subject_id, end, face_index = int(faces.ids[start]), ends[start], None
        if references:
            vectors, reference_vectors = faces.vectors[start:end], faces.vectors[references]
            distances = nearest(vectors, reference_vectors, len(references), recognizer.distance)[0]
            # A low-quality face must not take the label from the current subject.
            distances[1:][is_low_quality[start + 1 : end]] = np.inf
            face_index = select_named_face(distances, threshold)
        if face_index:
            new_subjects[subject_id] = face_index
        elif face_index is None and not is_low_quality[start]:
            (unverified.unmatched_ids if references else unverified.guessed_ids).append(subject_id)
    if new_subjects:
        _replace_subjects(store, new_subjects)
    if any(unverified):
        store.set_unverified_labels(unverified)
    return bool(new_subjects or unverified.unmatched_ids)


def _describe_labeled_photos(
    store: GalleryStore, recognizer: Recognizer, ends: dict[int, int]
) -> dict[int, LabeledPhoto]:
    """Return a `LabeledPhoto` for each photo with an identity label, keyed by its first face index.

    `ends` maps the index of each photo's first face in `recognizer.faces` to one past the index of
    its last face.
    """
    faces, digests = recognizer.faces, store.read_subject_digests()
    photos, seen = {}, set()
    for start, end in ends.items():
        if identity := faces.identities[start]:
            digest = digests[faces.ids[start]]
            # A gallery keeps the copies of a file, and they must not fill the few references.
            is_copy = (identity, digest) in seen
            seen.add((identity, digest))
            photos[start] = LabeledPhoto(
                identity,
                digest,
                has_other_faces=end - start > 1,
                is_blurred=faces.is_blurred[start],
                is_usable=not (is_copy or recognizer.is_low_quality[start]),
            )
    return photos


def _replace_subjects(store: GalleryStore, new_subjects: dict[int, int]) -> None:
    """Make another face the main (labeled) face of some photos, by storing it first.

    `new_subjects` maps the database id of a photo's current main face to the index, among that
    photo's faces, of the new main face.
    """
    photos, updates = {photo.path: photo for photo in store.list_photos()}, []
    subjects = store.describe_faces(new_subjects)
    for subject, face_index in zip(subjects, new_subjects.values(), strict=True):
        faces = store.read_photo_faces(subject.path)
        faces.insert(0, faces.pop(face_index))
        updates.append((photos[subject.path], faces))
    store.put_photos(updates)
