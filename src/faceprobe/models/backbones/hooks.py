"""Observes a forward pass: its modules' outputs, their order, and the parameters behind them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from faceprobe.errors import require

type OutputShapes = dict[str, list[tuple[int, ...]]]


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode in the `with` block, then restore each module's mode."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def capture_output(submodule: nn.Module, network: nn.Module, x: Tensor) -> Any:
    """Run `network` on `x`, and return the output of the last call to `submodule`.

    Args:
        submodule: The module whose output is returned.
        network: The network that contains `submodule`.
        x: The network's input.
    """
    outputs = []

    def record_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
        # The copy is needed because the next module may modify its input in place.
        outputs.append(output.clone() if isinstance(output, Tensor) else output)

    with submodule.register_forward_hook(record_output):
        network(x)
    require(
        outputs,
        f"Cannot read the output of the selected {type(submodule).__name__} module, because the "
        "backbone's forward pass does not call it. Choose a module that it calls.",
    )
    return outputs[-1]


@contextmanager
def intercept_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make `module(*args)` call `wrapper(original_forward, *args)` in the `with` block.

    A forward hook would change what is observed, because PyTorch's transformer layers leave their
    fused kernels when a submodule has one.
    """
    attributes = vars(module)
    instance_forward = {key: attributes[key] for key in attributes.keys() & {"forward"}}
    attributes["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del attributes["forward"]
        attributes.update(instance_forward)


@torch.no_grad()
def trace_output_shapes(
    network: nn.Module, modules: Mapping[str, nn.Module], x: Tensor
) -> OutputShapes:
    """Run `network` on `x`, and return, by name, the output shapes of the `modules` that it calls.

    A module has one shape for each call, which is () if the output is not a tensor. The names are
    sorted by the time at which each module's last call returns.

    Args:
        network: The network, which is put in evaluation mode for this forward pass.
        modules: The submodules to trace, by name.
        x: The network's input.
    """
    shapes: OutputShapes = {}

    def record_call(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        shapes[name] = [*shapes.pop(name, []), tuple(getattr(output, "shape", ()))]

    with use_eval_mode(network), ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
        network(x)
    return shapes


@torch.enable_grad()
def find_upstream_parameters(
    network: nn.Module, modules: Iterable[nn.Module], x: Tensor
) -> list[nn.Parameter]:
    """Return the trainable parameters that the output of any of the `modules` depends on.

    Args:
        network: The network, which runs in its current mode.
        modules: Submodules of `network`.
        x: The network's input.
    """
    output_sums = []

    def record_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output_sums.append(output.sum())

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record_output))
        network(x)
    if not output_sums:
        return []
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(output_sums, parameters, allow_unused=True)
    pairs = zip(parameters, gradients, strict=True)
    return [parameter for parameter, gradient in pairs if gradient is not None]
