from itertools import product

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from faceprobe import RBFClassifier, UserError
from faceprobe.matching import rbf


def make_blobs(class_count=5, class_size=8, seed=0, noise=0.4):
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(class_count), class_size)
    means = np.random.default_rng(99).standard_normal((200, 30)) * np.linspace(0.5, 2, 30)
    return means[labels] + noise * generator.standard_normal((len(labels), 30)), labels


def build_design_matrix(x, centers, sigma):
    return np.c_[np.ones(len(x)), np.exp(-cdist(x, centers, "sqeuclidean") / (2 * sigma**2))]


@pytest.mark.parametrize("spread", ["variance", "dmax", "haykin", "per_dimension", "fixed"])
@pytest.mark.parametrize("centres", ["all", "class_means"])
def test_outputs_follow_the_formula(spread, centres):
    (x, y), (x_test, _) = make_blobs(), make_blobs(seed=1)
    model = RBFClassifier(spread, centres, sigma=3.0 if spread == "fixed" else None).fit(x, y)
    outputs = model.decision_function(x_test)
    if spread == "per_dimension":
        x, x_test = x / x.std(0, ddof=1), x_test / x.std(0, ddof=1)
    class_means = np.array([x[y == label].mean(0) for label in range(5)])
    centers = x if centres == "all" else class_means
    sigma = {
        "variance": np.sqrt(22 * x.var(0, ddof=1).sum()),
        "dmax": pdist(centers).max(),
        "haykin": pdist(centers).max() / np.sqrt(2 * len(centers)),
        "per_dimension": np.sqrt(30),
        "fixed": 3,
    }[spread]
    weights = np.linalg.pinv(build_design_matrix(x, centers, sigma)) @ np.eye(5)[y]
    assert model.sigma_ == pytest.approx(sigma)
    expected = build_design_matrix(x_test, centers, sigma) @ weights
    assert outputs == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"spread": "fixed", "sigma": 1e4}, {"centres": "kmeans"}])
@pytest.mark.parametrize("duplicate_count", [0, 5])
def test_weights_are_the_minimum_norm_solution_at_any_rank(options, duplicate_count):
    x = np.random.default_rng(duplicate_count).standard_normal((40, 12))
    x[:duplicate_count] = x[40 - duplicate_count :]
    labels = np.arange(40) % 4
    network = RBFClassifier(**options).fit(x, labels).network_
    matrix = build_design_matrix(x - x.mean(axis=0), network.centres, float(network.sigma))
    expected = np.linalg.lstsq(matrix, np.eye(4)[labels])[0]
    assert np.linalg.norm(network.weights.numpy() - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_with_rounding_error_fit_like_exact_duplicates(seed):
    generator = np.random.default_rng(seed)
    x, queries, labels = generator.random((40, 500)), generator.random((20, 500)), np.arange(40) % 4
    x[:8] = x[32:]
    perturbed = x * (1 + 2e-6 * generator.standard_normal(x.shape))
    expected = RBFClassifier().fit(x, labels).decision_function(queries)
    actual = RBFClassifier().fit(perturbed, labels).decision_function(queries)
    assert actual == pytest.approx(expected, abs=1e-4)


def test_closed_form_leave_one_out_matches_refitting(monkeypatch):
    factors, ridges = [0.01, 0.1, 1.0], [1e-5, 1e-2, 1.0]
    monkeypatch.setattr(rbf, "_LOO_WIDTH_FACTORS", factors)
    monkeypatch.setattr(rbf, "_LOO_RIDGES", ridges)
    x, y = make_blobs(3, 6, noise=2)
    targets, sigmas = np.eye(3)[y], np.sqrt(22 * x.var(0, ddof=1).sum() * np.array(factors))

    def solve_ridge(a, b, ridge):
        return np.linalg.solve(a.T @ a + ridge * np.eye(a.shape[1]), a.T @ b)

    def compute_leave_one_out_error(sigma, ridge):
        matrix = build_design_matrix(x, x, sigma)
        predictions = [
            matrix[i] @ solve_ridge(np.delete(matrix, i, 0), np.delete(targets, i, 0), ridge)
            for i in range(len(x))
        ]
        return np.sum((predictions - targets) ** 2)

    sigma, ridge = min(product(sigmas, ridges), key=lambda pair: compute_leave_one_out_error(*pair))
    matrix = build_design_matrix(x, x, sigma)
    expected = matrix @ solve_ridge(matrix, targets, ridge)
    assert RBFClassifier("loo").fit(x, y).decision_function(x) == pytest.approx(expected, abs=1e-6)


def test_kmeans_finds_both_modes_of_each_class():
    x = np.array([[-5.0], [-5.1], [5], [5.1], [0], [0.1], [9], [9.1]])
    model = RBFClassifier("haykin", "kmeans", centres_per_class=2).fit(x, [0] * 4 + [1] * 4)
    centers = (model.network_.centres + model.network_.origin).flatten().sort().values
    assert torch.allclose(centers, torch.tensor([-5.05, 0.05, 5.05, 9.05], dtype=torch.float64))


@pytest.mark.filterwarnings("error")
def test_one_image_per_identity_is_fitted_without_a_warning():
    x, y = make_blobs(class_count=30, class_size=1)
    assert RBFClassifier().fit(x, y).score(x, y) == 1


def test_the_classifier_is_a_scikit_learn_estimator():
    check_estimator(RBFClassifier(), on_skip=None)
    x, y = make_blobs()
    grid = {
        "rbfclassifier__spread": ["variance", "loo"],
        "rbfclassifier__centres": ["all", "kmeans"],
    }
    search = GridSearchCV(make_pipeline(PCA(10), RBFClassifier()), grid, cv=2).fit(x, y)
    assert search.score(*make_blobs(seed=1)) == 1


@pytest.mark.parametrize("spread", ["variance", "dmax", "haykin", "per_dimension", "loo"])
def test_degenerate_inputs_are_classified_correctly(spread):
    x, y = make_blobs(class_size=1)
    assert RBFClassifier(spread).fit(x, y).score(x, y) == 1
    duplicated = np.c_[np.r_[x, x], np.full(10, 0.1)]  # Duplicate centers, and a constant column.
    assert RBFClassifier(spread).fit(duplicated, np.r_[y, y]).score(duplicated[:5], y) == 1
    constant_model = RBFClassifier(spread).fit(np.full((3, 2), 0.1), ["a", "b", "b"])
    assert constant_model.predict([[0.1, 0.1]]).tolist() == ["b"]


def test_impostors_are_accepted_at_about_the_false_accept_rate():
    false_accepts, true_accepts, labels = [], [], np.repeat(np.arange(40), 4)
    # The rates of a single set of 40 identities are noisy, so ten sets are averaged.
    for generator in map(np.random.default_rng, range(10)):
        identity_means = generator.standard_normal((300, 30))
        x_train = generator.normal(identity_means[labels], 0.4)
        x_test = generator.normal(identity_means, 0.4)
        predictions = RBFClassifier(false_accept_rate=0.05).fit(x_train, labels).predict(x_test)
        false_accepts.append(predictions[40:] != "unknown")
        true_accepts.append(predictions[:40] == np.arange(40))
    assert 0.025 < np.mean(false_accepts) < 0.075
    assert np.mean(true_accepts) > 0.8


def test_the_error_for_too_many_centers_suggests_class_means():
    x, y = np.random.default_rng(0).random((5001, 2)), np.arange(5001) % 2
    with pytest.raises(UserError, match=r"limit of 5,000.*class_means"):
        RBFClassifier().fit(x, y)
    assert len(RBFClassifier(centres="class_means").fit(x, y).network_.centres) == 2
