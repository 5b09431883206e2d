"""Activation functions: average-biased ReLU (AB-ReLU; Dubey and Chakraborty) and flexible ReLU."""

from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from faceprobe.errors import require


def _compute_sample_mean(x: Tensor) -> Tensor:
    return x.mean(dim=tuple(range(1, x.ndim)), keepdim=True)


class _InPlaceABReLU(torch.autograd.Function):
    """Computes `y = max(x - alpha * mean(x), 0)` in place, saving only y for the backward pass.

    For an output gradient g and h = g * [y > 0], the input gradient is h - alpha * mean(h). Each
    mean is over all the elements of one sample.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: float) -> Tensor:
        x.sub_(_compute_sample_mean(x), alpha=alpha).relu_()
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        ctx.alpha = alpha
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        masked = torch.ops.aten.threshold_backward(gradient, ctx.saved_tensors[0], 0)
        return masked.sub_(_compute_sample_mean(masked), alpha=ctx.alpha), None


class ABReLU(nn.Module):
    """Average-biased ReLU: `y = max(x - alpha * mean(x), 0)`.

    The input is (batch, ...). The mean is taken over all the elements of each sample, so a
    sample's output does not depend on the rest of the batch.

    Args:
        alpha: The factor that multiplies the mean. With 0, the result is an ordinary ReLU.
        inplace: Whether the output may overwrite the input.
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        is_number = isinstance(alpha, int | float) and isfinite(alpha)
        require(
            is_number, f"The AB-ReLU option alpha must be a number that is finite, not {alpha!r}."
        )
        self.alpha, self.inplace = float(alpha), inplace

    def forward(self, x: Tensor) -> Tensor:
        require(
            x.ndim >= 2,
            f"AB-ReLU needs an input with at least 2 dimensions, (batch, ...), but got {x.ndim}. "
            "Add a batch dimension with x.unsqueeze(0).",
        )
        if self.inplace and not torch.compiler.is_compiling():
            return _InPlaceABReLU.apply(x, self.alpha)
        # Subtracting the mean instead would negate a full-size gradient in the backward pass.
        bias = -self.alpha * _compute_sample_mean(x)
        return (x + bias).relu_()

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"


class FReLU(nn.Module):
    """Flexible ReLU with a fixed bias: `y = max(x, 0) + bias`."""

    def __init__(self, bias: float = 0.2) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x) + self.bias


# The module types that count as activations in a network without a `Site`. Sigmoids are excluded,
# because they are usually gates.
ACTIVATION_TYPES = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Hardswish, nn.Softplus, nn.Tanh, ABReLU, FReLU),
)
