"""Selects the CPU or a CUDA GPU, and queries or sets the floating-point precision on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from faceprobe.errors import require, require_choice
from faceprobe.matching.products import has_amx


def choose_device(name: str = "auto", setting: str = "device") -> torch.device:
    """Return the `torch.device` that `name` selects, or raise `UserError` if it is unavailable.

    Args:
        name: `cpu`, `cuda` (or `gpu`), `cuda:N`, or `auto`, which selects a CUDA GPU if there is
            one and otherwise the CPU. Apple's GPU (`mps`) is not supported, because the radial
            basis function (RBF) head needs float64.
        setting: The name of the config setting whose value is `name`, for error messages.
    """
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    name = {"auto": "cuda" if gpu_count else "cpu", "gpu": "cuda"}.get(name, name)
    require(
        gpu_count or not name.startswith("cuda"),
        f"{setting}={name} requires a CUDA GPU, but PyTorch finds none. Use {setting}=cpu.",
    )
    gpu_names = [f"cuda:{index}" for index in range(gpu_count)]
    require_choice(setting, name, ("auto", "cpu", "cuda", *gpu_names))
    return torch.device(name)


def get_gpu_name(name: str) -> str | None:
    """Return the product name of the GPU that `choose_device(name)` selects; None for the CPU."""
    device = choose_device(name)
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether training on `device` is faster in bfloat16 than in float32.

    A CPU needs AMX. With only AVX-512's bfloat16, float32 Winograd convolutions are faster.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_amx()


def is_eager_cpu_float32(x: torch.Tensor) -> bool:
    """Return whether `x` is float32 on the CPU, and tracing, compilation and autocast are off."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not (is_traced or torch.is_autocast_enabled("cpu"))
    )


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Make cuDNN convolutions use full float32 precision inside the `with` block.

    By default they may use TensorFloat-32 (TF32), which has only ten mantissa bits.
    """
    cudnn: Any = torch.backends.cudnn
    previous_precision = cudnn.conv.fp32_precision
    cudnn.conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision = previous_precision
