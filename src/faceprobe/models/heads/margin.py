"""The margin-based softmax heads ArcFace, CosFace and AdaFace, and their base class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from faceprobe.errors import UserError, require
from faceprobe.models.heads.base import Head
from faceprobe.models.heads.centers import compute_scaled_cosines, set_centers_to_class_means
from faceprobe.models.heads.partial_fc import CenterShard


class MarginHead(Head):
    """A head whose logits are scaled cosine similarities of embeddings to trainable class centers.

    Before cross-entropy is computed, the subclass's `apply_margin` lowers each embedding's cosine
    to the center of its true class. `fit` initializes the centers to the mean embedding of each
    class, so that the first training steps do not degrade a pretrained backbone.

    Args:
        features: The embedding dimension.
        classes: The number of identities.
        margin: The penalty for the true class. Depending on the subclass, it is added to the angle
            (in radians), subtracted from the cosine, or both.
        scale: The factor that multiplies the cosines to give the logits.
        init_std: The standard deviation of the random initial centers, or None for unit vectors.
            `fit` gives the same norm. Under SGD, a center turns at a rate inversely proportional
            to its squared norm.

    Attributes:
        sample_rate: The fraction of the centers that a training step uses (Partial FC), or None.
        shard: This process's centers after `shard_centers`; before that, None.
    """

    fits = "once"
    is_fit_optional = True
    sample_rate: float | None = None
    shard: CenterShard | None = None

    def __init__(
        self,
        features: int,
        classes: int,
        margin: float,
        scale: float,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        require(
            0 <= margin < torch.pi / 2,
            f"head.margin must be at least 0 and below pi/2 (1.57), not {margin}. Give an angular "
            "margin in radians, not degrees.",
        )
        require(
            init_std is None or init_std > 0, f"head.init_std must be positive, not {init_std}."
        )
        centers = torch.randn(classes, features)
        self.centres = nn.Parameter(centers.mul_(init_std) if init_std else F.normalize(centers))
        self.margin, self.scale = margin, scale
        self.initial_norm = init_std * features**0.5 if init_std else 1.0

    @property
    def uses_partial_fc(self) -> bool:
        return bool(self.sample_rate)

    @property
    def is_sharded(self) -> bool:
        return bool(self.shard)

    def configure_partial_fc(self, sample_rate: float | None) -> None:
        self.sample_rate = sample_rate

    def classify_sharded(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        assert self.shard
        return self.shard.classify(embeddings, labels, self.scale)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        centers = self.shard.centers if self.shard else self.centres.detach()
        if self.shard:
            positions, labels = self.shard.find_local_labels(labels)
            features = features[positions]
        set_centers_to_class_means(centers, features, labels)
        centers *= self.initial_norm

    def forward(self, features: Tensor) -> Tensor:
        if self.shard:
            raise UserError(
                "With head.sample_rate, training has no logits of all classes. Call "
                "head.training_loss(embeddings, labels) instead of the head itself."
            )
        return compute_scaled_cosines(features, self.centres, self.scale)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        target_logits = self._compute_target_logits(logits.gather(1, labels[:, None]) / self.scale)
        return F.cross_entropy(logits.scatter(1, labels[:, None], target_logits), labels)

    def training_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        if not self.shard:
            return super().training_loss(embeddings, labels)
        batch = self.shard.compare_batch(embeddings, labels, self.scale)
        if self.recorded_logits is not None:
            self.recorded_logits.append(batch.is_misclassified)
        # This is the cross-entropy, with all negative classes merged into one logit.
        target_logits = self._compute_target_logits(batch.target_cosines)
        return F.softplus(batch.negative_logits - target_logits).mean()

    def apply_margin(self, cosines: Tensor) -> Tensor:
        """Apply the margin to `cosines`, the (B, 1) cosines of embeddings to their true classes."""
        raise NotImplementedError

    def shard_centers(self, device: torch.device) -> None:
        """Move this process's centers from `centres` to `shard`, on `device`, to train by sampling.

        The state dict still has all centers, on rank 0. All processes must request it together.
        """
        assert self.sample_rate
        self.shard = CenterShard(self.centres, self.sample_rate, device)
        self.centres = nn.Parameter(self.centres.new_empty(0, self.centres.shape[1]))
        self.register_state_dict_post_hook(_save_all_centers)
        self.register_load_state_dict_pre_hook(_load_local_centers)

    def _compute_target_logits(self, cosines: Tensor) -> Tensor:
        return self.scale * self.apply_margin(cosines.clamp(-1 + 1e-6, 1 - 1e-6))


def _save_all_centers(head: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    state[f"{prefix}centres"] = head.shard.gather_rows(head.shard.centers)


def _load_local_centers(head: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    head.shard.centers.copy_(head.shard.select_rows(state[f"{prefix}centres"]))
    state[f"{prefix}centres"] = head.centres


class ArcFaceHead(MarginHead):
    """The ArcFace head (Deng et al. 2019), with an additive angular margin.

    For the angle `t` between an embedding and the center of its true class, the loss uses
    `cos(t + margin)` instead of `cos(t)`. `margin` is in radians. With `straight_through`, the
    backward pass takes the derivative of that value by `cos(t)` to be 1, as arcface_torch does.
    """

    def __init__(
        self,
        features: int,
        classes: int,
        margin: float = 0.5,
        scale: float = 32.0,
        init_std: float | None = None,
        straight_through: bool = False,
    ) -> None:
        super().__init__(features, classes, margin, scale, init_std)
        self.straight_through = straight_through

    def apply_margin(self, cosines: Tensor) -> Tensor:
        angle = cosines.acos() + self.margin
        if self.straight_through:
            return cosines + (angle.cos() - cosines).detach()
        # Beyond pi, the cosine would increase again and reward the worst samples.
        return torch.where(angle < torch.pi, angle.cos(), -2 - angle.cos())


class CosFaceHead(MarginHead):
    """The CosFace head (Wang et al. 2018), with an additive cosine margin.

    For the angle `t` between an embedding and the center of its true class, the loss uses
    `cos(t) - margin` instead of `cos(t)`.
    """

    def __init__(
        self,
        features: int,
        classes: int,
        margin: float = 0.4,
        scale: float = 64.0,
        init_std: float | None = None,
    ) -> None:
        super().__init__(features, classes, margin, scale, init_std)

    def apply_margin(self, cosines: Tensor) -> Tensor:
        return cosines - self.margin


class AdaFaceHead(MarginHead):
    """The AdaFace head (Kim et al. 2022), whose margin adapts to the quality of each image.

    For the angle `t` between an embedding and the center of its true class, the loss uses
    `cos(t - margin * q) - margin * (1 + q)` instead of `cos(t)`. The quality `q` is the embedding's
    L2 norm, standardized with a running mean and standard deviation, divided by 3 and clamped to
    [-1, 1].
    """

    norm_mean: Tensor
    norm_deviation: Tensor

    def __init__(
        self,
        features: int,
        classes: int,
        margin: float = 0.4,
        scale: float = 64.0,
        init_std: float | None = None,
    ) -> None:
        super().__init__(features, classes, margin, scale, init_std)
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_deviation", torch.tensor(100.0))  # So that q starts near 0.
        self.quality = torch.zeros(())

    def training_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        norms = embeddings.detach().float().norm(dim=1, keepdim=True)
        if len(norms) > 1:
            self.norm_mean.lerp_(norms.mean(), 0.01)
            self.norm_deviation.lerp_(norms.std(), 0.01)
        standardized = (norms - self.norm_mean) / (self.norm_deviation + 1e-3)
        self.quality = (0.333 * standardized).clamp(-1, 1)
        return super().training_loss(embeddings, labels)

    def apply_margin(self, cosines: Tensor) -> Tensor:
        angle = (cosines.acos() - self.margin * self.quality).clamp(0, torch.pi)
        return angle.cos() - self.margin * (1 + self.quality)
