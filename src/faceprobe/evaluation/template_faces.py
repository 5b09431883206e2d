"""Loads the images of an IJB set's templates, with the matrix that pools their embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from faceprobe.data.faces import FaceDataset, check_excluded_fraction
from faceprobe.data.preprocessing.streamed_crops import StreamedCropCache
from faceprobe.data.sources.ijb import IJBFiles, ImageList
from faceprobe.errors import UserError, require
from faceprobe.evaluation.data_source import DataSource
from faceprobe.matching.templates import build_pooling_matrix
from faceprobe.storage.digests import compute_array_digest, compute_digest

if TYPE_CHECKING:
    from scipy import sparse


@dataclass(frozen=True)
class TemplateFaces:
    """The N usable images of T templates.

    Attributes:
        faces: The images, which are aligned to their listed landmarks when they are read.
        pooling_matrix: The sparse (T, N) weight of each image in each template.
    """

    faces: FaceDataset
    pooling_matrix: sparse.csr_array

    def compute_fingerprint(self) -> str:
        """Return a digest of which images each template pools, and with which weights."""
        matrix = self.pooling_matrix
        matrix_digest = compute_array_digest(matrix.data, matrix.indices, matrix.indptr)
        return compute_digest(matrix_digest, [item.pixel_digest for item in self.faces.samples])

    def list_image_indices(self, template_indices: np.ndarray) -> np.ndarray:
        """Return the sorted indices in `faces` of the images of the given templates."""
        return np.sort(self.pooling_matrix[template_indices].indices)


def locate_ijb_files(source: DataSource) -> IJBFiles:
    """Return the paths of the IJB set that `source.dataset` selects."""
    return IJBFiles.locate(source.dataset.resolve_root(source.data_dir), source.dataset.name)


def build_image_pooling(
    images: ImageList, template_ids: np.ndarray, pooling_weights: Sequence[str]
) -> sparse.csr_array:
    """Return the sparse (T, N) matrix that pools the embeddings of `images` into templates.

    Args:
        images: The N images.
        template_ids: (T,) the sorted, distinct template IDs of `images`.
        pooling_weights: The `dataset.pooling_weights` setting.
    """
    uses_scores = "detector_score" in pooling_weights
    weights = images.detector_scores if uses_scores else np.ones(len(images.names))
    template_indices = np.searchsorted(template_ids, images.template_ids)
    return build_pooling_matrix(template_indices, images.media_ids, weights)


def load_template_faces(
    source: DataSource, images: ImageList, template_ids: np.ndarray, identities: Sequence[str]
) -> TemplateFaces:
    """Check the images of the given templates, omitting unreadable ones. No crop is stored.

    Args:
        source: Locates the images.
        images: The set's list of images.
        template_ids: (T,) the sorted IDs of the templates to load.
        identities: (T,) each template's identity.

    Raises:
        UserError: A template has no usable image, too many images are unusable, or the evaluated
            model was trained on one of them.
    """
    dataset, root = source.dataset, locate_ijb_files(source).root
    images = images.select(np.isin(images.template_ids, template_ids))
    template_indices = np.searchsorted(template_ids, images.template_ids)
    records = images.build_records(root, [identities[index] for index in template_indices])
    crop_cache = StreamedCropCache(source.crop_cache.cropper, source.crop_cache.cache)
    samples, unreadable = crop_cache.prepare_samples(records)
    faces = FaceDataset(samples, crop_cache, source.illumination, excluded=tuple(unreadable))
    check_excluded_fraction(faces, dataset)
    if unreadable:
        usable = {sample.record for sample in samples}
        is_usable = np.array([record in usable for record in records])
        is_orphaned = ~np.isin(images.template_ids, images.template_ids[is_usable])
        if is_orphaned.any():
            raise UserError(
                f"Template {images.template_ids[is_orphaned][0]} has no usable image. Restore "
                f"{records[is_orphaned.argmax()].path}."
            )
        images = images.select(is_usable)
    seen_count = source.trained_images.compute_seen_face_mask(faces).sum()
    require(
        not seen_count,
        f"The model was trained on {seen_count:,} of the images of dataset={dataset.name}, which "
        "would inflate its scores. Set include_trained=true to allow this.",
    )
    pooling_matrix = build_image_pooling(images, template_ids, dataset.pooling_weights or ())
    return TemplateFaces(faces, pooling_matrix)
