"""Builds model and descriptor definitions from a command's settings, and hashes them.

A descriptor defines a feature vector: the backbone layer to read, its scaling and its distance.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from faceprobe.commands.jobs import JobSpec
from faceprobe.config.component_schemas import MIXED_ACTIVATIONS
from faceprobe.config.errors import validate_config
from faceprobe.config.schemas import EmbeddingConfig, ModelConfig
from faceprobe.errors import require, require_choice
from faceprobe.inference.descriptors import (
    ALL_SITES,
    EMBEDDING,
    PIXELS,
    Descriptor,
    parse_activation_spec,
)
from faceprobe.inference.embedder import InferenceConfig
from faceprobe.inference.embedder_spec import EmbedderSpec
from faceprobe.models.backbone_spec import BackboneSpec
from faceprobe.models.components import TARGET_KEY, ComponentSpec
from faceprobe.models.revisions import list_enclosing_parameters
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.catalog import Catalog
from faceprobe.storage.digests import compute_digest

log = logging.getLogger(__name__)


def load_model_spec(cfg: ModelConfig) -> ModelSpec:
    """Return the definition of the model that `cfg` selects, downloading its weights if needed.

    It covers the backbone, its weights and any replacement activations. Its `build()` creates the
    network.
    """
    stored, node = cfg.context.stored_model, cfg.backbone
    layout: dict[str, Any] = {
        "preprocessing": node.preprocessing,
        "channels_last": node.channels_last,
    }
    if stored and stored.model:
        backbone = replace(stored.model.backbone, **layout)
        model = replace(stored.model, backbone=backbone)
        if stored.checkpoint and "checkpoint" not in cfg.context.swept_keys:
            log.info("Checkpoint: %s", stored.checkpoint.path)
    else:
        backbone = BackboneSpec(
            node.to_spec("backbone"), seed=cfg.seed, output=node.output, **layout
        )
        model = ModelSpec(backbone.with_weights(node.weights_file, cfg.model_dir, cfg.cache))
    if cfg.activation.name == MIXED_ACTIVATIONS:
        return model
    activations = {site: cfg.activation.to_spec("activation") for site in cfg.activation.sites}
    restores_native = model.activations.keys() - activations.keys()
    model = model.with_activations(activations)
    if restores_native:  # A native activation's parameters come from the pretrained weights.
        return model.relocate_weights(node.weights_file, cfg.model_dir, cfg.cache)
    return model


def build_inference_config(cfg: EmbeddingConfig) -> InferenceConfig:
    """Return the precision and the device that `cfg` selects for inference."""
    return InferenceConfig(cfg.precision, cfg.device)


def build_embedder_spec(cfg: EmbeddingConfig, node: dict[str, Any]) -> EmbedderSpec:
    """Return the definition of a photo-to-vector pipeline: preprocessing, model and descriptor.

    `node` holds the `descriptor` settings, such as the layer to read. The rest comes from `cfg`.
    """
    descriptor = build_descriptor(cfg, node)
    require(
        descriptor.layer != PIXELS,
        f"descriptor={descriptor.name} uses raw pixels, but this operation needs features from a "
        "network. Use, for example, descriptor=embedding.",
    )
    return EmbedderSpec(load_model_spec(cfg), descriptor, cfg.crop, cfg.illumination)


def resolve_descriptors(cfg: EmbeddingConfig, names: Iterable[str]) -> list[Descriptor]:
    """Return the `Descriptor` (feature vector definition) for each distinct name in `names`.

    Args:
        cfg: The resolved settings.
        names: Each is the case-insensitive name of a YAML file in the `descriptor` config group, or
            the name of a backbone module whose output is the feature vector.
    """
    catalog, meta_backbone = cfg.context.catalog, cfg.context.meta_backbone
    stems = {stem.lower(): stem for stem in catalog.list_files("descriptor")}
    descriptors = {}
    for name in names:
        if stem := stems.get(name.lower()):
            node = {"name": stem} | catalog.read_config("descriptor", stem)
        else:
            if not (meta_backbone and name in meta_backbone.module_paths):
                require_choice("descriptor", name, [*stems.values(), "or a module's name"])
            node = {"name": name, "layer": name}
        descriptors[node["name"]] = build_descriptor(cfg, node)
    require(
        descriptors,
        "The setting descriptors is empty. List at least one feature type, as in "
        "descriptors=[embedding].",
    )
    return list(descriptors.values())


def build_descriptor(cfg: EmbeddingConfig, node: dict[str, Any]) -> Descriptor:
    """Return the `Descriptor` (feature vector definition) that the settings `node` specify.

    `cfg.mirror`, unless it is None, overrides whether the flipped image's features are added.
    """
    name, stored = node["name"], cfg.context.stored_model
    if name == EMBEDDING:
        node = {"mirror": cfg.backbone.preprocessing["mirrored"]} | node
        if stored and stored.distance:  # An exported file's output is already scaled.
            node |= {"scaling": "none", "distance": stored.distance}
    if cfg.mirror is not None:
        node = node | {"mirror": cfg.mirror}
    nodes_by_site = node.get("activations") or {}
    require(
        isinstance(nodes_by_site, dict),
        f"In descriptor {name}, activations must map backbone module names to activation "
        f"settings, not be {nodes_by_site!r}.",
    )
    activations = {
        site: _build_activation_spec(name, activation, cfg.context.catalog)
        for site, activation in nodes_by_site.items()
    }
    descriptor = validate_config(Descriptor, node | {"activations": {}}, f"descriptor {name}: ")
    return replace(descriptor, activations=activations)


def _build_activation_spec(descriptor: str, node: Any, catalog: Catalog) -> ComponentSpec:
    require(
        isinstance(node, dict) and node.keys() & {"name", TARGET_KEY},
        f"In descriptor {descriptor}, each value in activations must be a mapping with name or "
        f"{TARGET_KEY}, such as {{name: ab_relu, alpha: 1}}, not {node!r}.",
    )
    if TARGET_KEY not in node:
        return parse_activation_spec(node, catalog)
    name = catalog.find_name_by_target("activation", node[TARGET_KEY]) or node[TARGET_KEY]
    unnamed = {key: value for key, value in node.items() if key != "name"}
    return ComponentSpec.from_node("activation", name, unnamed)


def describe_model(cfg: ModelConfig, model: ModelSpec | None) -> JobSpec:
    """Return the job metadata that identifies `model`: its backbone's name and content hashes.

    The hashes cover the weights, the source code of custom components, and the checkpoint in `cfg`,
    if any. The result is empty if `model` is None.
    """
    if model is None:
        return JobSpec()
    sha256, preloaded = model.backbone.weights_sha256, model.backbone.preloaded_sha256
    sha256 = compute_digest(sha256, preloaded) if preloaded else sha256
    settings = get_code_versions(model.components) | {"backbone.sha256": sha256 and sha256[:12]}
    spec = JobSpec({"backbone": model.backbone.name}, settings, {"model": model.fingerprint})
    if name := getattr(cfg.backbone, "freeze_until", None):
        keys = list_enclosing_parameters(model.backbone.meta_backbone, name)
        spec |= JobSpec(inputs={"enclosing_parameters": keys} if keys else {})
    stored = cfg.context.stored_model
    if not (stored and stored.checkpoint and stored.model):
        seed = None if model.backbone.is_pretrained else model.backbone.seed
        return spec | JobSpec(settings={"checkpoint": None}, facts={"model_seed": seed})
    path, short_hash = stored.checkpoint.path.resolve(), stored.model.fingerprint[:10]
    label = f"{path.parent.name}/{path.stem} ({short_hash[:4]})"
    training = stored.checkpoint.metadata.training
    # A run's best and last checkpoints are separate methods, even if their weights are equal.
    inputs = {"training": compute_digest(training)}
    facts = {"labels": {"checkpoint": label}, "training": training}
    return spec | JobSpec({}, {"checkpoint": short_hash}, inputs, facts)


def get_code_versions(components: Iterable[ComponentSpec]) -> dict[str, str | None]:
    """Return the source code hash of each custom component, by a key such as `head.code`.

    Components from faceprobe or from an installed library are omitted.
    """
    return {f"{item.kind}.code": item.code_version for item in components if item.code_version}


def describe_descriptors(cfg: ModelConfig, descriptors: Sequence[Descriptor]) -> JobSpec:
    """Return job metadata with hashes of the feature vector definitions in `descriptors`.

    `inputs["descriptors"]` has a hash of each one's settings. `facts["versions"]` has a hash of
    each one's YAML file and custom activation code, so that reports can detect an edit.
    """
    versions = {
        item.name: cfg.context.catalog.hash_config("descriptor", item.name)
        + "".join(filter(None, get_code_versions(item.activations.values()).values()))
        for item in descriptors
    }
    fingerprints = [[item.name, item.distance, item.compute_fingerprint()] for item in descriptors]
    inputs: dict[str, Any] = {"descriptors": fingerprints}
    backbone = cfg.context.meta_backbone
    uses_all_sites = any(ALL_SITES in item.activations for item in descriptors)
    if backbone and uses_all_sites and not backbone.declared_sites:
        inputs["sites"] = backbone.sites  # They are found by a trace, which a release may refine.
    return JobSpec(inputs=inputs, facts={"versions": versions})
