"""Wrappers for private PyTorch APIs that have no public equivalent.

pyproject.toml caps PyTorch's version, and tests/test_private_apis.py fails when a private name that
is used here changes. The functions that call oneDNN, PyTorch's CPU kernel library, require
`torch.backends.mkldnn.is_available()` and float32 CPU tensors, and compute no gradients.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

# The base class of all batch normalization layers, including those of other libraries.
BatchNorm = _BatchNorm

# By module type, the name and arguments of each activation that oneDNN can fuse with a convolution.
_ONEDNN_ACTIVATIONS: dict[type, tuple[str, list[float]]] = {
    nn.ReLU6: ("hardtanh", [0.0, 6.0]),
    nn.ReLU: ("relu", []),
    type(None): ("none", []),
}


def allocate_shared_bytes(count: int) -> Tensor:
    """Return an uninitialized (count,) uint8 tensor in shared memory.

    The public `share_memory_` would allocate private memory first and then copy it.
    """
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(count))


def raise_recompile_limit() -> AbstractContextManager[None]:
    """Return a context manager that increases `torch.compile`'s recompilation limit to 256.

    The default limit is 8 graphs per function, but a sweep recompiles the training step for each
    combination of activation function, loss head and input shape.
    """
    return torch._dynamo.config.patch(recompile_limit=256)


def run_onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return the (N, M) product `x @ weight.T`, for `x` of (N, D) and `weight` of (M, D)."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def can_fuse_activation(activation: nn.Module | None) -> bool:
    """Return whether oneDNN can apply `activation` in the same kernel as a convolution.

    This is true for `nn.ReLU`, `nn.ReLU6`, and None, which means no activation.
    """
    return type(activation) in _ONEDNN_ACTIVATIONS


def pack_onednn_weight(conv: nn.Conv2d, input_shape: Sequence[int]) -> Tensor:
    """Return the weight of `conv` in oneDNN's layout for inputs of `input_shape`, (N, C, H, W)."""
    return torch.ops.mkldnn._reorder_convolution_weight(
        conv.weight.detach(), *_get_geometry(conv), input_shape
    )


def run_onednn_convolution(
    x: Tensor, conv: nn.Conv2d, packed_weight: Tensor, activation: nn.Module | None
) -> Tensor:
    """Return `activation(conv(x))`, computed on the CPU by one fused oneDNN kernel.

    Args:
        x: The (N, C, H, W) input.
        conv: Supplies the bias, padding, stride, dilation and groups.
        packed_weight: The result of `pack_onednn_weight` for `conv`.
        activation: An `nn.ReLU`, an `nn.ReLU6`, or None for no activation.
    """
    name, arguments = _ONEDNN_ACTIVATIONS[type(activation)]
    return torch.ops.mkldnn._convolution_pointwise(
        x, packed_weight, conv.bias, *_get_geometry(conv), name, arguments, ""
    )


def _get_geometry(conv: nn.Conv2d) -> tuple[object, ...]:
    return conv.padding, conv.stride, conv.dilation, conv.groups


def exclude_from_ddp(module: nn.Module, parameter_names: Sequence[str]) -> None:
    """Keep `DistributedDataParallel` from synchronizing the named parameters of `module`."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, parameter_names)
