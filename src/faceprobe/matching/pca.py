"""Principal component analysis (PCA), and a lossless dimension reduction that speeds it up."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Eigenvalues below this fraction of the largest are rounding error.
_RANK_TOLERANCE = 1e-11


@dataclass(frozen=True)
class PCA:
    """A fitted principal component analysis that keeps every component with nonzero variance.

    Projections onto the components are not whitened.

    Attributes:
        mean: (D,) the mean of the training vectors.
        components: (D, rank) unit-length principal axes as columns, in order of decreasing
            variance, where rank is that of the centered training vectors.
    """

    mean: Tensor
    components: Tensor

    @classmethod
    def fit(cls, vectors: Tensor) -> PCA:
        """Return the PCA of the (N, D) float64 training `vectors`.

        With X as the centered vectors, it eigendecomposes the smaller of `X X^T` and `X^T X`.
        """
        mean = vectors.mean(0)
        centered = vectors - mean
        if len(vectors) < vectors.shape[1]:
            eigenvalues, eigenvectors = _decompose_gram_matrix(centered @ centered.T)
            return cls(mean, centered.T @ (eigenvectors / eigenvalues.sqrt()))
        return cls(mean, _decompose_gram_matrix(centered.T @ centered)[1])

    def transform(self, vectors: Tensor) -> Tensor:
        """Center the (N, D) `vectors`, and return their (N, rank) projections on the components.

        If the PCA has no components, because its training vectors were all equal, the result is an
        (N, 1) tensor of zeros.
        """
        scores = (vectors - self.mean) @ self.components
        return scores if scores.shape[1] else vectors.new_zeros(len(vectors), 1)


def project_onto_row_span(vectors: Tensor) -> Tensor:
    """Reduce the (N, D) float64 `vectors` to at most N dimensions, preserving Euclidean distances.

    The reduction only translates and rotates the vectors, so it can be applied before a train/test
    split without leaking information. It does not change the results of PCA, of Euclidean
    nearest-neighbor search or of an RBF network with the same Gaussian width in every dimension.
    """
    if vectors.shape[1] <= len(vectors):
        return vectors
    centered = vectors - vectors.mean(0)
    eigenvalues, eigenvectors = _decompose_gram_matrix(centered @ centered.T)
    if not len(eigenvalues):
        return vectors.new_zeros(len(vectors), 1)
    return eigenvectors * eigenvalues.sqrt()


def normalize_signs(scores: Tensor, train_indices: Tensor) -> Tensor:
    """Return the PCA projections `scores` with a deterministic sign for each component.

    The sign of a principal component is arbitrary, but it affects a DCT that is applied afterwards.
    Each column is therefore negated if its largest-magnitude value in the training rows is
    negative.

    Args:
        scores: (N, rank) projections of N samples onto the principal components.
        train_indices: The row indices of the training samples in `scores`.
    """
    train_scores = scores[train_indices]
    return scores * train_scores.gather(0, train_scores.abs().argmax(0, keepdim=True)).sign()


def _decompose_gram_matrix(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nonzero eigenvalues of `gram`, largest first, and their column eigenvectors."""
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    is_nonzero = eigenvalues > max(_RANK_TOLERANCE * float(eigenvalues[-1]), 1e-20)
    return eigenvalues[is_nonzero].flip(0), eigenvectors[:, is_nonzero].flip(1)
