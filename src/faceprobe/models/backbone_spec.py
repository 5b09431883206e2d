"""A serializable description from which a backbone network is built with its initial weights."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from faceprobe.errors import UserError, require
from faceprobe.models.backbones.adaptation import (
    can_run_single_image,
    choose_memory_format,
    initialize_lazy_parameters,
)
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.module_backbone import ModuleBackbone, has_external_code
from faceprobe.models.components import ComponentSpec, require_module
from faceprobe.models.initial_weights import (
    compute_tensors_sha256,
    has_loaded_state_dict,
    track_state_dict_loads,
    use_seed,
)
from faceprobe.models.revisions import list_revisions
from faceprobe.models.weight_assignment import allow_unused_tensors, assign_weights
from faceprobe.models.weight_files import read_state_dict
from faceprobe.storage.cache import Cache
from faceprobe.storage.catalog import is_built_in
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class BackboneSpec:
    """Describes how to build a backbone network with its initial weights, before any training.

    Attributes:
        component: The network's class or builder function, and its keyword arguments.
        weights: The last known path of the pretrained weights file, or None if there is no file.
        weights_sha256: The SHA-256 digest of the weights file, or None if there is no file.
        seed: The random seed for initializing a network that has no weights file. None means 0.
        preprocessing: Input settings, such as `size` and `mean`, that override the network's
            defaults. The keys are field names of `Preprocessing`.
        output: The name of the module whose output is the embedding. None means the last layer.
        channels_last: Whether to use the channels-last memory format. None means to use it if the
            network supports it.
        saved_preloaded_sha256: The value of `preloaded_sha256` when the model was saved, or None.
        skips_initial_weights: Whether to build the network with random weights, because trained
            tensors will replace all of them. It requires `can_skip_initial_weights`.
        is_stored: Whether a checkpoint or gallery describes it. One from faceprobe 0.2 may have a
            weights file with tensors that the network does not use.
    """

    component: ComponentSpec
    weights: str | None = None
    weights_sha256: str | None = None
    seed: int | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    output: str | None = None
    channels_last: bool | None = None
    saved_preloaded_sha256: str | None = None
    skips_initial_weights: bool = False
    is_stored: bool = False

    @property
    def name(self) -> str:
        """The name of the backbone's YAML config file or, without a file, its import path."""
        return self.component.name

    @property
    def backbone_class(self) -> type[Backbone]:
        """The `Backbone` subclass whose class attributes give the network's defaults.

        This is the config's `_target_` if it subclasses `Backbone`. For any other `_target_`, it is
        the wrapper class `ModuleBackbone`.
        """
        factory = self.component.factory
        is_backbone = isinstance(factory, type) and issubclass(factory, Backbone)
        return factory if is_backbone else ModuleBackbone

    def fetch_default_weights(self, model_dir: Path) -> tuple[Path | None, str | None]:
        """Return the path of the default weights file and its expected SHA-256, each possibly None.

        The file is downloaded to `model_dir` if necessary.
        """
        backbone_class = self.backbone_class
        if download := backbone_class.select_download(self.component.options):
            return download.fetch(model_dir), download.checksum.removeprefix("sha256:")
        path = backbone_class.fetch_default_weights(model_dir)
        return path, backbone_class.default_weights_sha256

    def with_weights(self, file: str | None, model_dir: Path, cache: Cache) -> BackboneSpec:
        """Return a copy that records the path and SHA-256 of the backbone's pretrained weights.

        Returns `self` if `file` is None and the backbone has no default weights file.

        Args:
            file: The path of the weights file. None selects the backbone's default weights, which
                are checked against their expected SHA-256 if one is known.
            model_dir: The directory that the default weights are downloaded to if necessary.
            cache: The cache of file digests, which avoids hashing an unchanged file again.
        """
        path, default_sha256 = (
            (Path(file).expanduser(), None) if file else self.fetch_default_weights(model_dir)
        )
        if path is None:
            return self
        sha256 = self._hash_weight_files(path, cache)
        # The Hugging Face cache names each file by its SHA-256.
        filename = path.resolve().name
        is_hub_blob = re.fullmatch("[0-9a-f]{64}", filename)
        expected_sha256 = filename if is_hub_blob else default_sha256
        require(
            file or expected_sha256 in (None, sha256),
            f"The weights file {path.resolve()} is damaged or was replaced: its SHA-256 starts "
            f"with {sha256[:12]} instead of {str(expected_sha256)[:12]}. Delete the file and "
            "repeat the command to download it again.",
        )
        return replace(self, weights=str(path.absolute()), weights_sha256=sha256, seed=None)

    def relocate_weights(self, file: str | None, model_dir: Path, cache: Cache) -> BackboneSpec:
        """Return a copy with the path of a saved model's pretrained weights on this machine.

        Raises `UserError` if the file's digest is not the one that was saved with the model.

        Args:
            file: The path of the weights file. If None, the path in `self.weights` is tried first,
                and then the backbone's default weights.
            model_dir: The directory that the default weights are downloaded to if necessary.
            cache: The cache of file digests, which avoids hashing an unchanged file again.
        """
        if self.weights is None:
            require(
                not file,
                f"backbone.weights={file} does not apply, because the saved model does not use a "
                "separate weights file. Remove backbone.weights from the command or config.",
            )
            return self
        stored_path = Path(self.weights)
        if not file and stored_path.exists() and self._matches_weight_files(stored_path, cache):
            return replace(self, weights_sha256=self._hash_weight_files(stored_path, cache))
        located = self.with_weights(file, model_dir, cache)
        require(
            located is not self and self._matches_weight_files(Path(str(located.weights)), cache),
            f"The saved model requires other weights than those in {located.weights}. Set "
            f"backbone.weights to the file that was at {stored_path} when the model was saved (its "
            f"SHA-256 starts with {str(self.weights_sha256)[:12]}).",
        )
        return located

    @cached_property
    def meta_backbone(self) -> Backbone:
        """An instance of the network, for looking up its module names and input settings.

        If the class supports it, the instance is on PyTorch's meta device and holds no weights.
        """
        if self.backbone_class.supports_meta_init:
            return self._build_from(self.component, None)
        return self.build()

    @cached_property
    def fingerprint(self) -> list[Any]:
        """A list of all values that determine the backbone's output, for use in cache keys."""
        settings = vars(self.meta_backbone.preprocessing)
        preprocessing = {key: value for key, value in settings.items() if value is not None}
        name, options, code_version = self.component.compute_fingerprint()
        if is_built_in("backbone", name):
            # These options only set the preprocessing, which is included separately.
            options = {key: value for key, value in options.items() if key not in preprocessing}
        initial_state = self.weights_sha256, self.preloaded_sha256, self.seed
        values = [name, options, code_version, *initial_state, preprocessing, self.output]
        memory_format = [] if self.channels_last is None else [self.channels_last]
        return [*values, *memory_format, *list_revisions(self.meta_backbone)]

    @cached_property
    def preloaded_tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers, by name, that are equal under two different random seeds.

        They include any pretrained weights that the network's constructor loads by itself. The
        result is empty if the backbone's weights can come only from the file `self.weights`.
        """
        backbone_class = self.backbone_class
        may_load = backbone_class.loads_weights_internally or not is_built_in("backbone", self.name)
        if backbone_class.supports_meta_init or not may_load:
            return {}
        tensors, reseeded_tensors = (
            dict([*network.named_parameters(), *network.named_buffers()])
            for network in (self.meta_backbone, replace(self, seed=(self.seed or 0) ^ 1).build())
        )
        return {
            name: tensor.detach()
            for name, tensor in tensors.items()
            if torch.equal(tensor, reseeded_tensors[name]) and not name.startswith("layers.input.")
        }

    @cached_property
    def preloaded_sha256(self) -> str | None:
        """The SHA-256 of the network's tensors that do not depend on the seed; None without any.

        It detects a change in pretrained weights that the network's constructor loads by itself.
        """
        if self.skips_initial_weights:
            return self.saved_preloaded_sha256
        return compute_tensors_sha256(self.preloaded_tensors) if self.preloaded_tensors else None

    @property
    def is_pretrained(self) -> bool:
        """Whether the network has pretrained weights, from a file or loaded by its constructor."""
        backbone_class = self.backbone_class
        if self.weights or backbone_class.supports_meta_init:
            return True
        if self.skips_initial_weights:
            return self._make_random_init_component() != self.component
        return bool(self.meta_backbone.is_pretrained)

    @property
    def can_skip_initial_weights(self) -> bool:
        """Whether the constructor takes the `random_init_options` that its class declares."""
        options = self.backbone_class.random_init_options
        return options is not None and all(map(self.component.has_parameter, options))

    def build(self) -> Backbone:
        """Build the backbone with its initial weights, in evaluation mode."""
        if self.skips_initial_weights:
            return self._build_from(self._make_random_init_component(), None)
        require(
            self.weights or not self.backbone_class.supports_meta_init,
            f"The backbone {self.name} has no default weights. Set backbone.weights=FILE.",
        )
        return self._build_from(self.component, Path(self.weights) if self.weights else None)

    def _make_random_init_component(self) -> ComponentSpec:
        options = self.component.options | dict(self.backbone_class.random_init_options or {})
        return replace(self.component, options=options)

    def _build_from(self, component: ComponentSpec, weights: Path | None) -> Backbone:
        is_subclass = self.backbone_class is not ModuleBackbone
        takes_weights = is_subclass or component.has_parameter("weights")
        with use_seed(self.seed or 0), allow_unused_tensors(self.is_stored):
            with track_state_dict_loads():
                if is_subclass:
                    network = component.build(weights)
                else:
                    network = component.build(**({"weights": weights} if takes_weights else {}))
            require_module(network, component)
            backbone = network if isinstance(network, Backbone) else ModuleBackbone(network)
            backbone.eval()
            backbone.set_preprocessing(replace(backbone.preprocessing, **self.preprocessing))
            require(
                backbone.channel_order or backbone.is_channel_order_known,
                f"The order of the color channels for {weights} is unknown, because the model's "
                "config file is not beside it. Set backbone.preprocessing.channels to rgb or bgr.",
            )
            initialize_lazy_parameters(backbone)
            if weights and not takes_weights:
                assign_weights(network, read_state_dict(weights), weights)
            choose_memory_format(backbone, self.channels_last)
            backbone.output = self.output
            if has_external_code(backbone, self.name):
                backbone.accepts_single_image = can_run_single_image(backbone)
        if backbone.is_pretrained is None:
            backbone.is_pretrained = has_loaded_state_dict(backbone)
        return backbone

    def _list_file_digests(self, weights: Path, cache: Cache) -> list[str]:
        files = self.backbone_class.list_weight_files(weights)
        digests = cache.hash_files(weights, files)
        for file, digest in zip(files, digests, strict=True):
            if isinstance(digest, OSError):
                raise UserError(f"Cannot read the weights {file}: {digest.strerror}.")
        return list(map(str, digests))

    def _hash_weight_files(self, weights: Path, cache: Cache) -> str:
        """Return one digest of all the files that make up `weights`."""
        digests = self._list_file_digests(weights, cache)
        return digests[0] if len(digests) == 1 else compute_digest(digests)

    def _matches_weight_files(self, weights: Path, cache: Cache) -> bool:
        # Format 1 hashed only the first file.
        format_1_digests = self._list_file_digests(weights, cache)[:1]
        return self.weights_sha256 in (self._hash_weight_files(weights, cache), *format_1_digests)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "meta_backbone"}
