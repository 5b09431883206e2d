"""Marks or finds a network's *sites*: the activation modules that a user may replace."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from math import nan, prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from faceprobe.models.backbones.hooks import intercept_forward, use_eval_mode
from faceprobe.models.backbones.layered import LayeredNetwork

_ACTIVATION_FUNCTIONS = {
    *(F.relu, F.relu_, torch.relu, Tensor.relu, Tensor.relu_, F.relu6, F.leaky_relu, F.prelu),
    *(F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish, F.hardswish),
}


class Site(nn.Module):
    """Marks an activation in a backbone as replaceable by wrapping it.

    `native` is the network's original activation. An activation in this wrapper may modify its
    input in place, so the network must not use that input again.
    """

    def __init__(self, native: nn.Module) -> None:
        super().__init__()
        self.activation = native

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x)


class WriteBack(nn.Module):
    """Makes any `activation` behave as an in-place one, by copying its output to its input."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        # The activation may save its input for the backward pass, so it receives a copy.
        return x.copy_(self.activation(x.clone()))


def find_main_activations(network: LayeredNetwork, names: Sequence[str]) -> list[str]:
    """Return those of the activation modules `names` that process the features of the images.

    Two kinds are omitted. The output of the first, such as a position-bias network's, does not grow
    with the batch. The second runs on pooled features inside a module that outputs a feature map,
    as in a squeeze-and-excitation gate.
    """
    if not names:
        return []
    shapes = network.output_shapes
    other_batch_shapes = network.trace_shapes(1 if network.accepts_single_image else 3)

    def is_gate(name: str) -> bool:
        path = network.module_paths[name]
        ancestors = (key for key in shapes if path.startswith(f"{network.module_paths[key]}."))
        return all(len(shape) == 2 or shape[2:] == (1, 1) for shape in shapes[name]) and any(
            len(shape) == 4 and prod(shape[2:]) > 1 for key in ancestors for shape in shapes[key]
        )

    return [
        name for name in names if shapes[name] != other_batch_shapes.get(name) and not is_gate(name)
    ]


def count_output_elements(network: LayeredNetwork, names: Iterable[str]) -> int:
    """Return the number of values that the modules `names` output for two images."""
    shapes_by_module = {network.get_module(name): network.output_shapes[name] for name in names}
    return sum(prod(shape) for shapes in shapes_by_module.values() for shape in shapes)


class _ActivationCounter(TorchFunctionMode):
    """Counts the values that PyTorch's activation functions output."""

    element_count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _ACTIVATION_FUNCTIONS:
            self.element_count += output.numel()
        return output


def count_functional_elements(network: LayeredNetwork, activation_names: Iterable[str]) -> int:
    """Return a lower bound on the values that activations without a module output for two images.

    `activation_names` lists the activation modules of `network`, whose outputs are subtracted.
    """
    with _ActivationCounter() as counter:
        network.trace_shapes(2)
    return counter.element_count - count_output_elements(network, activation_names)


@torch.no_grad()
def reads_overwritten_inputs(network: LayeredNetwork, sites: Iterable[str]) -> bool:
    """Return whether `network` reads a tensor after an in-place activation in `sites` overwrote it.

    Each activation runs on a copy, and the tensor that it would have overwritten is filled with
    NaN. Unlike a changed value, NaN also reaches the output through weights that are zero.
    """

    def run_on_copy(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        output = forward(copy := x.clone())
        if output is copy:
            x.fill_(nan)
        return output

    with use_eval_mode(network), ExitStack() as stack:
        for module in set(map(network.get_module, sites)):
            stack.enter_context(intercept_forward(module, run_on_copy))
        output = network.run_stages(network.make_dummy_input(), network.list_stages()[1:])
    # A tensor on the meta device has no values to test.
    return output.is_meta or bool(output.isnan().any())
