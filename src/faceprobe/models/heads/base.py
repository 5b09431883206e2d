"""The base class of all heads, the softmax head, and the function that builds a head."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from faceprobe.errors import require
from faceprobe.models.components import ComponentSpec
from faceprobe.models.heads.centers import set_centers_to_class_means

_FITTED_LOGIT_SCALE = 16


class Head(nn.Module):
    """Maps (B, features) embeddings to (B, classes) logits, and defines the training loss.

    A subclass's constructor takes `(features, classes, **options)`: the embedding dimension, the
    number of identities, and the options in its YAML file.

    Attributes:
        fits: When training calls `fit` to compute the head's weights from the training embeddings:
            `never`, `once` (before the first step), or `every_epoch` (before the first step and
            after each epoch).
        uses_dropout: The default of the `dropout` setting, which enables the backbone's dropout.
        min_identities_per_batch: The minimum number of different identities that a batch must have.
        min_images_per_identity: The minimum number of images that a batch must have of each of its
            identities. A value above 1 requires `sampler=balanced`.
        is_fit_optional: Whether training may skip the initial `fit` on a packed data set (such as a
            RecordIO file), where embedding every training image would be slow.
        has_size_limit: Whether to call `validate_training_size` before training starts.
        recorded_logits: A list to which each call of the head appends its output, or None to record
            nothing. The training step uses it to compute the classification error rate. A head
            that computes no such logits appends a (B,) mask of the misclassified images instead.
    """

    fits: Literal["never", "once", "every_epoch"] = "never"
    uses_dropout: ClassVar[bool] = True
    min_identities_per_batch: ClassVar[int] = 1
    min_images_per_identity: ClassVar[int] = 1
    is_fit_optional: ClassVar[bool] = False
    has_size_limit: ClassVar[bool] = False
    recorded_logits: list[Tensor] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        logits = super().__call__(*arguments, **options)
        if self.recorded_logits is not None:
            self.recorded_logits.append(logits)
        return logits

    @property
    def uses_partial_fc(self) -> bool:
        """Whether a training step uses only a sample of the class centers (Partial FC)."""
        return False

    @property
    def is_sharded(self) -> bool:
        """Whether this process holds a shard of the centers, so that the head gives no logits."""
        return False

    def configure_partial_fc(self, sample_rate: float | None) -> None:
        """Set the fraction of the centers that a step uses, if the head supports Partial FC."""

    def classify_sharded(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each embedding's predicted class and cross-entropy, if the head `is_sharded`.

        Args:
            embeddings: (N, features) embeddings, which are equal in all processes.
            labels: (N,) int64 class indices.
        """
        raise NotImplementedError

    def validate_training_size(self, image_count: int) -> None:
        """Raise `UserError` if the head cannot be fitted to `image_count` training images."""

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Compute the head's weights from the training embeddings, without gradient descent.

        Args:
            features: (N, features) embeddings, computed in evaluation mode.
            labels: (N,) int64 class indices.
        """
        raise NotImplementedError

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss for (B, classes) `logits` and (B,) int64 `labels`."""
        return F.cross_entropy(logits, labels)

    def training_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss for (B, features) `embeddings` and (B,) int64 `labels`.

        By default, this computes the logits and passes them to `loss`. A subclass whose loss needs
        the embeddings themselves overrides this method instead of `loss`.
        """
        return self.loss(self(embeddings), labels)


class ModuleHead(Head):
    """Adapts a module that maps embeddings to logits to the `Head` API, with cross-entropy."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, features: Tensor) -> Tensor:
        return self.module(features)


class SoftmaxHead(Head):
    """A linear classifier, trained with cross-entropy.

    Args:
        features: The embedding dimension.
        classes: The number of identities.
        label_smoothing: The fraction of the target probability that is spread over all classes.
    """

    def __init__(self, features: int, classes: int, label_smoothing: float = 0.0) -> None:
        super().__init__()
        require(
            0 <= label_smoothing < 1,
            f"head.label_smoothing must be at least 0 and below 1, not {label_smoothing}.",
        )
        self.label_smoothing = label_smoothing
        self.linear = nn.Linear(features, classes)
        nn.init.normal_(self.linear.weight, std=0.01)
        nn.init.zeros_(self.linear.bias)

    @torch.no_grad()
    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Set each class's weight vector to the direction of the mean embedding of that class.

        The weights are scaled so that, for an embedding of average norm, each logit is
        `_FITTED_LOGIT_SCALE` times the cosine similarity to the class mean.
        """
        set_centers_to_class_means(self.linear.weight, features, labels)
        self.linear.weight *= _FITTED_LOGIT_SCALE / features.norm(dim=1).mean().clamp_min(1e-12)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)


def get_head_class(factory: object) -> type[Head]:
    """Return the `Head` subclass whose class attributes state a head's training requirements.

    `factory` is the class or function in the head config's `_target_`. The result is `factory`
    itself if it subclasses `Head`, and otherwise the wrapper class `ModuleHead`.
    """
    return factory if isinstance(factory, type) and issubclass(factory, Head) else ModuleHead


def build_head(spec: ComponentSpec, features: int, classes: int) -> Head:
    """Build the head that maps embeddings to logits, wrapping a plain module in `ModuleHead`.

    Args:
        spec: The head's class or builder function, and its keyword arguments.
        features: The embedding dimension.
        classes: The number of identities.
    """
    head = spec.build(features, classes)
    require(
        isinstance(head, nn.Module),
        f"The _target_ of head={spec.name} must build a torch.nn.Module, but it returned an object "
        f"of type {type(head).__name__}.",
    )
    return head if isinstance(head, Head) else ModuleHead(head)
