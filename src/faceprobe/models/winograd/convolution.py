"""A replacement for 3 x 3 `nn.Conv2d` layers that uses Winograd's algorithm where it is faster."""

from collections.abc import Callable
from functools import cache, partial
from math import ceil
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

from faceprobe.matching.kernels import map_slices_in_threads
from faceprobe.models.hardware import is_eager_cpu_float32
from faceprobe.models.winograd import kernels

_MIN_CHANNELS = 64  # With fewer channels, the transforms cost more than they save.
_MIN_TILES_PER_THREAD = 32
_MAX_TILES_PER_CHUNK = 600
_FILTER_TRANSFORM = torch.from_numpy(np.kron(kernels.G, kernels.G)).float()  # (36, 9)


class WinogradConv2d(nn.Conv2d):
    """An `nn.Conv2d` that uses Winograd's fast algorithm for large float32 inputs on a CPU.

    The input must be in the channels-last memory format; any other input uses PyTorch's
    convolution. The parameters, state dict and exported graph are the same as for `nn.Conv2d`.
    """

    def forward(self, input: Tensor) -> Tensor:
        if _should_use_winograd(input, self.weight):
            return _WinogradFunction.apply(input, self.weight, self.bias)
        return super().forward(input)


def use_winograd(network: nn.Module) -> None:
    """Convert eligible convolutions in `network`, in place, to the faster `WinogradConv2d`.

    Eligible convolutions are 3 x 3 and ungrouped, with stride and dilation 1, zero padding that
    preserves the image size, and at least `_MIN_CHANNELS` input and output channels.
    """
    for module in network.modules():
        if type(module) is nn.Conv2d and _supports_winograd(module):
            module.__class__ = WinogradConv2d


def _supports_winograd(conv: nn.Conv2d) -> bool:
    return (
        min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
        and conv.kernel_size == (3, 3)
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and conv.padding in ((1, 1), "same")
        and conv.padding_mode == "zeros"
    )


def _should_use_winograd(x: Tensor, weight: Tensor) -> bool:
    if not (is_eager_cpu_float32(x) and x.ndim == 4 and weight.dtype == x.dtype):
        return False
    return (
        x.shape[1] == weight.shape[1]
        and x.is_contiguous(memory_format=torch.channels_last)
        and len(x) * _count_tiles(x) >= _MIN_TILES_PER_THREAD * torch.get_num_threads()
        and _has_sufficient_tile_coverage(x)
    )


def _count_tiles(x: Tensor) -> int:
    """Return the number of 4 x 4 tiles that cover one image of the (N, C, H, W) batch `x`."""
    return ceil(x.shape[2] / 4) * ceil(x.shape[3] / 4)


def _has_sufficient_tile_coverage(x: Tensor) -> bool:
    """Return whether an image of `x` fills more than half of the 4 x 4 tiles that cover it.

    Otherwise, Winograd's algorithm would spend too much of its time on padding.
    """
    return x.shape[2] * x.shape[3] > 8 * _count_tiles(x)


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight.permute(2, 3, 1, 0), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A gradient penalty needs a differentiable backward pass, which only PyTorch has.
            return torch.ops.aten.convolution_backward(
                gradient,
                x,
                weight,
                bias_sizes=[len(weight)],
                stride=[1, 1],
                padding=[1, 1],
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=1,
                output_mask=ctx.needs_input_grad,
            )
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        input_gradient = weight_gradient = bias_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = _convolve(gradient, weight.permute(2, 3, 0, 1).flip(0, 1), None)
        if ctx.needs_input_grad[1]:
            weight_gradient = _compute_filter_gradient(x, gradient)
        if ctx.needs_input_grad[2]:
            bias_gradient = gradient.permute(0, 2, 3, 1).flatten(0, 2).sum(0)
        return input_gradient, weight_gradient, bias_gradient


def _convolve(x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve (N, C, H, W) `x` with (3, 3, C, K) `filters`, giving channels-last (N, K, H, W)."""
    in_channels, out_channels = filters.shape[2:]
    transformed = (_FILTER_TRANSFORM @ filters.reshape(9, -1)).view(36, in_channels, out_channels)
    output_shape = len(x), out_channels, *x.shape[2:]
    y = torch.empty(output_shape, dtype=torch.float32, memory_format=torch.channels_last)
    bias = torch.zeros(out_channels, dtype=torch.float32) if bias is None else bias
    arrays = _as_array(x), transformed.numpy(), bias.detach().contiguous().numpy(), _as_array(y)
    _map_strips(partial(kernels.convolve, *arrays), x)
    return y


def _compute_filter_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient of a convolution's weight, with shape (out channels, in channels, 3, 3).

    `x` is the convolution's input, and `gradient` is the gradient of its output.
    """
    partial_sums = _map_strips(partial(kernels.correlate, _as_array(x), _as_array(gradient)), x)
    terms = [_FILTER_TRANSFORM.T @ torch.from_numpy(array).flatten(1) for array in partial_sums]
    total = torch.stack(terms).sum(0).view(3, 3, gradient.shape[1], x.shape[1])
    return total.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _map_strips[T](kernel: Callable[[int, int, int], T], x: Tensor) -> list[T]:
    """Run `kernel` on the images `x` in parallel threads, and return each thread's result.

    The work is divided into strips, which are rows of 4 x 4 tiles. Each thread calls
    `kernel(start, stop, step)` to process the strips `start:stop`, `step` strips at a time.
    """
    tiles_per_strip = ceil(x.shape[3] / 4)
    # A small chunk stays in the CPU cache, but a wide layer needs a large one to amortize reading
    # its filters.
    tiles_per_chunk = min(1.5 * x.shape[1], _MAX_TILES_PER_CHUNK)

    def run_kernel(strips: slice) -> T:
        strip_count = strips.stop - strips.start
        chunk_count = max(1, round(strip_count * tiles_per_strip / tiles_per_chunk))
        return kernel(strips.start, strips.stop, ceil(strip_count / chunk_count))

    # The strips already occupy every thread, so BLAS must not start more.
    with _get_blas_controller().limit(limits=1):
        return map_slices_in_threads(run_kernel, len(x) * ceil(x.shape[2] / 4), 10**9)


@cache
def _get_blas_controller() -> ThreadpoolController:
    # The controller finds only loaded libraries, and this import loads the one that numba calls.
    import scipy.linalg.cython_blas  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


def _as_array(x: Tensor) -> np.ndarray:
    """Return (N, C, H, W) `x` as an (N, H, W, C) array, without a copy if it is channels-last."""
    return x.detach().permute(0, 2, 3, 1).contiguous().numpy()
