"""Resolves each item of the setting `pairs` to a name, a data set and a crop method."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from faceprobe.commands.faces import uses_default_crop
from faceprobe.config.errors import validate_config
from faceprobe.config.run_schema import RunConfig
from faceprobe.config.schemas import ModelConfig
from faceprobe.data.preprocessing.cropping import CropConfig
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.packed_pairs import has_aligned_images
from faceprobe.data.sources.pair_formats import DATASETS_WITH_PAIRS
from faceprobe.data.sources.pairs import get_pair_list_name, is_bin_format
from faceprobe.errors import require


class PairListConfig(NamedTuple):
    """The settings with which one verification pair list is loaded.

    Attributes:
        name: The name under which its scores are reported.
        path: The list's file or directory. None selects the official list of `dataset`.
        dataset: The data set in which to look for its images.
        crop: How to crop its images.
    """

    name: str
    path: Path | None
    dataset: DatasetConfig
    crop: CropConfig


def load_dataset_config(cfg: RunConfig, name: str) -> DatasetConfig:
    """Return the settings of the built-in data set `name`, from the YAML files of `cfg`."""
    return validate_config(DatasetConfig, cfg.context.catalog.read_config("dataset", name))


def locate_pair_list(
    cfg: RunConfig, item: Path, dataset: DatasetConfig
) -> tuple[Path | None, DatasetConfig]:
    """Return the `path` and the `dataset` of the `PairListConfig` for `item`.

    The arguments are those of `resolve_pair_lists`.
    """
    if str(item) not in DATASETS_WITH_PAIRS:
        require(item.exists(), f"There is no pair list at {item}.")
        return item, dataset
    if dataset.name == str(item):
        return None, dataset
    return None, replace(load_dataset_config(cfg, str(item)), max_left_out=dataset.max_left_out)


def resolve_pair_lists(
    cfg: ModelConfig, items: Sequence[Path], dataset: DatasetConfig, *, always_crop: bool = False
) -> list[PairListConfig]:
    """Return the settings of each pair list in `items`.

    Args:
        cfg: The resolved settings, which select the model and its crop.
        items: Each is the path of a list, or the name of a data set that has an official one.
        dataset: The data set in which to look for the images of a list that is given by its path.
        always_crop: Whether `cfg.crop` applies even to a `.bin` file of aligned faces.
    """
    configs = []
    for item in items:
        path, source = locate_pair_list(cfg, item, dataset)
        crop = cfg.crop
        if is_bin_format(item) and not always_crop and has_aligned_images(item):
            crop = CropConfig("none")
        elif uses_default_crop(cfg) and not cfg.backbone.preprocessing["aligned"]:
            crop = replace(crop, method=source.crop)
        configs.append(PairListConfig(get_pair_list_name(item), path, source, crop))
    return configs


def validate_distinct_names(configs: Sequence[PairListConfig]) -> None:
    """Raise `UserError` if two of the pair lists `configs` have the same name."""
    for name, count in Counter(config.name for config in configs).items():
        require(
            count == 1,
            f"Two lists in the setting pairs have the name {name}, which labels their scores. "
            "Rename or remove one.",
        )
