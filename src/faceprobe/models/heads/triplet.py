"""The triplet loss (Schroff et al. 2015), with its triplets mined inside each batch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from faceprobe.errors import require, require_choice
from faceprobe.models.heads.base import Head
from faceprobe.models.heads.centers import compute_scaled_cosines, set_centers_to_class_means

_LOGIT_SCALE = 16  # Only validation uses the logits.


class TripletHead(Head):
    """A head that trains the backbone with the triplet loss, and has no trainable parameters.

    The loss is `max(d(anchor, positive) - d(anchor, negative) + margin, 0)`, where `d` is the
    Euclidean distance between L2-normalized embeddings. It is averaged over the mined triplets for
    which it is nonzero. The logits are scaled cosine similarities to each class's mean embedding.

    Args:
        features: The embedding dimension.
        classes: The number of identities.
        margin: The amount by which the anchor-negative distance should exceed the anchor-positive
            distance.
        mining: `semihard` selects the triplets whose negative is farther than the positive, but
            within the margin. `hard` selects each anchor's farthest positive and nearest negative.
            `all` selects every triplet.
    """

    fits = "every_epoch"
    min_identities_per_batch = 2
    min_images_per_identity = 2
    centres: Tensor

    def __init__(
        self, features: int, classes: int, margin: float = 0.2, mining: str = "semihard"
    ) -> None:
        super().__init__()
        require_choice("head.mining", mining, ("semihard", "hard", "all"))
        require(margin > 0, f"head.margin must be above 0, not {margin}.")
        self.margin, self.mining = margin, mining
        self.register_buffer("centres", torch.zeros(classes, features))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        set_centers_to_class_means(self.centres, features, labels)

    def forward(self, features: Tensor) -> Tensor:
        return compute_scaled_cosines(features, self.centres, _LOGIT_SCALE)

    def training_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        normalized = F.normalize(embeddings.float())
        cosines = compute_scaled_cosines(normalized, normalized, 1)
        distances = (2 - 2 * cosines).clamp_min(1e-12).sqrt()
        is_negative = labels[:, None] != labels
        is_positive = ~is_negative & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        negatives = distances.masked_fill(~is_negative, torch.inf)
        positives = distances.masked_fill(~is_positive, -torch.inf)
        if self.mining == "hard":
            losses = F.relu(self.margin + positives.amax(1) - negatives.amin(1))
            return losses.sum() / (losses > 0).sum().clamp_min(1)
        # The loss is linear in the distances, each weighted by its number of triplets.
        # Counting those needs no (B, B, B) tensor, and no shape that depends on the labels.
        positive_counts, negative_counts = _count_triplets(positives + self.margin, negatives)
        if self.mining == "semihard":
            hard_counts = _count_triplets(positives, negatives, includes_ties=True)
            positive_counts, negative_counts = (
                positive_counts - hard_counts[0],
                negative_counts - hard_counts[1],
            )
        total = (positive_counts * (distances + self.margin) - negative_counts * distances).sum()
        return total / positive_counts.sum().clamp_min(1)


@torch.no_grad()
def _count_triplets(
    limits: Tensor, negatives: Tensor, includes_ties: bool = False
) -> tuple[Tensor, Tensor]:
    """Count the (anchor, positive, negative) triplets with `negatives[a, n] < limits[a, p]`.

    `negatives` has the anchor-negative distances, and `limits` has a distance threshold for each
    anchor-positive pair. Both are (B, B). With `includes_ties`, the comparison is `<=`.

    Returns:
        Two (B, B) tensors: the triplet count of each anchor-positive pair, and that of each
        anchor-negative pair.
    """
    by_positive = torch.searchsorted(negatives.sort().values, limits, right=includes_ties)
    unmet_counts = torch.searchsorted(limits.sort().values, negatives, right=not includes_ties)
    return by_positive, len(limits) - unmet_counts
