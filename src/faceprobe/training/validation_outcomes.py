"""Classifies the validation images with a head, over all batches and processes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from faceprobe.matching.metrics_module import SampleAccumulator
from faceprobe.models.heads.base import Head


class OutcomeAccumulator(nn.Module):
    """Collects each validation image's predicted class and loss.

    A sharded head classifies all embeddings at the end, because the processes may have different
    numbers of batches.
    """

    def __init__(self) -> None:
        super().__init__()
        self._samples = SampleAccumulator()

    def update(self, head: Head, features: Tensor, labels: Tensor, indices: Tensor) -> None:
        """Add one batch.

        Args:
            head: The head that classifies it.
            features: (B, D) embeddings.
            labels: (B,) class indices.
            indices: (B,) indices of the images in the data set.
        """
        rows = features.float()
        if not head.is_sharded:
            logits = head(features).float()
            rows = torch.stack(
                [logits.argmax(1), F.cross_entropy(logits, labels, reduction="none")], 1
            )
        self._samples.update(rows, labels, indices)

    def pop_outcomes(self, head: Head) -> dict[str, Tensor]:
        """Return `FaceModule.validation_outcomes` for the batches since the last call, if any."""
        if not self._samples.update_called:
            return {}
        samples = self._samples.compute()
        self._samples.reset()
        rows, labels = samples["rows"], samples["labels"]
        if head.is_sharded:
            predicted, losses = head.classify_sharded(rows, labels)
        else:
            predicted, losses = rows.T
        outcomes = {
            "row": samples["indices"],
            "predicted": predicted.long(),
            "val_error": 100.0 * (predicted != labels),
            "val_loss": losses,
        }
        return {name: values.cpu() for name, values in outcomes.items()}
