"""Loads the probes and the galleries of a 1:N identification, as images or as templates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from faceprobe.data.gallery_splits import (
    GallerySplitConfig,
    apply_predefined_split,
    draw_gallery_split,
)
from faceprobe.data.preprocessing.streamed_crops import StreamedCropCache
from faceprobe.data.sources.datasets import find_records
from faceprobe.data.sources.ijb import read_image_list, read_template_subjects
from faceprobe.errors import require
from faceprobe.evaluation.data_source import DataSource
from faceprobe.evaluation.protocol import ProtocolInputs
from faceprobe.evaluation.template_faces import TemplateFaces, load_template_faces, locate_ijb_files
from faceprobe.storage.digests import compute_array_digest, compute_digest


@dataclass(frozen=True, kw_only=True)
class IdentificationInputs(ProtocolInputs):
    """E entries, each of which is an image or a template, divided into probes and galleries.

    Attributes:
        names: (E,) each entry's image path or template ID.
        identities: (E,) each entry's identity.
        probes: (Q,) the indices of the probe entries.
        galleries: The indices of each gallery's entries. Each gallery is searched separately, and
            no two have an identity in common.
        similarity_groups: (E,) an index that is equal for similar images, or None if none are.
        templates: How the images are pooled into entries, or None if each image is an entry.
    """

    names: np.ndarray
    identities: np.ndarray
    probes: np.ndarray
    galleries: Sequence[np.ndarray]
    similarity_groups: np.ndarray | None = None
    templates: TemplateFaces | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        """(E,) int64, each entry's identity label."""
        return pd.factorize(self.identities)[0]


def load_image_inputs(source: DataSource, config: GallerySplitConfig) -> IdentificationInputs:
    """Load the images of `source`, divided by its predefined split or else as `config` says."""
    cropper, cache = source.crop_cache.cropper, source.crop_cache.cache
    if source.dataset.layout == "tinyface" and cropper.settings.method == "none":
        source = replace(source, crop_cache=StreamedCropCache(cropper, cache))
    faces = source.load_unseen_faces()
    if faces.samples[0].record.split:
        _require_default_split(source, config)
        split = apply_predefined_split(faces, find_records(source.dataset, source.data_dir)[0])
    else:
        split = draw_gallery_split(faces, config)
    fingerprints = {
        # Reports compare the jobs that agree in these two, whichever images their splits use.
        "images": faces.compute_fingerprint(),
        "assignment": faces.compute_assignment_digest(),
        "split": [faces.compute_fingerprint(side) for side in (split.gallery, split.probes)],
    }
    # The images that are in neither subset need no embedding.
    used = np.union1d(split.gallery, split.probes)
    samples, excluded = [faces.samples[i] for i in used], (*faces.excluded, *split.excluded)
    faces, notes = replace(faces, samples=samples, excluded=excluded), []
    if trained_count := len(source.trained_images.identities.intersection(faces.identities)):
        notes.append(
            f"Judging by their names, the model was trained on {trained_count:,} of the "
            f"{len(faces.identities):,} identities. The scores overstate its accuracy on unseen "
            "identities."
        )
    return IdentificationInputs(
        faces=faces,
        names=np.array([sample.record.name for sample in samples], object),
        identities=np.array([sample.record.identity for sample in samples], object),
        probes=np.searchsorted(used, split.probes),
        galleries=[np.searchsorted(used, split.gallery)],
        similarity_groups=faces.similarity_groups,
        fingerprints=fingerprints,
        notes=notes,
    )


def load_template_inputs(source: DataSource, config: GallerySplitConfig) -> IdentificationInputs:
    """Load the mixed probes and the two galleries of the IJB set in `source`.

    `config` must have its default values, because the set's lists define the split.
    """
    _require_default_split(source, config)
    files = locate_ijb_files(source)
    images = read_image_list(files)
    paths = [files.get_list_path("1N_probe_mixed.csv"), *files.find_gallery_paths()]
    probes, first, second = lists = list(map(read_template_subjects, paths))
    known_ids = set(images.template_ids.tolist())
    for path, subjects in zip(paths, lists, strict=True):
        unknown_id = min(subjects.keys() - known_ids, default=None)
        require(unknown_id is None, f"{path} lists template {unknown_id}, which has no images.")
    subjects = probes | first | second
    require(
        len(subjects) == sum(map(len, lists)) and set(first.values()).isdisjoint(second.values()),
        f"In {paths[0].parent}, a template is in two 1:N lists, or a subject is in both galleries.",
    )
    template_ids = np.array(sorted(subjects))
    identities = [subjects[template_id] for template_id in template_ids.tolist()]
    templates = load_template_faces(source, images, template_ids, identities)
    probe_indices, *galleries = (np.searchsorted(template_ids, sorted(ids)) for ids in lists)
    return IdentificationInputs(
        faces=templates.faces,
        names=template_ids.astype(str),
        identities=np.array(identities, object),
        probes=probe_indices,
        galleries=galleries,
        templates=templates,
        fingerprints={
            "assignment": compute_array_digest(images.template_ids, images.media_ids),
            "split": compute_digest(lists),
            "pooling": templates.compute_fingerprint(),
        },
    )


def _require_default_split(source: DataSource, config: GallerySplitConfig) -> None:
    require(
        config == GallerySplitConfig(seed=source.seed),
        f"dataset={source.dataset.name} already assigns its images to the gallery and the probes. "
        "Remove split.gallery, split.held_out and split.seed from the settings.",
    )
