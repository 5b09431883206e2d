"""A scikit-learn classifier that wraps the Gaussian radial basis function (RBF) network."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from faceprobe.errors import require
from faceprobe.matching.rbf import RBFConfig, fit_rbf
from faceprobe.matching.thresholds import compute_threshold_at_far

_MAX_IMPOSTOR_FOLDS = 10


class RBFClassifier(ClassifierMixin, BaseEstimator):
    """A Gaussian radial basis function (RBF) network, fitted by least squares, for scikit-learn.

    The network has one output for each class, and the class with the largest output is predicted.

    Args:
        spread: The rule that selects the Gaussian width, sigma: variance, dmax, haykin,
            per_dimension, loo or fixed. `RBFConfig` describes each rule.
        centres: The rule that selects the Gaussians' centers: all (every training vector),
            class_means or kmeans.
        sigma: The Gaussian width if `spread="fixed"`. It must be None otherwise.
        centres_per_class: The number of k-means clusters in each class, if `centres="kmeans"`.
        false_accept_rate: If not None, `predict` rejects a sample whose largest output does not
            exceed a threshold. `fit` sets the threshold to accept this fraction of the samples of
            unknown classes, which it simulates by holding out training classes in turn.
        unknown: The label that `predict` returns for a rejected sample.

    Attributes:
        classes_: (C,) the class labels.
        network_: The fitted `RBFNetwork`.
        sigma_: The Gaussian width that the `spread` rule selected.
        threshold_: The value that a sample's largest output must exceed for the sample to be
            accepted, or None if no sample is rejected.
    """

    def __init__(
        self,
        spread: str = "variance",
        centres: str = "all",
        sigma: float | None = None,
        centres_per_class: int = 3,
        false_accept_rate: float | None = None,
        unknown: Any = "unknown",
    ) -> None:
        self.spread = spread
        self.centres = centres
        self.sigma = sigma
        self.centres_per_class = centres_per_class
        self.false_accept_rate = false_accept_rate
        self.unknown = unknown

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the RBF network to the (N, D) vectors `X` and the (N,) labels `y`, and return self.

        If `false_accept_rate` is set, also calibrate `threshold_`, which `predict` uses to reject
        samples of unknown classes.
        """
        config = RBFConfig(self.spread, self.centres, self.sigma, self.centres_per_class)
        X, y = validate_data(self, X, y, dtype=np.float64, order="C")
        with warnings.catch_warnings():
            # One image per identity is common, and does not indicate a regression target.
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        inputs, labels = torch.tensor(X), torch.tensor(class_indices)
        self.network_ = fit_rbf(inputs, labels, len(self.classes_), config)
        self.sigma_ = float(self.network_.sigma)
        self.threshold_ = None
        if self.false_accept_rate is not None:
            impostor_scores = self._compute_impostor_scores(inputs, labels, config)
            self.threshold_ = -compute_threshold_at_far(-impostor_scores, self.false_accept_rate)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the (N, C) scores of the (N, D) vectors `X`, with one column for each class.

        With two classes it follows scikit-learn's convention and returns an (N,) array: the score
        of `classes_[1]` minus the score of `classes_[0]`.
        """
        outputs = self._compute_outputs(X)
        return outputs[:, 1] - outputs[:, 0] if len(self.classes_) == 2 else outputs

    def predict(self, X: Any) -> np.ndarray:
        """Return the (N,) predicted class labels of the (N, D) vectors `X`.

        If `threshold_` is not None, a vector whose highest class score does not exceed it gets the
        label `self.unknown`.
        """
        outputs = self._compute_outputs(X)
        predictions = self.classes_[outputs.argmax(axis=1)]
        if self.threshold_ is None:
            return predictions
        if isinstance(self.unknown, str) != (predictions.dtype.kind == "U"):
            predictions = predictions.astype(object)  # NumPy would convert numbers to strings.
        return np.where(outputs.max(axis=1) > self.threshold_, predictions, self.unknown)

    def _compute_outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, order="C", reset=False)
        # Further digits are cancellation error, which varies with a sample's index in the batch.
        return self.network_(torch.tensor(X)).numpy().round(6)

    def _compute_impostor_scores(
        self, inputs: torch.Tensor, labels: torch.Tensor, config: RBFConfig
    ) -> np.ndarray:
        """Return each training sample's top class score from a network fitted without its class.

        These scores simulate samples of unknown classes, to calibrate the rejection threshold. They
        are ordered by cross-validation fold, not as in `inputs`.
        """
        class_count = len(self.classes_)
        require(
            class_count >= 3,
            f"false_accept_rate={self.false_accept_rate} needs 3 or more training identities to "
            f"calibrate the rejection threshold, but there are {class_count}. Add identities, or "
            "leave false_accept_rate unset.",
        )
        fold_count, scores = min(_MAX_IMPOSTOR_FOLDS, class_count), []
        for fold in range(fold_count):
            is_held_out = labels % fold_count == fold
            network = fit_rbf(inputs[~is_held_out], labels[~is_held_out], class_count, config)
            scores.append(network(inputs[is_held_out]).amax(1))
        return torch.cat(scores).numpy()
