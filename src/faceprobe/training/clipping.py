"""A callback that clips the gradient of the backbone alone."""

from typing import Any

from pytorch_lightning import Trainer
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from faceprobe.errors import require
from faceprobe.training.callback_base import LowOverheadCallback


class BackboneGradientClipping(LowOverheadCallback):
    """Limits the L2 norm of the backbone's gradient to `max_norm`, as arcface_torch does.

    Unlike with `trainer.gradient_clip_val`, the head's gradient is neither counted nor scaled.
    """

    def __init__(self, max_norm: float = 5.0) -> None:
        require(max_norm > 0, f"callbacks.clip_backbone.max_norm must be positive, not {max_norm}.")
        self.max_norm = max_norm

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: Any, optimizer: Optimizer
    ) -> None:
        # Lightning leaves the gradients of a fused optimizer multiplied by float16's loss scale.
        require(
            not (trainer.precision == "16-mixed" and optimizer.defaults.get("fused")),
            "callbacks.clip_backbone does not support optimizer.fused=true with "
            "trainer.precision=16-mixed. Remove optimizer.fused.",
        )
        clip_grad_norm_(pl_module.backbone.parameters(), self.max_norm)
