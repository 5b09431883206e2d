"""Fills in the defaults of a composed Hydra configuration, and validates it with pydantic."""

import logging
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from faceprobe.config.dataset_defaults import resolve_datasets
from faceprobe.config.errors import validate_config
from faceprobe.config.named_models import select_named_model
from faceprobe.config.nodes import ConfigGroups, ConfigNode, drop_null_values, merge_nodes
from faceprobe.config.run_schema import REPEAT_CONFIG_NAME, ResolutionContext, RunConfig
from faceprobe.config.schemas import PreprocessingConfig
from faceprobe.config.unused_settings import get_setting, reset_to_defaults
from faceprobe.errors import require
from faceprobe.models.components import TARGET_KEY
from faceprobe.runs.fingerprint import flatten_config
from faceprobe.storage.catalog import Catalog
from faceprobe.storage.directories import get_default_directory

if TYPE_CHECKING:
    from faceprobe.config.stored_model import StoredModel
    from faceprobe.models.backbones.base import Backbone

log = logging.getLogger(__name__)
_SECTION_EXAMPLES = {
    "trainer": "accelerator=gpu",
    "split": "seed=0",
    "checkpoints": "keep=false",
    "display_names": "relu=Plain",
}


def resolve_config(
    composed: DictConfig,
    schema: type[RunConfig],
    catalog: Catalog,
    hydra_node: Any = None,
    sweep_values: Mapping[str, Sequence[str]] | None = None,
) -> RunConfig:
    """Return a command's validated settings, with every default filled in.

    A changed setting that the job would not use raises `UserError`. If a swept setting is the
    cause, it is reset instead, because other jobs of the sweep can use it.

    Args:
        composed: The configuration as Hydra composed it, from files and overrides.
        schema: The pydantic model of the command's settings.
        catalog: The built-in and the user's YAML files.
        hydra_node: The configuration's `hydra` section, which records the selected YAML files and
            the overrides. None if it is unavailable.
        sweep_values: The values of each swept setting, by key. None or empty outside a sweep.
    """
    resolver = _Resolver(schema, hydra_node, sweep_values or {})
    choices: Any = OmegaConf.to_container(hydra_node.runtime.choices) if hydra_node else {}
    groups, composed = ConfigGroups.from_hydra_choices(catalog, choices), strip_hydra_node(composed)
    cfg = resolver.resolve(composed, groups)
    command = schema.job_command or cfg.command
    # A job's saved configuration has the values of its recipe and its sweep, not their files.
    is_saved = hydra_node and (
        choices.keys().isdisjoint(catalog.list_groups(command))
        or hydra_node.job.config_name == REPEAT_CONFIG_NAME
    )
    unused = {
        item.key: item
        for item in cfg.iter_unused_settings()
        if not is_saved or any(_is_within(key, [item.key]) for key in cfg.context.overrides)
    }
    config: Any = OmegaConf.to_container(composed)
    groups, changed_keys = reset_to_defaults(command, config, groups, unused)
    if not changed_keys:
        return cfg
    default_cfg = resolver.resolve(OmegaConf.create(config), groups, changed_keys)
    swept_keys = {key.partition(".")[0] for key in resolver.sweep_values.keys() - changed_keys}
    for key, reason, causes in map(unused.__getitem__, changed_keys):
        if get_setting(cfg.to_dict(), key) != get_setting(default_cfg.to_dict(), key):
            require(
                swept_keys.intersection(causes),
                f"The setting {key} has no effect, because {reason}. Remove it.",
            )
            log.info("The setting %s does not apply to the jobs in which %s.", key, reason)
    return default_cfg


@dataclass(frozen=True)
class _Resolver:
    """The arguments of `resolve_config` that stay the same when unused settings are reset."""

    schema: type[RunConfig]
    hydra_node: Any
    sweep_values: Mapping[str, Sequence[str]]

    def resolve(
        self, composed: DictConfig, groups: ConfigGroups, reset_keys: Sequence[str] = ()
    ) -> RunConfig:
        """Return the validated settings, without recording the overrides of `reset_keys`."""
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        choices = dict(groups.choices)
        select_named_model(config, choices, groups.catalog)
        nodes = {key: node for key, node in config.items() if isinstance(node, dict)}
        catalog = Catalog(groups.catalog.config_dirs, deepcopy(nodes))
        groups = replace(groups, catalog=catalog, choices=choices)
        groups.validate_selected_files()
        _validate_list_choices(groups, self.schema, config["command"])
        _validate_structure(config)
        dropped_keys = [*reset_keys, *_drop_inapplicable_options(config, groups, self.sweep_values)]

        resolved = deepcopy(config)
        context = _resolve_defaults(resolved, self.schema, groups)
        cfg = validate_config(self.schema, resolved)

        explicit = flatten_config(config)
        unset_keys = {
            key for key in flatten_config(cfg.to_dict()) if explicit.get(key) in (None, "auto")
        }
        name_keys = {f"{group}.name" for group in nodes if groups.is_selected(group, nodes[group])}
        overrides = self.hydra_node.overrides.task if self.hydra_node else []
        cfg._context = replace(
            context,
            derived_keys=unset_keys - name_keys,
            overrides={
                key: value.strip("'")
                for key, _, value in (item.lstrip("+").partition("=") for item in overrides)
                if not _is_within(key, dropped_keys)
            },
            is_single_job=bool(self.hydra_node) and self.hydra_node.mode == RunMode.RUN,
            swept_keys=list(self.sweep_values),
            job_count=prod(len(values) or 1 for values in self.sweep_values.values()),
        )
        return cfg


def _is_within(key: str, parent_keys: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{parent}.") for parent in parent_keys)


def require_command(composed: DictConfig, command: str) -> None:
    """Raise `UserError` unless the `command` setting in `composed` equals `command`."""
    declared = composed.get("command")
    require(
        declared == command,
        f"The configuration has command={declared}, but the command being run is `faceprobe "
        f"{command}`. Use a configuration for that command.",
    )


def strip_hydra_node(composed: DictConfig) -> DictConfig:
    """Return a copy of `composed` without the key `hydra`, which holds Hydra's own settings."""
    return OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])


def _validate_list_choices(groups: ConfigGroups, schema: type[RunConfig], command: str) -> None:
    """Raise `UserError` for a list of files, which Hydra would merge, where one is expected."""
    for group, names in groups.list_choices.items():
        require(
            group in schema.multiple_choice_groups or group not in schema.model_fields,
            f"`faceprobe {command}` takes one {group}, not {group}=[{','.join(names)}]. To run one "
            f"job for each, write -m {group}={','.join(names)}.",
        )


def _validate_structure(config: ConfigNode) -> None:
    for key, example in _SECTION_EXAMPLES.items():
        is_section = isinstance(config.get(key, {}), dict)
        require(
            is_section,
            f"{key} is a group of settings, so it cannot be {config.get(key)!r}. Set one of its "
            f"keys, for example, {key}.{example}.",
        )


def _validate_optimized_metric(config: ConfigNode, schema: type[RunConfig]) -> None:
    """Raise `UserError` if `optimized_metric` is not a metric that the command can optimize.

    The check is skipped if callbacks or a custom training module are configured, because they may
    log additional metrics.
    """
    has_user_metrics = config.get("callbacks") or config.get("module")
    if (result_spec := schema.find_result_spec(config)) and not has_user_metrics:
        key = str(config["optimized_metric"] or schema.get_default_metric(config))
        require(
            result_spec.get_metric(key).spec.direction,
            f"optimized_metric={key} is not among the results that this command can optimize. "
            "Choose from: "
            f"{', '.join(spec.name for spec in result_spec.metrics if spec.direction)}.",
        )


def _drop_inapplicable_options(
    config: ConfigNode, groups: ConfigGroups, sweep_values: Mapping[str, Sequence[str]]
) -> list[str]:
    """Delete from `config` the options that apply only to other jobs of the same sweep.

    In `-m activation=relu,ab_relu activation.alpha=1`, `alpha` does not apply to the ReLU job.
    Returns the deleted keys, such as `activation.alpha`.
    """
    dropped = []
    swept_names = set(re.findall(r"[^][,\s]+", ",".join(sweep_values.get("dataset", ()))))
    other_members = swept_names - set(groups.list_choices.get("dataset", ()))
    for name in other_members & (config.get("datasets") or {}).keys():
        member = config["datasets"].pop(name)
        if name == groups.choices.get("dataset"):
            config["dataset"] = merge_nodes(config["dataset"], member)
        else:
            dropped.append(f"datasets.{name}")
    for group in sweep_values.keys() & groups.choices.keys() & config.keys():
        inapplicable = groups.find_inapplicable_options(group, sweep_values[group])
        for option in inapplicable & config[group].keys():
            del config[group][option]
            dropped.append(f"{group}.{option}")
    return dropped


def _resolve_defaults(
    config: ConfigNode, schema: type[RunConfig], groups: ConfigGroups
) -> ResolutionContext:
    """Fill in the unset settings of `config` in place, and return the objects loaded for that.

    The result holds the backbone, and the checkpoint, gallery or ONNX metadata, if there are any.
    """
    for key, kind in (("data_dir", "data"), ("model_dir", "models"), ("cache_dir", "cache")):
        config[key] = config.get(key) or str(get_default_directory(kind))
    config["logger"] = groups.drop_stale_options("logger", config.get("logger") or {})
    if "dataset" in config:
        resolve_datasets(config, groups)
    if "split" in config and config["split"].get("seed") is None:
        config["split"]["seed"] = config["seed"]
    schema.resolve_before_model(config, groups)
    _validate_optimized_metric(config, schema)
    context = ResolutionContext(groups.catalog)
    if issubclass(schema, PreprocessingConfig) and config["backbone"] is None:
        _resolve_preprocessing(config, aligned=False, stored=None)
    elif issubclass(schema, PreprocessingConfig):
        # This imports torch, which the commands without a model do not need.
        from faceprobe.config.model_defaults import read_gallery_crop_settings, resolve_model

        meta_backbone, stored = resolve_model(config, schema, groups)
        config["crop"] = read_gallery_crop_settings(config) | drop_null_values(config["crop"])
        _resolve_preprocessing(config, meta_backbone.aligned, stored)
        _resolve_descriptors(config, schema, groups, meta_backbone, stored)
        context = replace(context, stored_model=stored, meta_backbone=meta_backbone)
    schema.resolve_after_model(config, groups, context)
    return context


def _resolve_preprocessing(config: ConfigNode, aligned: bool, stored: StoredModel | None) -> None:
    config["crop"] = _resolve_crop(config, aligned, stored)
    illumination = drop_null_values(config.get("illumination") or {})
    if stored and "method" not in illumination:
        illumination = stored.illumination | illumination
    config["illumination"] = illumination


def _resolve_crop(config: ConfigNode, aligned: bool, stored: StoredModel | None) -> ConfigNode:
    """Return the face cropping settings, `crop`, with the default method filled in.

    The user's `crop.method` takes precedence over the one saved in `stored`. The default is `yunet`
    if the backbone expects `aligned` faces, and otherwise the data set's `crop` setting.
    """
    crop = drop_null_values(config["crop"])
    method = crop.get("method", "auto")
    if method != "auto":
        if stored and stored.crop["method"] == method:
            return {"refine": stored.crop["refine"]} | crop
        return crop
    crop.pop("method", None)
    inherited = stored.crop if stored else {"method": "auto"}
    follows_dataset = stored and stored.crop_was_default and "dataset" in config
    if inherited["method"] == "auto" or follows_dataset:
        dataset_method = config.get("dataset", {}).get("crop", "none")
        inherited = inherited | {"method": "yunet" if aligned else dataset_method}
    return inherited | crop


def _resolve_descriptors(
    config: ConfigNode,
    schema: type[RunConfig],
    groups: ConfigGroups,
    meta_backbone: Backbone,
    stored: StoredModel | None,
) -> None:
    if "descriptors" in config and config["descriptors"] is None:
        is_unmodified = not (stored or config["activation"][TARGET_KEY])
        names = meta_backbone.default_descriptors if is_unmodified else ["embedding"]
        config["descriptors"] = list(names)
    if "descriptor" in schema.model_fields:
        node = config.get("descriptor") or {}
        if name := groups.resolve_name("descriptor", node):
            config["descriptor"] = node | {"name": name}
        else:
            default = (stored and stored.descriptor) or groups.load_node("descriptor", "embedding")
            config["descriptor"] = default | node
