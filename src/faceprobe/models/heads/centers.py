"""Computes class centers (one vector per identity), and the similarity of embeddings to them."""

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_scaled_cosines(features: Tensor, centers: Tensor, scale: float) -> Tensor:
    """Return `scale` times the cosine similarity of each embedding to each class center.

    The result has shape (B, C), and is float32 even under autocast.

    Args:
        features: (B, D) embeddings.
        centers: (C, D) float32 class centers.
        scale: The factor that multiplies the cosines.
    """
    with torch.autocast(features.device.type, enabled=False):
        # Scaling the products costs less than normalizing the centers, above all in the gradient.
        scales = scale * centers.square().sum(1).clamp_min(1e-24).rsqrt()
        return F.linear(F.normalize(features.float()), centers) * scales


@torch.no_grad()
def set_centers_to_class_means(centers: Tensor, features: Tensor, labels: Tensor) -> None:
    """Overwrite each row of `centers` with the mean embedding of the corresponding class.

    The embeddings are L2-normalized before they are averaged, and so is each mean.

    Args:
        centers: (C, D) class centers, modified in place.
        features: (N, D) embeddings.
        labels: (N,) int64 class indices.
    """
    # The sum runs on the CPU, because its order on a GPU is nondeterministic.
    normalized = F.normalize(features.float().cpu())
    centers.copy_(F.normalize(torch.zeros(centers.shape).index_add_(0, labels.cpu(), normalized)))
