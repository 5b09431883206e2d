"""Fits the Gaussian radial basis function (RBF) network of Arora, Vishwakarma and Garg.

For an input x, centers c_j, Gaussian width sigma and weights w_j, the network computes:

    G_j(x) = exp(-|x - c_j|^2 / (2 sigma^2)),    outputs = w_0 + sum_j w_j G_j(x)

Both `RBFClassifier` and `RBFHead` use it. It computes in float64 because wide Gaussians have nearly
collinear outputs, which leads to large weights that cancel each other.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from faceprobe.errors import require, require_choice

SPREAD_RULES = ("variance", "dmax", "haykin", "per_dimension", "loo", "fixed")
CENTER_RULES = ("all", "class_means", "kmeans")
MAX_CENTERS = 5000  # The time to fit is cubic in the number of centers.
# Images times centers. The fit holds several float64 matrices of this size.
MAX_DESIGN_MATRIX_ELEMENTS = 60_000_000
VARIANCE_FACTOR = 22  # The paper's ratio of sigma^2 to the total variance.

_MAX_CONDITION_NUMBER = 1e10
# A fraction of the mean squared distance. The float32 features of one image differ by 1e-11 of it.
_DUPLICATE_TOLERANCE = 1e-9
# Multiples of the sigma^2 that spread=variance gives.
_LOO_WIDTH_FACTORS = [4.0**power for power in range(-5, 2)]
_LOO_RIDGES = [10.0**power for power in range(-14, 1)]


@dataclass(frozen=True)
class RBFConfig:
    """How to select the centers and the Gaussian width (sigma) of a radial basis function network.

    Attributes:
        spread: The rule for sigma. `variance` derives it from the inputs' total variance, `dmax`
            and `haykin` from the largest distance between centers, and `per_dimension` from each
            input dimension's variance. `loo` minimizes the leave-one-out error. `fixed` uses
            `sigma`.
        centres: The rule for the centers: `all` for every training vector, `class_means` for the
            mean of each class, or `kmeans` for k-means cluster centers within each class.
        sigma: The Gaussian width. It is required if `spread` is `fixed`, and otherwise must be
            None.
        centres_per_class: The number of k-means clusters in each class, if `centres` is `kmeans`.
    """

    spread: str = "variance"
    centres: str = "all"
    sigma: float | None = None
    centres_per_class: int = 3

    def __post_init__(self) -> None:
        require_choice("spread", self.spread, SPREAD_RULES)
        require_choice("centres", self.centres, CENTER_RULES)
        sigma = self.sigma
        if self.spread == "fixed":
            require(
                sigma and sigma > 0,
                f"With spread=fixed, sigma (the RBF Gaussian width) must be above 0, not {sigma}.",
            )
        else:
            require(
                sigma is None,
                f"sigma={sigma} is set, but spread={self.spread} computes the RBF Gaussian width "
                "from the data. Set spread=fixed, or remove the sigma setting.",
            )
        require(
            self.centres_per_class >= 1,
            f"centres_per_class must be 1 or more, not {self.centres_per_class}.",
        )


class RBFNetwork(NamedTuple):
    """A fitted Gaussian radial basis function network with D inputs, M centers and C outputs.

    The field names are also keys in saved state dicts, so renaming one breaks existing checkpoints.

    Attributes:
        origin: (D,) the mean training vector. It is subtracted from the inputs, to limit rounding
            error in the distances.
        scales: (D,) the divisor of each input dimension, applied after `origin` is subtracted.
        centres: (M, D) the centers of the Gaussians, with `origin` and `scales` already applied.
        sigma: The width that all the Gaussians share, a scalar.
        weights: (1 + M, C) the output layer: a row of biases, then one row for each center.
    """

    origin: Tensor
    scales: Tensor
    centres: Tensor
    sigma: Tensor
    weights: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the (N, C) float64 class scores of the (N, D) `inputs`, with gradient support."""
        scaled_inputs = (inputs.double() - self.origin) / self.scales
        squared_distances = _compute_squared_distances(scaled_inputs, self.centres)
        return _build_design_matrix(squared_distances, self.sigma**2) @ self.weights


def validate_rbf_size(image_count: int, class_count: int, config: RBFConfig) -> None:
    """Raise `UserError` if fitting an RBF network would take too much time or memory.

    The number of centers is limited to `MAX_CENTERS`, unless they are class means, and the number
    of images times centers is limited to `MAX_DESIGN_MATRIX_ELEMENTS`.

    Args:
        image_count: The number of training images.
        class_count: The number of classes.
        config: The RBF options, whose `centres` rule determines the number of centers.
    """
    per_class_counts = {"all": image_count, "class_means": 1, "kmeans": config.centres_per_class}
    center_count = min(image_count, class_count * per_class_counts[config.centres])
    require(
        center_count <= MAX_CENTERS or config.centres == "class_means",
        f"centres={config.centres} gives the RBF network {center_count:,} centers, above the limit "
        f"of {MAX_CENTERS:,}. Set centres=class_means, or centres=kmeans with a smaller "
        "centres_per_class.",
    )
    require(
        image_count * center_count <= MAX_DESIGN_MATRIX_ELEMENTS,
        f"{image_count:,} training images times {center_count:,} RBF centres are above the limit "
        f"of {MAX_DESIGN_MATRIX_ELEMENTS:,} matrix elements for fitting the RBF network. Use fewer "
        "identities or images or, in `faceprobe train`, another head such as head=arcface.",
    )


def fit_rbf(inputs: Tensor, labels: Tensor, class_count: int, config: RBFConfig) -> RBFNetwork:
    """Return a Gaussian RBF network fitted to one-hot `labels` by least squares, on the CPU.

    Args:
        inputs: (N, D) training vectors.
        labels: (N,) int64 class indices, from 0 to `class_count - 1`.
        class_count: The number of classes, each of which gets one network output.
        config: The rules that select the Gaussians' centers and their width, sigma.
    """
    validate_rbf_size(len(inputs), class_count, config)
    inputs, labels = inputs.detach().cpu().double(), labels.cpu()
    origin, scales = inputs.mean(0), torch.ones(inputs.shape[1], dtype=torch.float64)
    is_varying = (inputs != inputs[0]).any(0)
    inputs = inputs - origin
    variances = inputs.square().sum(0) * is_varying / max(len(inputs) - 1, 1)
    if config.spread == "per_dimension":
        scales = torch.where(is_varying, variances.sqrt(), scales)
        inputs = inputs / scales
    centers = _select_centers(inputs, labels, config)
    squared_distances = _compute_squared_distances(inputs, centers)
    if config.centres == "all":
        centers, squared_distances = _merge_duplicates(centers, squared_distances)
    targets = F.one_hot(labels, class_count).double()

    # The rules give 0 for constant inputs, which have no scale.
    squared_sigma = _compute_squared_sigma(config, variances, centers) or 1.0
    if config.spread == "loo":
        squared_sigma, weights = _tune_by_leave_one_out(squared_distances, targets, squared_sigma)
    else:
        design_matrix = _build_design_matrix(squared_distances, squared_sigma)
        weights = _solve_least_squares(design_matrix, targets)
    sigma = torch.tensor(squared_sigma, dtype=torch.float64).sqrt()
    return RBFNetwork(origin, scales, centers, sigma, weights.contiguous())


def _select_centers(inputs: Tensor, labels: Tensor, config: RBFConfig) -> Tensor:
    if config.centres == "all":
        return inputs
    count = config.centres_per_class if config.centres == "kmeans" else 1
    if count == 1:
        _, class_indices, class_sizes = labels.unique(return_inverse=True, return_counts=True)
        sums = inputs.new_zeros(len(class_sizes), inputs.shape[1])
        return sums.index_add_(0, class_indices, inputs) / class_sizes[:, None]
    return torch.cat(
        [_compute_kmeans_centers(inputs[labels == label], count) for label in labels.unique()]
    )


def _merge_duplicates(points: Tensor, squared_distances: Tensor) -> tuple[Tensor, Tensor]:
    """Replace each point with the first point that equals it up to rounding error.

    The least-squares fit would otherwise amplify their differences. Returns the updated (N, D)
    `points` and their (N, N) pairwise `squared_distances`.
    """
    tolerance = _DUPLICATE_TOLERANCE * squared_distances.mean()
    is_duplicate = (squared_distances <= tolerance).fill_diagonal_(True)
    if is_duplicate.count_nonzero() == len(points):
        return points, squared_distances
    first_indices = is_duplicate.byte().argmax(1)
    return points[first_indices], squared_distances[first_indices][:, first_indices]


def _compute_kmeans_centers(points: Tensor, count: int) -> Tensor:
    distinct_points = points.unique(dim=0)
    if len(distinct_points) <= count:
        return distinct_points
    from sklearn.cluster import KMeans

    return torch.from_numpy(KMeans(count, random_state=0).fit(points.numpy()).cluster_centers_)


def _compute_squared_sigma(config: RBFConfig, variances: Tensor, centers: Tensor) -> float:
    if config.sigma is not None:
        return config.sigma**2
    if config.spread == "per_dimension":
        return float((variances > 0).sum())
    if config.spread in ("variance", "loo"):
        return VARIANCE_FACTOR * float(variances.sum())
    squared_diameter = float(_compute_squared_distances(centers, centers).max())
    return squared_diameter if config.spread == "dmax" else squared_diameter / (2 * len(centers))


def _solve_least_squares(design_matrix: Tensor, targets: Tensor) -> Tensor:
    """Return the minimum-norm weights W that minimize `|design_matrix @ W - targets|`.

    It uses a QR decomposition, and falls back to the much slower SVD if `design_matrix` is
    ill-conditioned. To estimate the condition number, it also solves for random targets: the norm
    of that solution approximates the norm of the pseudo-inverse.
    """
    random_targets = torch.randn(len(design_matrix), 4, generator=torch.Generator().manual_seed(0))
    with suppress(torch.linalg.LinAlgError):
        all_targets = torch.cat([targets, random_targets], 1)
        solution = torch.linalg.lstsq(design_matrix, all_targets, driver="gels").solution
        weights, random_weights = solution.split([targets.shape[1], random_targets.shape[1]], dim=1)
        if design_matrix.norm() * random_weights.norm() < _MAX_CONDITION_NUMBER:
            return weights
    return torch.linalg.lstsq(design_matrix, targets, driver="gelsd").solution


def _tune_by_leave_one_out(
    squared_distances: Tensor, targets: Tensor, base_squared_sigma: float
) -> tuple[float, Tensor]:
    """Return the squared Gaussian width and the output weights with the lowest leave-one-out error.

    It searches a grid of ridge penalties and of multiples of `base_squared_sigma`. The error needs
    no refitting: with hat matrix H, omitting sample i changes its residual r_i to r_i / (1 - H_ii).
    """
    candidates = []
    for factor in _LOO_WIDTH_FACTORS:
        squared_sigma = base_squared_sigma * factor
        u, singular_values, vh = torch.linalg.svd(
            _build_design_matrix(squared_distances, squared_sigma), full_matrices=False
        )
        eigenvalues, projected_targets, errors = singular_values**2, u.T @ targets, []
        for ridge in _LOO_RIDGES:
            shrinkage = eigenvalues / (eigenvalues + ridge)
            residuals = targets - u @ (shrinkage[:, None] * projected_targets)
            divisors = (1 - u**2 @ shrinkage).clamp_min(1e-12)
            # If the fit almost interpolates, the quotient is only rounding error.
            is_stable = divisors.min() > 1e-9
            error = (residuals / divisors[:, None]).square().sum() if is_stable else torch.inf
            errors.append((float(error), ridge))
        min_error, ridge = min(errors)
        weights = vh.T @ ((singular_values / (eigenvalues + ridge))[:, None] * projected_targets)
        candidates.append((min_error, squared_sigma, weights))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return (x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * x @ y.T).clamp_min(0)


def _build_design_matrix(squared_distances: Tensor, squared_sigma: Tensor | float) -> Tensor:
    return F.pad(torch.exp(squared_distances / (-2 * squared_sigma)), (1, 0), value=1.0)
