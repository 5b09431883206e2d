"""Decides which face gets the identity label in each data set photo that has several faces."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from faceprobe.data.faces import FaceDataset
from faceprobe.data.preprocessing.crop_cache import Sample
from faceprobe.data.records import IDENTITY_MISMATCH_REASON, Box, ExcludedImage
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.formatting import format_count
from faceprobe.inference.labeling_rule import LabeledPhoto, select_references
from faceprobe.progress import track_progress

log = logging.getLogger(__name__)


def find_group_photo_indices(faces: FaceDataset, dataset: DatasetConfig) -> list[int]:
    """Return the indices of the samples whose photo has several faces that the label could mean.

    The result is empty for a published benchmark (`dataset.paper_counts` is set), because the
    benchmark defines which face is labeled.
    """
    if dataset.paper_counts:
        return []
    return [index for index, sample in enumerate(faces.samples) if sample.is_ambiguous]


def find_unverified_indices(faces: FaceDataset, dataset: DatasetConfig) -> list[int]:
    """Return the indices of multi-face samples whose label face recognition has not confirmed.

    In these samples, the labeled face was selected only by its position or size (`crop.choose`).
    """
    indices = find_group_photo_indices(faces, dataset)
    return [index for index in indices if not faces.samples[index].is_recognized]


def log_unverified_labels(faces: FaceDataset, dataset: DatasetConfig) -> None:
    """Log a warning if `find_unverified_indices(faces, dataset)` finds any sample."""
    if indices := find_unverified_indices(faces, dataset):
        log.warning(
            "The labelled identity's face is ambiguous in %s, such as %r. `faceprobe inspect` "
            "shows the selected face. Add a single-face photo of that identity to resolve it.",
            format_count(len(indices), "photo"),
            faces.samples[indices[0]].record.name,
        )


def assign_group_photo_labels(
    faces: FaceDataset, dataset: DatasetConfig, model_dir: Path
) -> FaceDataset:
    """Return `faces` with each multi-face photo cropped to the face of its labeled identity.

    The face is found by comparison with single-face photos of that identity, and the photo is
    excluded if no face matches. If the identity has no usable single-face photo, the existing crop
    keeps the label and is marked as ambiguous.

    Args:
        faces: The samples, each cropped to its central or largest face, as `crop.choose` specifies.
        dataset: The data set's settings. `faces` is returned unchanged for a published benchmark,
            if `find_named_face` is false, or if the crop method is not `yunet`.
        model_dir: The directory with MobileFaceNet's weights.
    """
    crop_cache = faces.crop_cache
    is_aligned = crop_cache.cropper.settings.method == "yunet"
    if dataset.paper_counts or not dataset.find_named_face or not is_aligned:
        return faces
    samples, unmatched = dict(enumerate(faces.samples)), []
    for index, decision in sorted(_match_group_photos(faces, model_dir).items()):
        if decision["is_found"]:
            samples[index] = replace(samples[index], is_recognized=True)
        else:
            unmatched.append(samples.pop(index))
        if box := decision["other_box"]:
            samples[index] = crop_cache.with_subject_box(samples[index], Box(*box))
    for index, sample in samples.items():
        if sample.has_other_faces and not sample.is_recognized:
            samples[index] = replace(sample, is_ambiguous=True)
    excluded = (ExcludedImage(sample.record.name, IDENTITY_MISMATCH_REASON) for sample in unmatched)
    return replace(
        faces,
        samples=list(samples.values()),
        undetected=(*faces.undetected, *unmatched),
        excluded=(*faces.excluded, *excluded),
    )


def _match_group_photos(faces: FaceDataset, model_dir: Path) -> dict[int, dict[str, Any]]:
    """Find the labeled identity's face in each multi-face photo, caching the results on disk.

    Returns a dictionary for each sample index. Its `is_found` is whether any face matches, and its
    `other_box` is the matching face's bounding box if that face is not the current crop, or else
    None. Photos whose identity has no usable single-face photo to compare with are omitted.
    """
    cache, samples = faces.crop_cache.cache, faces.samples
    references = select_references(dict(enumerate(map(_describe_sample, samples))))
    decisions, cache_keys, uncached = {}, {}, defaultdict(list)
    for index, reference_indices in references.items():
        if not reference_indices:
            continue
        sample = samples[index]
        reference_keys = [samples[reference].crop_key for reference in reference_indices]
        key = cache.make_key(sample.file_digest, sample.crop_key, reference_keys, "named")
        if decision := cache.read_json(key):
            decisions[index] = decision
        else:
            cache_keys[index] = key
            uncached[sample.record.identity].append(index)
    if not uncached:
        return decisions

    # This imports torch, which `faceprobe inspect` does not otherwise need.
    from faceprobe.inference.named_faces import NamedFaceFinder

    finder = NamedFaceFinder(faces.crop_cache, model_dir)
    for indices in track_progress(uncached.values(), "Labeling group photos"):
        results = finder.find_named_faces(
            [samples[index] for index in indices],
            [samples[index] for index in references[indices[0]]],
        )
        for index, (is_found, box) in zip(indices, results, strict=True):
            decisions[index] = {"is_found": is_found, "other_box": box}
            cache.write_json(cache_keys[index], decisions[index])
    return decisions


def _describe_sample(sample: Sample) -> LabeledPhoto:
    return LabeledPhoto(
        sample.record.identity,
        sample.file_digest,  # The only digest that a gallery has too.
        has_other_faces=sample.has_other_faces,
        is_blurred=sample.is_blurred,
        is_usable=sample.is_detected,
    )
