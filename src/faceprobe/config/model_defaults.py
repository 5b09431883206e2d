"""Fills in the `backbone` and `activation` settings that the user left unset.

The values come from the checkpoint or gallery file being loaded, or else from default YAML files.
"""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from faceprobe.config.component_schemas import MIXED_ACTIVATIONS, BackboneConfig
from faceprobe.config.errors import validate_config
from faceprobe.config.nodes import ConfigGroups, ConfigNode, drop_null_values
from faceprobe.config.run_schema import RunConfig
from faceprobe.config.schemas import ModelConfig
from faceprobe.config.stored_model import StoredModel
from faceprobe.data.preprocessing.cropping import upgrade_crop_settings
from faceprobe.errors import UserError, require
from faceprobe.gallery.store import GalleryStore
from faceprobe.models.backbone_spec import BackboneSpec
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.preprocessing import Preprocessing
from faceprobe.models.components import TARGET_KEY, ComponentSpec
from faceprobe.storage.cache import Cache

_TRAINING_KEYS = ("freeze_until", "batch_norm")


def resolve_model(
    config: ConfigNode, schema: type[RunConfig], groups: ConfigGroups
) -> tuple[Backbone, StoredModel | None]:
    """Fill in the unset `backbone` and `activation` settings of `config`, in place.

    Args:
        config: The composed settings.
        schema: The pydantic model of the command's settings, which names the default backbone.
        groups: The YAML file selected for each Hydra config group.

    Returns:
        The backbone, possibly without weights; and the settings saved in the checkpoint, gallery
        or ONNX file that provides it, or None.
    """
    stored = _read_stored_model(config, groups)
    node, model_dir = dict(config["backbone"]), Path(config["model_dir"]).expanduser()
    training_options = {key: node.pop(key) for key in _TRAINING_KEYS if key in node}
    if training_options and not schema.trains_model:
        raise UserError(
            f"backbone.{next(iter(training_options))} is only for `faceprobe train`. Remove it."
        )
    if stored and stored.model:
        node = _resolve_stored_backbone(node, stored.model.backbone, groups)
        cache_limit_gb = validate_config(float, config["cache_limit_gb"])
        cache = Cache(Path(config["cache_dir"]).expanduser(), cache_limit_gb)
        weights_file = validate_config(BackboneConfig, node).weights_file
        model = stored.model.relocate_weights(weights_file, model_dir, cache)
        stored, spec = replace(stored, model=model), replace(model.backbone)
    else:
        default_node = groups.load_node("backbone", schema.default_backbone)
        node = groups.resolve_component("backbone", node, default_node)
        spec = _build_backbone_spec(node, model_dir)

    meta_backbone = spec.meta_backbone
    preprocessing = _override_preprocessing(meta_backbone, node)
    meta_backbone.set_preprocessing(preprocessing)
    if export_metadata := getattr(meta_backbone, "export_metadata", None):
        stored = StoredModel.from_export(export_metadata, Path(str(spec.weights)))
    if training_options and not training_options.get("batch_norm"):
        training_options["batch_norm"] = _choose_batch_norm_mode(spec, stored)
    config["backbone"] = node | training_options
    config["backbone"]["preprocessing"] = dict(vars(meta_backbone.preprocessing))
    if issubclass(schema, ModelConfig):
        config["activation"] = _resolve_activation(
            config, groups, meta_backbone, stored, schema.trains_model
        )
    return meta_backbone, stored


def read_gallery_crop_settings(config: ConfigNode) -> ConfigNode:
    """Return the `crop.refine` and `crop.detection_size` stored in the file `config["gallery"]`.

    The result is empty if there is no such file. These two face detection settings are the defaults
    even if the user selects a backbone instead of using the gallery's.
    """
    if not (path := _find_gallery_file(config)):
        return {}
    crop = upgrade_crop_settings(GalleryStore(path).get_setting("recipe")["crop"])
    return {key: crop[key] for key in crop.keys() & {"refine", "detection_size"}}


def to_config_node(component: ComponentSpec) -> ConfigNode:
    """Return `component` as a Hydra config dictionary: its `name`, `_target_` and options."""
    return {"name": component.name, TARGET_KEY: component.import_path} | component.options


def _find_gallery_file(config: ConfigNode) -> Path | None:
    path = Path(str(config.get("gallery") or "")).expanduser()
    return path if path.is_file() else None


def _read_stored_model(config: ConfigNode, groups: ConfigGroups) -> StoredModel | None:
    if config["checkpoint"] is not None:
        checkpoint_path = Path(str(config["checkpoint"])).expanduser()
        return StoredModel.from_checkpoint(checkpoint_path, groups.catalog)
    gallery_path = _find_gallery_file(config)
    if gallery_path and not groups.is_selected("backbone", config["backbone"]):
        return StoredModel.from_gallery(gallery_path, groups.catalog)
    return None


def _choose_batch_norm_mode(spec: BackboneSpec, stored: StoredModel | None) -> str:
    """Return the mode that a checkpoint was trained in, or else `frozen` for loaded weights."""
    training = stored and stored.checkpoint and stored.checkpoint.metadata.training
    if training:  # Format 1 did not record it.
        return training["settings"]["backbone.batch_norm"]
    return "frozen" if spec.is_pretrained else "train"


def _override_preprocessing(backbone: Backbone, node: ConfigNode) -> Preprocessing:
    """Return the preprocessing of `backbone`, overridden by the values that `node` sets."""
    settings = vars(backbone.preprocessing) | drop_null_values(node.get("preprocessing") or {})
    return validate_config(Preprocessing, settings, "backbone.preprocessing: ")


def _build_backbone_spec(node: ConfigNode, model_dir: Path) -> BackboneSpec:
    preprocessing = drop_null_values(node.get("preprocessing") or {})
    cfg = validate_config(BackboneConfig, node | {"preprocessing": preprocessing}, "backbone: ")
    spec = BackboneSpec(cfg.to_spec("backbone"), output=cfg.output, channels_last=cfg.channels_last)
    _override_preprocessing(Backbone({}), node)  # Rejects invalid values before any download.
    if spec.backbone_class.supports_meta_init:
        # It needs no weights yet, so printing the configuration downloads nothing.
        return replace(spec, preprocessing=preprocessing)
    weights = (
        Path(cfg.weights_file).expanduser()
        if cfg.weights_file
        else spec.fetch_default_weights(model_dir)[0]
    )
    return replace(spec, weights=str(weights) if weights else None, preprocessing=preprocessing)


def _resolve_stored_backbone(
    node: ConfigNode, spec: BackboneSpec, groups: ConfigGroups
) -> ConfigNode:
    """Return the `backbone` settings for `spec`, a backbone read from a checkpoint or gallery.

    The user's settings in `node` may override `weights`, `preprocessing` and `channels_last`. A
    different backbone name or constructor option raises `UserError`.
    """
    stored_node = to_config_node(spec.component) | {"output": spec.output}
    configured = groups.resolve_component("backbone", node, stored_node)
    require(
        configured["name"] == spec.name,
        f"The checkpoint's or gallery's backbone is {spec.name}, which cannot be changed. Remove "
        f"backbone={configured['name']}.",
    )
    file_defaults = groups.read_if_exists("backbone", spec.name)
    for key in configured.keys() - {"weights", "preprocessing", "channels_last", "same_as"}:
        require(
            configured[key] in (stored_node.get(key), file_defaults.get(key)),
            f"The checkpoint or gallery was saved with backbone.{key}={stored_node.get(key)}, "
            f"which cannot be changed. Remove backbone.{key}={configured[key]}.",
        )
    default_preprocessing = file_defaults.get("preprocessing") or {}
    preprocessing = {
        key: value
        for key, value in (configured.get("preprocessing") or {}).items()
        if value != default_preprocessing.get(key)
    }
    weights = node["weights"] or stored_node.get("weights")
    overrides = {"weights": weights, "preprocessing": preprocessing}
    overrides |= drop_null_values({"channels_last": node.get("channels_last")})
    return stored_node | {"channels_last": spec.channels_last} | overrides


def _resolve_activation(
    config: ConfigNode,
    groups: ConfigGroups,
    meta_backbone: Backbone,
    stored: StoredModel | None,
    is_training: bool,
) -> ConfigNode:
    """Return the `activation` settings with their defaults filled in.

    In the result, `sites` lists the names of the backbone's activation modules to replace. It is
    empty for `activation=native`, which replaces none. Every other site has its native activation,
    whatever a stored model had there, unless the name is `MIXED_ACTIVATIONS`.
    """
    stored_by_site = stored.model.activations if stored and stored.model else {}
    stored_spec = next(iter(stored_by_site.values()), None)
    if any(spec != stored_spec for spec in stored_by_site.values()):
        mixed = {"name": MIXED_ACTIVATIONS, TARGET_KEY: None, "sites": list(stored_by_site)}
        if (config.get("activation") or {}) in ({}, mixed):
            return mixed
        stored_spec = None
    if stored_spec:
        default = to_config_node(stored_spec)
    else:
        name = meta_backbone.training_activation if is_training and not stored else "native"
        default = groups.load_node("activation", name)
    node = groups.resolve_component("activation", config.get("activation") or {}, default)
    if node[TARGET_KEY] is None:
        options = [key for key, value in node.items() if key != "name" and value not in (None, [])]
        require(
            not options,
            f"activation=native takes no {', '.join(sorted(options))}, because it keeps the "
            "backbone's activations. Remove those activation options, or select another "
            "activation.",
        )
        return node | {"sites": []}
    if stored_spec and node["name"] == default["name"]:
        node = default | {"sites": list(stored_by_site)} | drop_null_values(node)
    if node.get("sites") is not None:
        return node | {"sites": _expand_site_patterns(node["sites"], meta_backbone)}
    last_frozen = config["backbone"].get("freeze_until")
    frozen = set() if last_frozen is None else meta_backbone.get_modules_until(str(last_frozen))
    trainable = meta_backbone.get_modules_until(None) - frozen
    sites = meta_backbone.select_default_sites(trainable, f"activation={node['name']}")
    return node | {"sites": sites}


def _expand_site_patterns(patterns: Any, meta_backbone: Backbone) -> list[str]:
    """Return the names of the backbone modules that `patterns` (`activation.sites`) selects.

    A glob is matched against the backbone's activation modules. An exact name may be any module's.
    """
    sites = []
    for pattern in map(str, patterns if isinstance(patterns, list) else [patterns]):
        matches = [site for site in meta_backbone.sites if fnmatchcase(site, pattern)]
        if not matches:
            meta_backbone.get_module(pattern, "activation site")
        sites += matches or [pattern]
    require(
        sites,
        "activation.sites is empty. List the backbone modules to replace, or use "
        "activation=native to replace none.",
    )
    return list(dict.fromkeys(sites))
