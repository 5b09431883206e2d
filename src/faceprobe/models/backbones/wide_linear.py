"""A linear layer that is faster on a CPU for very large weight matrices, such as VGG-16's fc6."""

from typing import Any

import torch
from torch import Tensor, nn

from faceprobe.matching.products import compute_inner_products


class _WideLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        # With the operands in this order, the weight is not copied.
        return compute_inner_products(weight, x).T.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        input_gradient = weight_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = gradient @ weight
        if ctx.needs_input_grad[1]:
            weight_gradient = compute_inner_products(gradient.T.contiguous(), x.T.contiguous())
        return input_gradient, weight_gradient


class WideLinear(nn.Linear):
    """An `nn.Linear` for very large weights that computes in float32 on a CPU, even under autocast.

    For a batch of 16 images, casting the weight of VGG-16's fc6 layer to a lower precision takes
    longer than the matrix multiplication itself.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or self.weight.dtype != torch.float32 or torch.compiler.is_compiling():
            return super().forward(x)
        return _WideLinearFunction.apply(x.float(), self.weight) + self.bias
