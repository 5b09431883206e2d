"""The base class of the networks that map images to embeddings.

It declares a network's defaults, and can replace its activations and freeze its modules by name.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import nn

from faceprobe.errors import require
from faceprobe.models.activations import ACTIVATION_TYPES
from faceprobe.models.backbones.hooks import find_upstream_parameters
from faceprobe.models.backbones.layered import LayeredNetwork
from faceprobe.models.backbones.sites import (
    Site,
    count_functional_elements,
    count_output_elements,
    find_main_activations,
    reads_overwritten_inputs,
)
from faceprobe.storage.downloads import Download
from faceprobe.torch_internals import BatchNorm


class Backbone(LayeredNetwork):
    """A network that normalizes (B, size, size, 3) uint8 RGB images and outputs (B, D) embeddings.

    A subclass's constructor takes `(weights: Path | None, **options)` and passes its named
    top-level modules, called *layers*, to this constructor. The layers run in sequence, so the
    output of the first layers can be cached or reused. `LayeredNetwork` documents the input
    settings, such as `size`. `ModuleBackbone` wraps a network that is not written as a subclass.

    Attributes:
        licence: The license of the pretrained weights, which `export` records in the ONNX file.
        default_weights_sha256: The expected SHA-256 of the default weights file, or None if
            unknown.
        learning_rates: The default learning rates. A key is an optimizer name, such as "sgdm", or
            an optimizer and a head name, such as "sgdm+rbf".
        training_activation: The name of the activation config that the `train` command uses by
            default. "native" keeps the network's original activations.
        default_descriptors: The names of the descriptors that the `retrieve` command scores by
            default. A descriptor is the output of one layer, optionally with replaced activations.
        classify_descriptor: The name of the descriptor that the `classify` command uses by default.
        supports_meta_init: Whether `weights=None` builds the network on the meta device, without
            allocating tensors. Such a network always needs a pretrained weights file to run.
        loads_weights_internally: Whether a built-in backbone's constructor loads weights from a
            file unknown to faceprobe, so that the tensors must be hashed instead of the file.
        random_init_options: The constructor options that, with `weights=None`, build the same
            architecture without loading weights. A checkpoint that stores every tensor then needs
            no pretrained weights. None if the architecture may depend on the weights.
        is_pretrained: Whether the constructor loaded trained weights. If None, this is set
            according to whether it called `load_state_dict`.
        is_channel_order_known: False if the weights may need either order of the color channels, so
            that the user must set `backbone.preprocessing.channels`.
        had_lazy_parameters: Whether the constructor left the shape of a parameter undetermined.
        trains_batch_norm: Whether training mode updates the batch normalization statistics.
        uses_dropout: Whether `train()` enables dropout. If False, all modules other than batch
            normalization stay in evaluation mode.
    """

    licence: ClassVar[str] = "not stated"
    default_weights_sha256: ClassVar[str | None] = None
    learning_rates: ClassVar[Mapping[str, float]] = {"sgdm": 1e-3, "adamw": 1e-4}
    training_activation: ClassVar[str] = "native"
    default_descriptors: ClassVar[Sequence[str]] = ("embedding",)
    classify_descriptor: ClassVar[str] = "embedding"
    supports_meta_init: ClassVar[bool] = False
    loads_weights_internally: ClassVar[bool] = False
    random_init_options: ClassVar[Mapping[str, Any] | None] = None

    is_pretrained: bool | None = None
    is_channel_order_known = True
    had_lazy_parameters = False

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__(layers)
        self.frozen_module_names: set[str] = set()
        self.trains_batch_norm = False
        self.uses_dropout = True

    @classmethod
    def fetch_default_weights(cls, model_dir: Path) -> Path | None:
        """Return the path of the default weights, downloading them to `model_dir` if needed.

        Returns None if the backbone has no default weights file.
        """
        return None

    @classmethod
    def select_download(cls, options: Mapping[str, Any]) -> Download | None:
        """Return the default weights that the constructor's `options` select, with their SHA-256.

        If this returns None, `fetch_default_weights` applies.
        """
        return None

    @classmethod
    def list_weight_files(cls, weights: Path) -> list[Path]:
        """Return all files under `weights` if it is a directory, and otherwise `[weights]`."""
        if weights.is_dir():
            return sorted(path for path in weights.rglob("*") if path.is_file())
        return [weights]

    @classmethod
    def get_learning_rate(cls, optimizer: str, head: str) -> float:
        """Return this backbone's default learning rate for an optimizer and a head.

        Both arguments are config names, such as `optimizer="sgdm"` and `head="arcface"`.
        """
        rates = {**Backbone.learning_rates, **cls.learning_rates}
        return rates.get(f"{optimizer}+{head}", rates[optimizer])

    @staticmethod
    def is_activation(module: nn.Module) -> bool:
        """Return whether `module` is an activation function that the user may replace.

        This is used only for a network that does not mark its activations with the `Site` wrapper.
        """
        return isinstance(module, ACTIVATION_TYPES)

    @staticmethod
    def is_auxiliary(name: str) -> bool:
        """Return whether the activation module `name` is declared to be no default site."""
        return False

    @property
    def batch_norms(self) -> list[BatchNorm]:
        """All batch normalization modules in the network."""
        return [module for module in self.modules() if isinstance(module, BatchNorm)]

    @cached_property
    def declared_sites(self) -> list[str]:
        """The names of the modules of type `Site`."""
        return [name for name in self.module_paths if isinstance(self.get_module(name), Site)]

    @cached_property
    def sites(self) -> list[str]:
        """The module names of the network's replaceable activations.

        These are the modules of type `Site` or, if there are none, the activation modules on the
        main path of a forward pass.
        """
        if self.declared_sites:
            return self.declared_sites
        names = find_main_activations(self, self._list_activations())
        return [name for name in names if not self.is_auxiliary(name)]

    def select_default_sites(self, module_names: Collection[str], requester: str) -> list[str]:
        """Return the sites among `module_names`, for a request to replace every activation.

        Raises `UserError` if there are none, or if most of the network's activations are function
        calls, which would stay unchanged.

        Args:
            module_names: The names of the modules that may be replaced.
            requester: The setting that makes the request, such as `activation=relu`.
        """
        sites = [site for site in self.sites if site in module_names]
        require(
            sites,
            f"{requester} has nothing to replace: no activation module was found in the selected "
            "layers of the backbone. Use activation=native, or name the modules to replace in "
            "activation.sites.",
        )
        if not self.declared_sites:
            functional_count = count_functional_elements(self, self._list_activations())
            require(
                functional_count <= count_output_elements(self, self.sites),
                f"{requester} cannot replace the backbone's main activations, because it calls "
                "them as functions, such as F.relu. Make them modules, such as nn.ReLU, or name "
                f"the modules to replace, as in activation.sites={sites[0]}.",
            )
        return sites

    @cached_property
    def write_back_sites(self) -> list[str]:
        """The in-place activations, if the network reads an input that one of them overwrote.

        In `conv(relu_(x)) + x`, the skip connection receives the activation's output. A replacement
        must therefore write its output to its input too.
        """
        modules = {} if self.declared_sites else self.module_paths
        sites = [
            name
            for name in modules
            if self.is_activation(self.get_module(name)) and self.can_overwrite_input(name)
        ]
        return sites if sites and reads_overwritten_inputs(self, sites) else []

    def can_overwrite_input(self, site: str) -> bool:
        """Return whether an activation replacing the module `site` may overwrite its input."""
        module = self.get_module(site, "activation site")
        return isinstance(module, Site) or bool(getattr(module, "inplace", False))

    def replace_activation(self, site: str, activation: nn.Module) -> nn.Module:
        """Replace the module named `site` with `activation`, and return the previous activation."""
        previous, path = self.get_module(site, "activation site"), self.module_paths[site]
        # Reading these caches them, which must happen before a native activation is replaced.
        assert None not in (self.sites, self.write_back_sites)
        if isinstance(previous, Site):
            self.layers.set_submodule(path, Site(activation))
            return previous.activation
        self.layers.set_submodule(path, activation)
        parent = self.layers.get_submodule(path.rpartition(".")[0])
        if isinstance(parent, nn.TransformerEncoderLayer):
            # Otherwise, inference runs a fused kernel that contains the original activation.
            parent.activation_relu_or_gelu = 0
        if [*previous.children(), *activation.children()]:  # The set of module names changes.
            for name in ("module_paths", "output_shapes"):
                vars(self).pop(name, None)
        return previous

    def freeze_until(self, name: str) -> None:
        """Freeze the module `name`, and everything that its output is computed from.

        All modules that finish running before it get no gradients, and stay in evaluation mode
        during training. A parameter outside those modules that they depend on, such as a position
        embedding, gets no gradients either.
        """
        self.frozen_module_names = self.get_modules_until(name)
        for frozen_name in self.frozen_module_names:
            self.get_module(frozen_name).requires_grad_(False).eval()
        if name not in self.layer_names:
            frozen_modules = map(self.get_module, self.frozen_module_names)
            x = self.make_dummy_input()
            for parameter in find_upstream_parameters(self.layers[1:], frozen_modules, x):
                parameter.requires_grad_(False)

    @property
    def frozen_layers(self) -> list[str]:
        """The names of the top-level modules that `freeze_until` has frozen completely."""
        return [
            name
            for name in self.list_stages()
            if name in self.frozen_module_names and name in self.layer_names
        ]

    def freeze_unused_parameters(self) -> None:
        """Disable gradients for the modules that run after `self.output`, the embedding module.

        The loss does not depend on their parameters, and `DistributedDataParallel` fails if a
        trainable parameter gets no gradient.
        """
        if not self.output:
            return
        used_names = self.get_modules_until(None)
        used_parameters = {
            parameter for name in used_names for parameter in self.get_module(name).parameters()
        }
        output_path = self.module_paths[self.output]
        for name in set(self.execution_order) - used_names:
            contains_output = output_path.startswith(f"{self.module_paths[name]}.")
            if not contains_output:
                for parameter in set(self.get_module(name).parameters()) - used_parameters:
                    parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.uses_dropout)
        for norm in self.batch_norms:
            norm.train(mode and self.trains_batch_norm)
        for name in self.frozen_module_names:
            self.get_module(name).eval()
        return self

    def fold_batch_norms(self) -> None:
        """Merge each batch normalization into the preceding convolution, to speed up inference.

        The base class does nothing. Do not train the network after calling this.
        """

    def _list_activations(self) -> list[str]:
        """Return the names of the activation modules that run, except those inside another one."""
        names = [name for name in self.execution_order if self.is_activation(self.get_module(name))]
        prefixes = tuple(f"{name}." for name in names)
        return [name for name in names if not name.startswith(prefixes)]
