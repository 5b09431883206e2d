"""A serializable description of a model: a backbone, its new activations and its trained tensors.

Checkpoints and galleries (databases of enrolled faces) store it to identify their model.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from faceprobe.errors import UserError, require
from faceprobe.models.activation_building import build_activation
from faceprobe.models.backbone_spec import BackboneSpec
from faceprobe.models.backbones.adaptation import initialize_lazy_parameters
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.module_backbone import has_external_code
from faceprobe.models.components import ComponentSpec, collect_code_versions, require_same_code
from faceprobe.models.initial_weights import compute_tensors_sha256, use_seed
from faceprobe.models.probes import probe_inference
from faceprobe.models.winograd.convolution import use_winograd
from faceprobe.storage.cache import Cache
from faceprobe.storage.catalog import Catalog
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class ModelSpec:
    """Describes how to rebuild a model from a backbone, new activations and trained tensors.

    Attributes:
        backbone: The backbone network with its initial weights, before any training.
        activations: The activations to insert, keyed by the name of the module that each replaces.
        trained_tensors: The tensors from training that override the initial weights, by their key
            in the backbone's state dict.
        writes_back: Whether the activations at `Backbone.write_back_sites` overwrite their input.
            It is False only for a model from faceprobe 0.2 or earlier, which was trained without.
    """

    backbone: BackboneSpec
    activations: dict[str, ComponentSpec] = field(default_factory=dict)
    trained_tensors: dict[str, Tensor] = field(default_factory=dict)
    writes_back: bool = True

    @classmethod
    def from_stored(
        cls,
        stored: Mapping[str, Any],
        trained_tensors: dict[str, Tensor],
        catalog: Catalog,
        format_version: int,
    ) -> ModelSpec:
        """Rebuild a `ModelSpec` from the plain data in a checkpoint or a gallery file.

        Raises `UserError` if the source code of a custom backbone or activation has changed since
        the file was written.

        Args:
            stored: The dictionary that `to_stored` returned.
            trained_tensors: The backbone tensors that the file contains, by state dict key.
            catalog: The available YAML configs, which map each stored name to an import path.
            format_version: The version of the file format. Version 1 did not store the input
                settings or the name of the output module, so the backbone's defaults apply.
        """
        backbone = BackboneSpec(
            ComponentSpec.from_stored(stored["backbone"], catalog),
            weights=stored["weights"],
            weights_sha256=stored["weights_sha256"],
            seed=stored["seed"],
            preprocessing=stored["preprocessing"] if format_version > 1 else {},
            output=stored["output"] if format_version > 1 else None,
            channels_last=stored.get("channels_last"),
            saved_preloaded_sha256=stored.get("loaded_sha256"),
            is_stored=True,
        )
        activations = {
            site: ComponentSpec.from_stored(activation, catalog)
            for site, activation in stored["activations"].items()
        }
        model = cls(backbone, activations, trained_tensors, stored.get("writes_back", False))
        require_same_code(model.components, stored["own_code"], catalog, format_version)
        return model

    def to_stored(self) -> dict[str, Any]:
        """Return the model description as plain data for a file, without the trained tensors."""
        backbone = self.backbone
        return {
            "backbone": backbone.component.to_stored(),
            "weights": backbone.weights,
            "weights_sha256": backbone.weights_sha256,
            "seed": backbone.seed,
            "preprocessing": dict(vars(backbone.meta_backbone.preprocessing)),
            "output": backbone.output,
            "channels_last": backbone.channels_last,
            "writes_back": self.writes_back,
            "loaded_sha256": backbone.preloaded_sha256,
            "activations": {site: spec.to_stored() for site, spec in self.activations.items()},
            "own_code": collect_code_versions(self.components),
        }

    @property
    def components(self) -> list[ComponentSpec]:
        """The `ComponentSpec` of the backbone, followed by that of each replacement activation."""
        return [self.backbone.component, *self.activations.values()]

    @property
    def sites(self) -> list[str]:
        """The module names of the backbone's replaceable activations and of replaced modules."""
        return list(dict.fromkeys([*self.backbone.meta_backbone.sites, *self.activations]))

    def relocate_weights(self, file: str | None, model_dir: Path, cache: Cache) -> ModelSpec:
        """Return a copy with the path of the backbone's pretrained weights on this machine.

        Raises `UserError` if the weights file, or weights that the backbone's constructor loads by
        itself, differ from those that the model was saved with. If the trained tensors replace
        all initial weights, and the backbone can be built without them, they are not looked for.

        Args:
            file: The path of the weights file. If None, the path that was saved with the model is
                tried first, and then the backbone's default weights.
            model_dir: The directory that the default weights are downloaded to if necessary.
            cache: The cache of file digests, which avoids hashing an unchanged file again.
        """
        if not file and self.backbone.can_skip_initial_weights:
            model = replace(self, backbone=replace(self.backbone, skips_initial_weights=True))
            if model._replaces_all(model.backbone.meta_backbone.state_dict()):
                return model
        backbone = replace(self.backbone, skips_initial_weights=False)
        backbone = backbone.relocate_weights(file, model_dir, cache)
        model, saved_sha256 = replace(self, backbone=backbone), backbone.saved_preloaded_sha256
        if saved_sha256 and not model._replaces_all(backbone.preloaded_tensors):
            require(
                backbone.preloaded_sha256 == saved_sha256,
                f"The constructor of the backbone {backbone.name} now loads other weights than "
                "when the model was saved (the SHA-256 of those tensors started with "
                f"{saved_sha256[:12]}). Restore the weights file that it loaded then.",
            )
        return model

    def with_activation(self, activation: ComponentSpec, sites: Iterable[str]) -> ModelSpec:
        """Return a copy in which `activation` replaces each backbone module named in `sites`.

        The trained tensors of a replaced module, such as PReLU slopes, are discarded unless the
        module was already replaced by an activation with the same config name.
        """
        return self.with_activations(self.activations | dict.fromkeys(sites, activation))

    def with_activations(self, activations: dict[str, ComponentSpec]) -> ModelSpec:
        """Return a copy with exactly these replacement `activations`, by site.

        Every other site has its native activation. The trained tensors of a site are discarded if
        the config name of its activation changes.
        """
        old, new = (
            {(site, spec.name) for site, spec in specs.items()}
            for specs in (self.activations, activations)
        )
        stale_prefixes = self.get_state_prefixes(site for site, _ in old ^ new)
        tensors = {
            key: tensor
            for key, tensor in self.trained_tensors.items()
            if not key.startswith(stale_prefixes)
        }
        return ModelSpec(self.backbone, activations, tensors, self.writes_back or not old & new)

    def truncate_after(self, layer: str) -> ModelSpec:
        """Return a copy without the replacement activations and trained tensors after `layer`.

        Models that differ only after `layer` then have the same `fingerprint` (cache key), and can
        share the cached outputs of `layer`.
        """
        module_names = self.backbone.meta_backbone.get_modules_until(layer)
        prefixes = self.get_state_prefixes(module_names)
        return ModelSpec(
            self.backbone,
            {site: spec for site, spec in self.activations.items() if site in module_names},
            {key: value for key, value in self.trained_tensors.items() if key.startswith(prefixes)},
            self.writes_back,
        )

    def find_unchanged_keys(self, backbone: Backbone) -> set[str]:
        """Return the state dict keys of `backbone` that a checkpoint does not need to store.

        Their tensors are frozen and still have the values of the pretrained weights file.
        """
        if not self.backbone.weights:
            return set()
        frozen_prefixes = self.get_state_prefixes(backbone.frozen_module_names)
        replaced_prefixes = self.get_state_prefixes(self.activations)
        return {
            key
            for key in backbone.state_dict().keys() - self.trained_tensors.keys()
            if key.startswith(frozen_prefixes) and not key.startswith(replaced_prefixes)
        }

    def get_state_prefixes(self, module_names: Iterable[str]) -> tuple[str, ...]:
        """Return the key prefix of each of the `module_names` in the backbone's state dict."""
        paths = self.backbone.meta_backbone.module_paths
        return tuple(f"layers.{paths[name]}." for name in module_names if name in paths)

    @cached_property
    def fingerprint(self) -> str:
        """A cache key that hashes the model's code, options and weights, but no file paths."""
        activations = {site: spec.compute_fingerprint() for site, spec in self.activations.items()}
        tensors_sha256 = compute_tensors_sha256(self.trained_tensors)
        values = [self.backbone.fingerprint, activations, tensors_sha256]
        if not self.writes_back and self._list_write_back_sites():
            values.append("no write-back")
        return compute_digest(*values)

    def build(self) -> Backbone:
        """Build the backbone with its replacement activations and trained tensors.

        The result is on the CPU, in evaluation mode. Raises `UserError` if it fails
        `probe_inference`.
        """
        backbone = self.backbone.build()
        with use_seed(self.backbone.seed or 0):
            for site, spec in self.activations.items():
                activation = build_activation(spec, backbone, site, self.writes_back)
                backbone.replace_activation(site, activation.eval())
            initialize_lazy_parameters(backbone)
        mismatch = f"The saved model's tensors do not match the backbone {self.backbone.name}"
        try:
            _, unexpected_keys = backbone.load_state_dict(self.trained_tensors, strict=False)
        except RuntimeError as error:
            raise UserError(f"{mismatch}: at least one has a different shape.") from error
        if unexpected_keys:
            raise UserError(f"{mismatch}: the backbone has no tensor named {unexpected_keys[0]}.")
        for parameter in backbone.parameters():
            if parameter.ndim == 4 and backbone.channels_last:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        use_winograd(backbone)
        # A module may cache a function of its earlier weights until it enters training mode.
        backbone.train().eval()
        if self.needs_probe(backbone):
            probe_inference(
                backbone, lambda x: [backbone(x)], self.get_activation_modules(backbone)
            )
        return backbone

    def needs_probe(self, backbone: Backbone, activations: Iterable[ComponentSpec] = ()) -> bool:
        """Return whether the built `backbone`, or further `activations`, have external code.

        The test suite probes faceprobe's own networks and activations, so a job need not.
        """
        specs = [*self.activations.values(), *activations]
        has_custom_activation = any(spec.code_version for spec in specs)
        return has_custom_activation or has_external_code(backbone, self.backbone.name)

    def get_activation_modules(self, backbone: Backbone) -> list[tuple[str, nn.Module]]:
        """Return the site and the module of each replacement activation in the built `backbone`."""
        return [(site, backbone.get_module(site)) for site in self.activations]

    def _list_write_back_sites(self) -> list[str]:
        sites = self.backbone.meta_backbone.write_back_sites
        return [site for site in sites if site in self.activations]

    def _replaces_all(self, state_keys: Iterable[str]) -> bool:
        """Return whether trained tensors or new activations replace all tensors in `state_keys`."""
        prefixes = self.get_state_prefixes(self.activations)
        return all(key in self.trained_tensors or key.startswith(prefixes) for key in state_keys)
