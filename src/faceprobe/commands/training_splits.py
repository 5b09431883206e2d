"""Splits one data set for `faceprobe train`, and records which of its images are trained on."""

import logging
from dataclasses import replace
from itertools import chain

import numpy as np

from faceprobe.config.training_schema import TrainConfig
from faceprobe.data.faces import FaceDataset
from faceprobe.data.packed import PackedDataset
from faceprobe.data.packed_splits import draw_validation_images
from faceprobe.data.records import ExcludedImage
from faceprobe.data.shared_images import Faces, Member
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.splits import TEST_SEED, Split, exclude_seen_samples, split_faces
from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import require

log = logging.getLogger(__name__)


def split_member(
    cfg: TrainConfig, dataset: DatasetConfig, member: Member, trained_images: TrainedImages
) -> tuple[Faces, Split, TrainedImages]:
    """Split a data set so that no scored image was, or will be, trained on.

    Args:
        cfg: The resolved settings.
        dataset: The settings of this data set.
        member: Its images, and what they have in common with the job's other data sets.
        trained_images: The record of the initial checkpoint and of the job's earlier data sets.

    Returns:
        The images, their split, and `trained_images` with the training images added.
    """
    stored = cfg.context.stored_model
    initial = stored.trained_images if stored else TrainedImages()
    faces, has_similar_image, shared_identities = member
    if isinstance(faces, FaceDataset):
        is_seen = initial.compute_seen_face_mask(faces)
        full = split_faces(faces, cfg.split, None, initial.identities | shared_identities)
        split = exclude_seen_samples(full, faces, is_seen | has_similar_image)
        if count := len(full.val) + len(full.held_out) - len(split.val) - len(split.held_out):
            log.info(
                "Not validating on %s images that the checkpoint was trained on%s.",
                f"{count:,}",
                ", or that resemble an image of another data set" if cfg.datasets else "",
            )
        return faces, split, trained_images.with_training_faces(faces, split.train)
    is_seen = _find_seen_images(cfg, faces, initial)
    faces, split = _split_packed_faces(cfg, dataset, faces, ~(is_seen | has_similar_image))
    is_unseen = ~is_seen
    is_unseen[split.train] = False
    identities = faces.identities if faces.has_identity_names else ()
    hashes = faces.hashes[split.train], faces.hashes[is_unseen]
    return faces, split, trained_images.with_crop_hashes(*hashes, identities)


def _find_seen_images(cfg: TrainConfig, faces: PackedDataset, initial: TrainedImages) -> np.ndarray:
    """Return an (N,) bool mask of the `faces` that the `initial` checkpoint was trained on."""
    if not initial:
        return np.zeros(len(faces), bool)
    key = cfg.cache.make_key(faces.compute_fingerprint(), "seen", initial.compute_fingerprint())
    if (is_seen := cfg.cache.read_array(key)) is None:
        cfg.cache.write_array(key, is_seen := initial.compute_seen_hash_mask(faces.hashes))
    return is_seen


def _split_packed_faces(
    cfg: TrainConfig, dataset: DatasetConfig, faces: PackedDataset, is_eligible: np.ndarray
) -> tuple[PackedDataset, Split]:
    """Draw validation images where `is_eligible` is true, and list their copies as excluded."""
    require(
        len(faces.identities) >= 2,
        f"Training needs at least 2 identities, but all {len(faces):,} usable images of "
        f"dataset={dataset.name} have the label {faces.identities[0]}.",
    )
    drawn, locked, groups_copies = {}, {}, dataset.duplicates == "drop"
    if cfg.split.test:
        locked = draw_validation_images(
            faces, TEST_SEED, is_eligible, groups_copies, cfg.split.test
        )
        is_eligible = is_eligible.copy()
        is_eligible[[*locked, *chain(*locked.values())]] = False
    if cfg.split.train != "all":
        drawn = draw_validation_images(faces, cfg.split.seed, is_eligible, groups_copies)
        require(
            drawn or is_eligible.all(),
            f"The checkpoint was trained on every image of dataset={dataset.name} that could "
            "validate. Set split.train=all, and evaluate on pairs=[...] or another data set.",
        )
        require(
            drawn,
            f"No identity of dataset={dataset.name} has two different images, one to train on and "
            "one to validate on. Set split.train=all, or dataset.duplicates=keep to validate on "
            "copies of training images.",
        )
    excluded = tuple(
        ExcludedImage(
            faces.get_name_and_identity(copy)[0],
            f"copy of validation image {faces.get_name_and_identity(index)[0]}",
            is_data_loss=False,
        )
        for index, copies in drawn.items()
        for copy in copies
    )
    val_indices = np.array(sorted(locked if cfg.split.validate_on else drawn), np.int64)
    untrained = drawn | locked
    train_indices = np.delete(np.arange(len(faces)), [*untrained, *chain(*untrained.values())])
    if excluded:
        faces = replace(faces, excluded=faces.excluded + excluded)
    return faces, Split(train_indices, val_indices, held_out=val_indices[:0])
