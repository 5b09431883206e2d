"""A fast float32 matrix product on the CPU, for distance computation and large linear layers."""

import torch
from torch import Tensor

from faceprobe.torch_internals import run_onednn_linear

# oneDNN is twice as fast as the default BLAS on AMD processors, but its setup cost outweighs the
# gain for fewer rows than this.
_MIN_ONEDNN_ROWS = 4


def has_amx() -> bool:
    """Return whether the CPU has AMX, with which bfloat16 products are several times as fast."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def compute_inner_products(x: Tensor, y: Tensor) -> Tensor:
    """Return the (N, M) product `x @ y.T` of CPU tensors of (N, D) and (M, D).

    The result has their dtype even under autocast, and does not support gradients.
    """
    with torch.autocast("cpu", enabled=False):
        if torch.backends.mkldnn.is_available() and min(len(x), len(y)) >= _MIN_ONEDNN_ROWS:
            return run_onednn_linear(x, y)
        return x @ y.T
