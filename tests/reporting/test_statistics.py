"""Intervals and tests, checked against SciPy and by simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from faceprobe.reporting.differences import average_outcomes
from faceprobe.reporting.statistics import (
    adjust_holm,
    compute_corrected_t_interval,
    compute_sign_flip_interval,
)


@pytest.mark.parametrize("seed", range(4))
def test_the_t_interval_matches_scipy_and_the_nadeau_bengio_correction(seed):
    values = np.random.default_rng(seed).normal(0.5, 1, 7)
    actual, expected = compute_corrected_t_interval(values, 0), stats.ttest_1samp(values, 0)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert (actual.lower_bound, actual.upper_bound) == pytest.approx(expected.confidence_interval())

    standard_error = np.sqrt((1 / 7 + 0.25) * values.var(ddof=1))
    expected_bounds = stats.t.interval(0.95, 6, values.mean(), standard_error)
    actual = compute_corrected_t_interval(values, 0.25)
    assert (actual.lower_bound, actual.upper_bound) == pytest.approx(expected_bounds)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("sample_size", "tolerance"), [(9, 1e-9), (30, 0.02)])
def test_the_sign_flip_test_matches_scipy_and_its_interval_inverts_it(seed, sample_size, tolerance):
    values = np.random.default_rng(seed).normal(0.4, 1, sample_size).round(1)
    expected = stats.permutation_test(
        [values], np.mean, permutation_type="samples", n_resamples=20_000, rng=0
    )
    actual = compute_sign_flip_interval(values)
    assert actual.p_value == pytest.approx(expected.pvalue, abs=tolerance)
    for bound, outward_step in ((actual.lower_bound, -1e-4), (actual.upper_bound, 1e-4)):
        assert compute_sign_flip_interval(values - bound - outward_step).p_value <= 0.05
        assert compute_sign_flip_interval(values - bound + outward_step).p_value > 0.05


def test_the_holm_adjustment_matches_a_worked_example():
    adjusted = adjust_holm([0.01, 0.04, 0.03, 0.005, 0.9])
    assert adjusted == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def test_a_sample_that_is_too_small_has_no_interval():
    assert compute_corrected_t_interval([3.0], 1).lower_bound is None
    assert compute_sign_flip_interval([1.0] * 5).lower_bound is None


def test_identical_differences_get_a_sign_test():
    assert compute_corrected_t_interval([0.5] * 3, 1).p_value == 0.25


def test_the_false_positive_rate_is_controlled():
    rng = np.random.default_rng(0)

    def measure_rejection_rate(simulate, *arguments):
        return np.mean([simulate(*arguments) < 0.05 for _ in range(1000)])

    def simulate_overlapping_splits(split_count, test_to_train):
        # The methods have equal error rates, but misclassify different images of these 200.
        image_differences = rng.binomial(1, 0.1, 200) - rng.binomial(1, 0.1, 200)
        splits = np.array([rng.permutation(image_differences)[:100] for _ in range(split_count)])
        return compute_corrected_t_interval(100 * splits.mean(1), test_to_train).p_value

    def simulate_heavy_tails():
        return compute_sign_flip_interval(rng.standard_t(2, 10)).p_value

    def simulate_multiple_comparisons():
        estimates = [compute_corrected_t_interval(row, 0) for row in rng.normal(size=(12, 5))]
        return min(adjust_holm([estimate.p_value for estimate in estimates]))

    assert measure_rejection_rate(simulate_overlapping_splits, 3, 1) < 0.07
    assert measure_rejection_rate(simulate_overlapping_splits, 20, 1) < 0.08
    # Without the correction, overlapping splits give many false positives.
    assert measure_rejection_rate(simulate_overlapping_splits, 20, 0) > 0.4
    assert measure_rejection_rate(simulate_heavy_tails) < 0.065
    assert measure_rejection_rate(simulate_multiple_comparisons) < 0.065


def test_similar_images_weigh_as_one_in_the_mean_of_an_identity():
    scores = {"identity": list("aaab"), "error": [100, 100, 0, 20], "weight": [0.5, 0.5, 1, None]}
    means = average_outcomes(pd.DataFrame(scores), "error", ["identity"])
    assert means.to_dict("list") == {"value": [50, 20], "image_count": [2, 1]}
