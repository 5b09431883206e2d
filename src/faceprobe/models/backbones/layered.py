"""A network whose modules can be looked up by name, and whose layers can run one at a time."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import ClassVar

import torch
from torch import Tensor, nn

from faceprobe.errors import UserError, format_suggestion, require
from faceprobe.models.backbones.hooks import OutputShapes, capture_output, trace_output_shapes
from faceprobe.models.backbones.preprocessing import (
    PREPROCESSING_ATTRIBUTES,
    Normalize,
    Preprocessing,
    translate_input_size_errors,
)


class LayeredNetwork(nn.Module):
    """Normalizes (B, size, size, 3) uint8 RGB images, and runs named `layers` on them in sequence.

    Attributes:
        size, mean, deviation, aligned, mirrored, channel_order: The input settings, documented in
            `Preprocessing`. An instance may override them. The default mean and deviation are
            ImageNet's.
        last_chunked_layer: On a CPU without gradients, the layers up to this one process
            `chunk_size` images at a time, so that their outputs stay in the CPU cache. None
            disables this.
        path_prefix: The prefix that is removed from a module's path in `self.layers` to give its
            name.
        channels_last: Whether the layers receive tensors in the channels-last memory format.
        accepts_single_image: Whether the layers handle a batch of one image. If False, as for a
            network that calls `squeeze()`, such a batch is run with its image repeated.
        output: The name of the module whose output is the embedding. None means the last layer.
    """

    size: int = 224
    mean: float | Sequence[float] = (123.675, 116.28, 103.53)
    deviation: float | Sequence[float] = (58.395, 57.12, 57.375)
    aligned: bool = False
    mirrored: bool = False
    channel_order: str | None = None

    last_chunked_layer: ClassVar[str | None] = None
    chunk_size: ClassVar[int] = 8

    path_prefix = ""
    channels_last = True
    accepts_single_image = True

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(OrderedDict(input=Normalize(self.preprocessing), **layers))
        self.layer_names = ["input", *layers]
        self.output: str | None = None

    @property
    def preprocessing(self) -> Preprocessing:
        """The network's input settings, such as the image size and the pixel normalization."""
        return Preprocessing(*(getattr(self, name) for name in PREPROCESSING_ATTRIBUTES))

    def set_preprocessing(self, preprocessing: Preprocessing) -> None:
        """Copy the fields of `preprocessing` to `self`, and rebuild the normalization layer."""
        vars(self).update(zip(PREPROCESSING_ATTRIBUTES, vars(preprocessing).values(), strict=True))
        self.layers.input = Normalize(preprocessing)

    @cached_property
    def module_paths(self) -> dict[str, str]:
        """A mapping from each module's user-facing name to its dotted path in `self.layers`.

        A module that is registered under several paths has one entry for each path.
        """
        paths = [path for path, _ in self.layers.named_modules(remove_duplicate=False) if path]
        paths_by_name = {path.removeprefix(self.path_prefix): path for path in paths}
        return paths_by_name | {name: name for name in self.layer_names}

    def get_module(self, name: str, kind: str = "layer") -> nn.Module:
        """Return the submodule called `name`, or raise `UserError` if there is none.

        `kind` is the word for the module in the error message, as in "Unknown layer 'fc9'".
        """
        if name not in self.module_paths:
            top_level_names = [other for other in self.module_paths if "." not in other]
            hint = (
                format_suggestion(name, self.module_paths)
                or f" The top-level modules are {', '.join(top_level_names)}."
            )
            raise UserError(f"Unknown {kind} '{name}'.{hint}")
        return self.layers.get_submodule(self.module_paths[name])

    def get_containing_layer(self, name: str) -> str:
        """Return the name of the top-level module that is, or contains, the module `name`."""
        return self.module_paths[name].partition(".")[0]

    def list_stages(self, name: str | None = None) -> list[str]:
        """Return the names of the modules to run in sequence to compute the output of `name`.

        The list has the top-level modules before the one that contains `name`, followed by `name`.
        None selects the module that outputs the embedding. Pass the result to `run_stages`.
        """
        name = name or self.output or self.layer_names[-1]
        self.get_module(name)  # This raises for an unknown name.
        layer_index = self.layer_names.index(self.get_containing_layer(name))
        return [*self.layer_names[:layer_index], name]

    def get_modules_until(self, name: str | None) -> set[str]:
        """Return `name` and the names of all modules that finish running before that module.

        None selects the module that outputs the embedding.
        """
        stages = self.list_stages(name)
        name = stages[-1]
        if name in self.layer_names:
            return {key for key in self.module_paths if self.get_containing_layer(key) in stages}
        require(
            name in self.execution_order,
            f"The backbone's forward pass does not call the module '{name}'. Choose a module that "
            "it calls.",
        )
        return set(self.execution_order[: self.execution_order.index(name) + 1])

    def forward(self, images: Tensor) -> Tensor:
        return self.run_stages(images, self.list_stages()).flatten(1)

    def run_stages(self, x: Tensor, stages: Sequence[str]) -> Tensor:
        """Run the modules named in `stages` in sequence on `x`, and return the last one's output.

        `stages` is a contiguous slice of a list from `list_stages`. `x` is the input of the
        top-level module that is, or contains, `stages[0]`.
        """
        is_compiling = torch.compiler.is_compiling()
        if not (self.accepts_single_image or is_compiling) and len(x) == 1:
            return self.run_stages(torch.cat([x, x]), stages)[:1]
        can_chunk = x.is_cpu and not (torch.is_grad_enabled() or is_compiling)
        chunked_stages = []
        if can_chunk and self.last_chunked_layer:
            chunked_stages = self.list_stages(self.last_chunked_layer)
        if x.ndim == 4 and "input" not in stages and self.channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
        for is_chunked, group in groupby(stages, key=chunked_stages.__contains__):
            names = list(group)
            if is_chunked:
                chunks = x.split(self.chunk_size)
                x = torch.cat([self._apply_stages(chunk, names) for chunk in chunks])
            else:
                x = self._apply_stages(x, names)
        return x

    @torch.no_grad()
    def compute_output_shape(self, name: str | None = None) -> tuple[int, ...]:
        """Return the output shape of the module `name`, without the batch dimension.

        None selects the module that outputs the embedding. This runs a forward pass on dummy
        images, so the network must be in evaluation mode.
        """
        with translate_input_size_errors(self.size):
            output = self.run_stages(self.make_dummy_images(), self.list_stages(name))
        return tuple(output.shape[1:])

    @cached_property
    def feature_count(self) -> int:
        """The embedding dimension: the number of values that the network outputs per image."""
        return torch.Size(self.compute_output_shape()).numel()

    @property
    def execution_order(self) -> list[str]:
        """The names of the modules that a forward pass calls, in the order in which they return."""
        return ["input", *self.output_shapes]

    @cached_property
    def output_shapes(self) -> OutputShapes:
        """The result of `trace_shapes` for a batch of two images."""
        return self.trace_shapes(2)

    def trace_shapes(self, image_count: int) -> OutputShapes:
        """Run `image_count` dummy images, and return each called module's output shapes by name."""
        modules = {name: self.get_module(name) for name in self.module_paths}
        with translate_input_size_errors(self.size):
            return trace_output_shapes(self.layers[1:], modules, self.make_dummy_input(image_count))

    def make_dummy_images(self, image_count: int = 2) -> Tensor:
        """Return (`image_count`, size, size, 3) black uint8 images."""
        device = self.layers.get_buffer("input.mean").device
        return torch.zeros(image_count, self.size, self.size, 3, dtype=torch.uint8, device=device)

    def make_dummy_input(self, image_count: int = 2) -> Tensor:
        """Return normalized black images on the parameters' device, which may be `meta`."""
        x = self.layers[0](self.make_dummy_images(image_count)).contiguous()
        return x.to(next(self.parameters(), x).device)

    def _apply_stages(self, x: Tensor, stages: Sequence[str]) -> Tensor:
        for name in stages:
            layer = self.get_module(self.get_containing_layer(name))
            if name in self.layer_names:
                x = layer(x)
            else:
                x = capture_output(self.get_module(name), layer, x)
            require(
                isinstance(x, Tensor),
                f"The backbone module '{name}' returns a {type(x).__name__}, not a tensor. Set "
                "backbone.output to the name of the module that outputs the embedding tensor.",
            )
            x = x if self.channels_last else x.contiguous()
        return x
