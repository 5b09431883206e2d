"""Computes a classifier head's weights from the training embeddings, without gradient descent."""

from typing import Any

import torch

from faceprobe.errors import DivergenceError
from faceprobe.matching.metrics_module import SampleAccumulator
from faceprobe.models.backbones.hooks import use_eval_mode

MAX_FIT_ELEMENT_COUNT = 1_000_000_000  # The limit on image count times embedding dimension.


def require_finite(is_finite: object) -> None:
    """Raise `DivergenceError` unless `is_finite`, the result of a check for NaN and infinity."""
    if not is_finite:
        raise DivergenceError(
            "Training diverged: the loss or the embeddings contain NaN or infinity. Lower "
            "optimizer.lr, the learning rate."
        )


@torch.no_grad()
def fit_head(module: Any) -> None:
    """Embed all training images with the `FaceModule` `module`, and fit its head to the embeddings.

    The embeddings are computed in evaluation mode and passed to `module.head.fit`. In distributed
    training, all processes then load the head weights of rank 0.
    """
    trainer, accumulator = module.trainer, SampleAccumulator()
    with use_eval_mode(module):
        for batch in trainer.datamodule.head_dataloader():
            inputs, labels, indices = module.transfer_batch_to_device(batch, module.device, 0)
            with trainer.precision_plugin.forward_context():
                accumulator.update(module.features(inputs), labels, indices)
        samples = accumulator.compute()
        require_finite(samples["rows"].isfinite().all())
        module.head.fit(samples["rows"], samples["labels"])
    if trainer.world_size > 1:  # The fit is ill-conditioned, and the ranks must not drift apart.
        state = {name: tensor.cpu() for name, tensor in module.head.state_dict().items()}
        module.head.load_state_dict(trainer.strategy.broadcast(state))
