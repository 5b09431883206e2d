"""Assigns images to training or validation: at random, by fold, or as the data set predefines."""

import logging
from collections import Counter
from itertools import chain, cycle

import numpy as np

from faceprobe.data.faces import FaceDataset
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.split_units import list_split_units
from faceprobe.errors import require
from faceprobe.formatting import format_count

log = logging.getLogger(__name__)

type _IndicesByIdentity = dict[str, list[int]]
type SubsetByIndex = dict[int, str]  # The values are `train`, `val`, `held_out` and `unused`.


def draw_subsets(
    faces: FaceDataset, groups: dict[str, list[list[int]]], config: SplitConfig
) -> SubsetByIndex:
    """Map the indices in `groups`, the result of `shuffle_units_by_identity`, to `train` or `val`.

    Only the first image of each group of similar images is drawn, and the others follow it.
    """
    first_indices = {identity: [group[0] for group in groups[identity]] for identity in groups}
    units = list_split_units(faces)
    assign_subsets = _assign_fold_subsets if config.folds else _assign_random_subsets
    subsets = assign_subsets(units, first_indices, config)
    for indices in first_indices.values():
        # If no face was detected in an identity's training images, another image is trained on.
        detected = [index for index in indices if index < len(faces)]
        if all(subsets[index] == "val" for index in detected):
            separable = [index for index in detected if units[index] == index]
            subsets |= dict.fromkeys(separable[:1], "train")
    return {index: subsets[group[0]] for group in chain(*groups.values()) for index in group}


def _assign_random_subsets(
    units: list[str | int], indices_by_identity: _IndicesByIdentity, config: SplitConfig
) -> SubsetByIndex:
    """Map each sample index to `train` or `val`, following the order of `indices_by_identity`.

    An identity's images go to training until it has the number that `config.train` specifies, and
    the rest go to validation. Images of one group, such as a video's frames, stay together.
    """
    assert config.train != "all"
    max_image_count = max(map(len, indices_by_identity.values()), default=0)
    require(
        max_image_count > max(1, config.train),
        f"split.train={config.train} leaves no validation images: no identity has more than "
        f"{max_image_count} {'image' if max_image_count == 1 else 'images'}. At least one "
        "identity needs more images than split.train assigns to training. Similar images, which "
        "`faceprobe inspect` lists, count as one.",
    )
    # The mapping spans all identities, because one group, such as a video, can contain several.
    unit_subsets: dict[str | int, str] = {}
    for indices in indices_by_identity.values():
        unit_sizes = Counter(units[index] for index in indices)
        quota = config.compute_train_count(len(indices))
        train_count = sum(unit_subsets.get(units[index]) == "train" for index in indices)
        for unit, size in unit_sizes.items():
            if unit in unit_subsets:
                continue
            if not train_count or (train_count < quota and train_count + size < len(indices)):
                unit_subsets[unit] = "train"
                train_count += size
            else:
                unit_subsets[unit] = "val"
    all_indices = chain.from_iterable(indices_by_identity.values())
    return {index: unit_subsets[units[index]] for index in all_indices}


def _assign_fold_subsets(
    units: list[str | int], indices_by_identity: _IndicesByIdentity, config: SplitConfig
) -> SubsetByIndex:
    """Map each sample index to `val` if it is in cross-validation fold `config.fold`, else `train`.

    Images are assigned to the folds round-robin, and those of one group, such as a video's frames,
    share a fold. An identity with only one image or group is always in the training set.
    """
    assert config.folds
    unit_folds: dict[str | int, int | None] = {}
    for indices in indices_by_identity.values():
        if len({units[index] for index in indices}) == 1:
            unit_folds[units[indices[0]]] = None
    folds = cycle(range(config.folds))  # It continues across identities, to balance the folds.
    subsets = {}
    for index in chain.from_iterable(indices_by_identity.values()):
        if units[index] not in unit_folds:
            unit_folds[units[index]] = next(folds)
        subsets[index] = "val" if unit_folds[units[index]] == config.fold else "train"
    return subsets


def assign_predefined_subsets(faces: FaceDataset) -> SubsetByIndex:
    """Map each sample index to `train`, `val` or `unused`, following the data set's own split.

    Images marked `test` become `val` if no image is marked `val`, and are `unused` otherwise. A
    validation image that is similar to a training image is `unused` too.
    """
    samples = [*faces.samples, *faces.undetected]
    is_training_group: dict[str, bool] = {}
    for record in (sample.record for sample in samples if sample.record.group):
        is_training = record.split == "train"
        require(
            is_training_group.setdefault(str(record.group), is_training) == is_training,
            f"The group '{record.group}' is both inside and outside the predefined training set "
            f"(see {record.name}). Images with the same group, such as one video's frames, must "
            "stay together: assign them all to the same split in the data set.",
        )
    has_val = any(sample.record.split == "val" for sample in samples)
    subset_names = {"train": "train", "val": "val", "test": "unused" if has_val else "val"}
    subset_names |= dict.fromkeys(("gallery", "probe"), "unused")
    subsets = np.array([subset_names[str(sample.record.split)] for sample in faces.samples])
    is_leaked = faces.expand_to_groups(subsets == "train") & (subsets == "val")
    if is_leaked.any():
        log.warning(
            "Not scoring %s of the predefined split, such as %r, for similarity to a training "
            "image. `faceprobe inspect` lists the groups of similar images.",
            format_count(int(is_leaked.sum()), "validation image"),
            faces.samples[is_leaked.argmax()].record.name,
        )
    return dict(enumerate(np.where(is_leaked, "unused", subsets).tolist()))
