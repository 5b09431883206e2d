"""Seeded training/validation splits of a data set, stratified by identity."""

import logging
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np

from faceprobe.data.faces import FaceDataset
from faceprobe.data.image_dataset import ImageDataset
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.split_units import shuffle_units_by_identity
from faceprobe.data.subset_assignment import SubsetByIndex, assign_predefined_subsets, draw_subsets
from faceprobe.errors import require

log = logging.getLogger(__name__)
_warn_once = lru_cache(maxsize=1)(log.warning)  # `classify` draws many splits.

TEST_SEED = 2**32  # It draws the locked test set, and is no valid `seed`.


@dataclass(frozen=True)
class Split:
    """A data set's training, validation and held-out subsets, as disjoint int64 index arrays.

    Attributes:
        train: The training images.
        val: The validation images.
        held_out: The images of identities that are not trained on.
    """

    train: np.ndarray
    val: np.ndarray
    held_out: np.ndarray

    def compute_fingerprints(self, faces: ImageDataset) -> list[str]:
        """Return one identifying digest each for the `train`, `val` and `held_out` images."""
        subsets = self.train, self.val, self.held_out
        return [faces.compute_fingerprint(indices) for indices in subsets]


def split_faces(
    faces: FaceDataset,
    config: SplitConfig,
    repeat: int | None = None,
    known_identities: Set[str] = frozenset(),
) -> Split:
    """Divide a data set into training images, validation images and held-out identities.

    A predefined split is followed if the data set has one. Otherwise each identity's images are
    divided at random, or into cross-validation folds if `config.folds` is set. A group of similar
    images counts as one image, and is never on both sides.

    Args:
        faces: The data set. Its images with no detected face take part in the random draw, so that
            the split does not depend on the detector, but they are not in the result.
        config: The sizes of the subsets, and the seed.
        repeat: The index of this split, if several are drawn from one seed.
        known_identities: The identities that the model was already trained on. They are never
            held out, even if too few others remain for `config.held_out`.
    """
    samples = [*faces.samples, *faces.undetected]
    seed = config.seed if repeat is None else (config.seed, repeat)
    locked_indices = _select_test_indices(faces, config.test) if config.test else set()
    groups = {
        identity: unlocked
        for identity, units in shuffle_units_by_identity(faces, seed).items()
        if (unlocked := [unit for unit in units if unit[0] not in locked_indices])
    }
    subsets: SubsetByIndex = {}
    for identity in _select_held_out_identities(list(groups), config.held_out, known_identities):
        subsets |= dict.fromkeys(chain.from_iterable(groups.pop(identity)), "held_out")
    remaining = (item for index, item in enumerate(samples) if index not in locked_indices)
    if {sample.record.split for sample in remaining} - {None, "train" if config.test else None}:
        require(
            not config.folds,
            f"split.folds={config.folds} cannot change a predefined split: the data set already "
            "assigns its images to train, val or test. Remove split.folds from the settings.",
        )
        require(
            config.train == SplitConfig.train,
            f"split.train={config.train} cannot change a predefined split: the data set already "
            "assigns its images to train, val or test. Remove split.train from the settings.",
        )
        subsets = assign_predefined_subsets(faces) | subsets
    elif config.train == "all":
        subsets = dict.fromkeys(range(len(samples)), "train") | subsets
    else:
        subsets |= draw_subsets(faces, groups, config)
    if config.validate_on:  # An identity that is not trained on moves to `held_out`.
        subsets = {index: name if name == "train" else "unused" for index, name in subsets.items()}
    subsets |= dict.fromkeys(locked_indices, "val" if config.validate_on else "unused")
    split = _build_split(faces, subsets, known_identities)
    require(
        len(split.val) or config.train == "all",
        "The validation set is empty: no training identity has an image outside the training set. "
        "Add more images of these identities to the data set.",
    )
    return split


def _select_test_indices(faces: FaceDataset, fraction: float) -> set[int]:
    """Return the indices of the locked test set: a predefined one, or a fixed random `fraction`."""
    splits = [sample.record.split for sample in (*faces.samples, *faces.undetected)]
    if splits[0]:
        subsets = assign_predefined_subsets(faces)
        name = "unused" if {"val", "test"} <= set(splits) else "val"
    else:
        groups = shuffle_units_by_identity(faces, TEST_SEED)
        subsets, name = draw_subsets(faces, groups, SplitConfig(train=1 - fraction)), "val"
    return {index for index, subset in subsets.items() if subset == name}


def _build_split(faces: FaceDataset, subsets: SubsetByIndex, known_identities: Set[str]) -> Split:
    """Convert `subsets`, which maps each image index to a subset name, to arrays of indices.

    A validation image whose identity has no training image is moved to `held_out`, or is omitted if
    its identity is one of the `known_identities`.
    """
    identities = [sample.record.identity for sample in faces.samples]
    trained_identities = {
        identity for index, identity in enumerate(identities) if subsets[index] == "train"
    }
    require(
        len(trained_identities) >= 2,
        f"Training needs at least 2 identities, but the split has {len(trained_identities)} in its "
        "training set. Check that dataset.root has images of several identities, and that "
        "split.held_out (the fraction of identities withheld from training) is not too high.",
    )
    indices = defaultdict(list)
    for index, identity in enumerate(identities):
        subset = subsets[index]
        if subset == "val" and identity not in trained_identities:
            subset = "unused" if identity in known_identities else "held_out"
        indices[subset].append(index)
    return Split(*(np.array(indices[name], np.int64) for name in ("train", "val", "held_out")))


def _select_held_out_identities(
    identities: list[str], fraction: float, known_identities: Set[str]
) -> list[str]:
    """Return the first `fraction` of the shuffled `identities`, skipping `known_identities`."""
    if not fraction:
        return []
    count = max(1, round(fraction * len(identities)))
    selected = [identity for identity in identities if identity not in known_identities][:count]
    require(
        selected,
        f"split.held_out={fraction:g} needs identities that the model has never been trained on, "
        f"but it was trained on all {len(identities):,} of this data set, such as "
        f"{min(identities, default='')!r}. Remove split.held_out, or add other identities. If only "
        "the names coincide, rename the data set's identities.",
    )
    if len(selected) < count:
        _warn_once(
            f"Holding out {len(selected):,} identities instead of {count:,} "
            f"(split.held_out={fraction:g}), because the model was trained on all the others."
        )
    return selected


def exclude_seen_samples(split: Split, faces: FaceDataset, is_seen: np.ndarray) -> Split:
    """Return `split` without the evaluation images that would leak a checkpoint's training data.

    Images that the checkpoint was trained on, and similar ones, are removed from `val`. Their
    identities are removed from `held_out`.

    Args:
        split: The split to filter.
        faces: The data set of N images that `split` indexes.
        is_seen: (N,) bool, whether the checkpoint was trained on each image.
    """
    is_seen = faces.expand_to_groups(is_seen)
    val_indices = split.val[~is_seen[split.val]]
    require(
        len(val_indices) or not len(split.val),
        "The checkpoint was trained on every validation image. Use the seed and the split.* "
        "settings that the checkpoint was trained with, or a data set with other images.",
    )
    is_seen_identity = np.isin(faces.labels[split.held_out], faces.labels[is_seen])
    return Split(split.train, val_indices, split.held_out[~is_seen_identity])
