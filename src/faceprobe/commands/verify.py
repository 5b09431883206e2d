"""`faceprobe verify`: scores 1:1 face verification on genuine and impostor image pairs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import pandas as pd

from faceprobe.commands.jobs import JobSpec
from faceprobe.commands.model_loading import resolve_descriptors
from faceprobe.commands.pair_lists import (
    PairListConfig,
    resolve_pair_lists,
    validate_distinct_names,
)
from faceprobe.commands.result import Result
from faceprobe.commands.scoring import SubsetScoringConfig, run_scoring_job
from faceprobe.commands.templates import (
    adapt_to_pooling,
    has_templates,
    resolve_template_verification,
)
from faceprobe.config.base_schema import ExpandedPath, OneOrMany
from faceprobe.config.nodes import ConfigGroups, ConfigNode
from faceprobe.config.unused_settings import UnusedSetting, declare_unused
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.pair_formats import (
    is_lfw_pairs_file,
    is_self_contained,
    may_refer_to_dataset,
    read_pair_list,
)
from faceprobe.data.sources.rfw_pairs import RFW_SUBGROUP_COLUMN
from faceprobe.errors import require
from faceprobe.evaluation.template_verification import TemplateVerificationProtocol
from faceprobe.evaluation.verification import VerificationProtocol
from faceprobe.field_traits import INPUT_PATH, Trait
from faceprobe.models.hardware import choose_device
from faceprobe.runs.metric_specs import ResultSpec
from faceprobe.storage.catalog import is_built_in

# The `dataset` settings that find images. A list that has their paths needs none of them.
_IMAGE_DISCOVERY_KEYS = (
    *("layout", "pattern", "synthetic", "min_images"),
    *("download", "obtain", "paper_counts"),
)


class VerifyConfig(SubsetScoringConfig):
    """The settings of `faceprobe verify`."""

    default_backbone = "mobilefacenet"
    result_spec = VerificationProtocol.result_spec
    list_groups: ClassVar = {"descriptors": "descriptor"}
    unused_keys = (  # A list or a template file names every image, and each one is scored.
        *("dataset.min_images", "dataset.duplicates", "dataset.cropped"),
        *("dataset.find_named_face", "dataset.queries_per_person"),
    )

    pairs: Annotated[OneOrMany[ExpandedPath] | None, INPUT_PATH]
    descriptors: OneOrMany[str]
    false_accept_rates: OneOrMany[float]
    gpu_ranking: Annotated[bool, Trait.UNHASHED]

    @classmethod
    def find_result_spec(cls, config: Mapping[Any, Any]) -> ResultSpec | None:
        """Return the metrics of the protocol for templates or for images, as `config` selects."""
        return (
            TemplateVerificationProtocol.result_spec if has_templates(config) else cls.result_spec
        )

    @classmethod
    def resolve_before_model(cls, config: ConfigNode, groups: ConfigGroups) -> None:
        """Fill in `false_accept_rates` and `optimized_metric`, which depend on the protocol."""
        if has_templates(config):
            resolve_template_verification(config)
        elif config["false_accept_rates"] is None:
            config["false_accept_rates"] = [0.01, 0.001]
        config["optimized_metric"] = config["optimized_metric"] or cls.get_default_metric(config)

    @property
    def crop_method(self) -> str | None:
        """The method that crops all the images, or None if each list has its own default."""
        is_default = "crop.method" in self.context.derived_keys
        return None if self.pairs and is_default else self.crop.method

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and those that find images if no list needs them."""
        yield from super().iter_unused_settings()
        if self.pairs and all(
            path.exists() and not may_refer_to_dataset(path, self.dataset) for path in self.pairs
        ):
            names = *_IMAGE_DISCOVERY_KEYS, "person_level", "people", "exclude"
            reason = "each list in pairs has the paths of its images"
            yield from declare_unused([f"dataset.{name}" for name in names], reason, ["pairs"])


def verify(cfg: VerifyConfig) -> Result:
    """Score each feature type in `cfg.descriptors` on each pair list, in one job for each list."""
    if cfg.dataset.has_templates:
        return _verify_templates(cfg)
    results = [_verify_pair_list(cfg, pair_list) for pair_list in _resolve_pair_lists(cfg)]
    if len(results) == 1:
        return results[0]
    return Result(
        cfg.run_dir,
        pd.concat([result.results for result in results], ignore_index=True),
        [item for result in results for item in result.summary],
        notes=[note for result in results for note in result.notes],
        was_finished=all(result.was_finished for result in results),
    )


def _verify_templates(cfg: VerifyConfig) -> Result:
    device = choose_device(cfg.device) if cfg.gpu_ranking else None
    protocol = TemplateVerificationProtocol(cfg.false_accept_rates, device)
    descriptors = adapt_to_pooling(resolve_descriptors(cfg, cfg.descriptors), cfg.dataset)
    return run_scoring_job(cfg, protocol, descriptors)


def _resolve_pair_lists(cfg: VerifyConfig) -> list[PairListConfig]:
    """Return the settings of each list in `cfg.pairs`, or of the data set's official list."""
    if not cfg.pairs:
        return [PairListConfig(cfg.dataset.name, None, cfg.dataset, cfg.crop)]
    crop_keys = {f"crop.{key}" for key in vars(cfg.crop)} - set(cfg.context.derived_keys)
    configs = resolve_pair_lists(
        cfg, cfg.pairs, cfg.dataset, always_crop="crop.method" in crop_keys
    )
    require(
        not crop_keys or any(config.crop.method == cfg.crop.method for config in configs),
        f"{', '.join(sorted(crop_keys))} would have no effect, because the images of pairs are "
        "aligned already. Remove it, or set crop=yunet to detect the faces again.",
    )
    require(
        not cfg.dataset.root
        or any(
            not is_self_contained(config.path) if config.path else config.dataset is cfg.dataset
            for config in configs
        ),
        f"dataset.root={cfg.dataset.root} would have no effect, because no list in pairs reads "
        f"images from dataset={cfg.dataset.name}. Remove it.",
    )
    has_custom_name = len(configs) == 1 and not is_built_in("dataset", cfg.dataset.name)
    configs = [
        config._replace(name=cfg.dataset.name)
        if config.path and (has_custom_name or is_lfw_pairs_file(config.path))
        else config
        for config in configs
    ]
    validate_distinct_names(configs)
    for config in configs[1:]:  # An invalid list is refused before the first one is scored.
        if config.path:
            read_pair_list(config.path, config.dataset, cfg.data_dir)
    return configs


def _verify_pair_list(cfg: VerifyConfig, pair_list: PairListConfig) -> Result:
    name, path, dataset, crop = pair_list
    if path and not may_refer_to_dataset(path, dataset):
        defaults = vars(DatasetConfig(name))
        dataset = replace(dataset, name=name, **{k: defaults[k] for k in _IMAGE_DISCOVERY_KEYS})
    subgroup = cfg.subgroup or (RFW_SUBGROUP_COLUMN if name == "rfw" else None)
    cfg = cfg.model_copy(
        update={"pairs": path and [path], "dataset": dataset, "crop": crop, "subgroup": subgroup}
    )
    stored, device = (
        cfg.context.stored_model,
        choose_device(cfg.device) if cfg.gpu_ranking else None,
    )
    training_crop_method = stored.crop["method"] if stored else "none"
    protocol = VerificationProtocol(path, cfg.false_accept_rates, device, training_crop_method)
    # The data set's name locates its images, so the list's name replaces it only in the record.
    labels = JobSpec(columns={"dataset": name}, settings={"dataset.name": name})
    return run_scoring_job(cfg, protocol, resolve_descriptors(cfg, cfg.descriptors), None, labels)
