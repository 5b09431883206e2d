"""A radial basis function (RBF) network as a classification head, fitted in closed form."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from faceprobe.errors import require
from faceprobe.matching.rbf import RBFConfig, RBFNetwork, fit_rbf, validate_rbf_size
from faceprobe.models.heads.base import Head


class RBFHead(Head):
    """A head that applies a Gaussian radial basis function (RBF) network to normalized embeddings.

    It has no trainable parameters: `fit(features, labels)` computes the Gaussians' centers and
    width and the output weights in closed form. Gradients pass through the head to the backbone, so
    `fit` must be called again as training changes the embeddings.

    Args:
        features: The embedding dimension.
        classes: The number of identities.
        spread: The method that chooses the Gaussians' width: variance, dmax, haykin, per_dimension,
            loo (leave-one-out) or fixed. docs/methods.md defines each.
        centres: The method that chooses the Gaussians' centers: all (every training embedding),
            class_means or kmeans.
        sigma: The Gaussians' width, for `spread="fixed"`.
        centres_per_class: The number of clusters in each class, for `centres="kmeans"`.
        scale: The factor that multiplies the RBF network's outputs to give the logits.
    """

    fits = "every_epoch"
    uses_dropout = False
    has_size_limit = True

    def __init__(
        self,
        features: int,
        classes: int,
        spread: str = "variance",
        centres: str = "class_means",
        sigma: float | None = None,
        centres_per_class: int = 3,
        scale: float = 10.0,
    ) -> None:
        super().__init__()
        self.config = RBFConfig(spread, centres, sigma, centres_per_class)
        self.features, self.classes, self.scale = features, classes, scale
        for name in RBFNetwork._fields:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_resize_buffers_before_load)

    def validate_training_size(self, image_count: int) -> None:
        validate_rbf_size(image_count, self.classes, self.config)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Fit the RBF network to the (N, D) embeddings `features` and their (N,) int64 `labels`."""
        require(
            features.shape[1:] == (self.features,),
            f"RBFHead.fit expects features of shape (N, {self.features}), but got "
            f"{tuple(features.shape)}.",
        )
        normalized = F.normalize(features.double())
        self._store_network(fit_rbf(normalized, labels, self.classes, self.config))

    def forward(self, features: Tensor) -> Tensor:
        network = RBFNetwork(*(self.get_buffer(name).double() for name in RBFNetwork._fields))
        require(
            network.weights.numel(),
            "This RBFHead has no weights yet. Call fit(features, labels) before its forward pass.",
        )
        return self.scale * network(F.normalize(features.double())).float()

    def _store_network(self, network: RBFNetwork) -> None:
        # A refit can run during validation, and autograd rejects tensors made in inference mode.
        with torch.inference_mode(False):
            for name, value in network._asdict().items():
                buffer = self.get_buffer(name)
                if buffer.shape == value.shape:  # A CUDA graph depends on the buffer's address.
                    buffer.copy_(value)
                else:
                    setattr(self, name, value.to(buffer.device, copy=True))


def _resize_buffers_before_load(
    head: RBFHead, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Resize the buffers of `head` to match the state dict `state`, before PyTorch loads it.

    Their shapes depend on the data that the head was fitted to, so a new head's buffers are empty.
    """
    if all(prefix + name in state for name in RBFNetwork._fields):
        head._store_network(RBFNetwork(*(state[prefix + name] for name in RBFNetwork._fields)))
