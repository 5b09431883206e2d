import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_curve

from faceprobe.matching.thresholds import (
    compute_equal_error_rate,
    compute_roc,
    compute_threshold_at_far,
    find_max_accuracy_threshold,
)


def make_pairs(seed, count=300):
    generator = np.random.default_rng(seed)
    is_genuine = generator.random(count) < 0.4
    return generator.normal(2.0 * ~is_genuine).round(2), is_genuine


@pytest.mark.parametrize("seed", range(5))
def test_roc_matches_scikit_learn(seed):
    distances, is_genuine = make_pairs(seed)
    expected_far, expected_tar, _ = roc_curve(is_genuine, -distances, drop_intermediate=False)
    _, far, tar = compute_roc(distances, is_genuine)
    assert far == pytest.approx(expected_far)
    assert tar == pytest.approx(expected_tar)


@pytest.mark.parametrize("seed", range(5))
def test_max_accuracy_threshold_matches_an_exhaustive_search(seed):
    distances, is_genuine = make_pairs(seed)
    max_accuracy = max(np.mean((distances <= value) == is_genuine) for value in distances)
    threshold = find_max_accuracy_threshold(distances, is_genuine)
    assert np.mean((distances < threshold) == is_genuine) == max_accuracy


@pytest.mark.parametrize("seed", range(5))
def test_threshold_at_far_is_the_highest_within_the_rate(seed):
    distances, is_genuine = make_pairs(seed)
    impostor_distances = distances[~is_genuine]
    threshold = compute_threshold_at_far(impostor_distances, 0.1)
    assert np.mean(impostor_distances < threshold) <= 0.1 < np.mean(impostor_distances <= threshold)


def test_equal_error_rate_of_two_gaussians():
    rate = compute_equal_error_rate(*make_pairs(0, 100_000))
    assert rate == pytest.approx(norm.cdf(-1), abs=0.004)
