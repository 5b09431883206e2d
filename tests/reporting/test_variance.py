"""The random-effects interval, checked against the ANOVA formulas and by simulation."""

import numpy as np
import pytest
from benchmarks.coverage import CASES, generate_population, measure_coverage
from scipy import stats

from faceprobe.reporting import variance
from faceprobe.reporting.variance import estimate_random_effects_mean


def sample_differences(rng, seed_count, identity_count, seed_std=1.0, identity_std=1.0):
    """Return (seed_count, identity_count) differences whose expectation is zero."""
    return (
        rng.normal(0, seed_std, (seed_count, 1))
        + rng.normal(0, identity_std, identity_count)
        + rng.normal(0, 3, (seed_count, identity_count))
    )


@pytest.mark.parametrize("seed", range(6))
def test_equal_weights_give_the_two_way_mean_squares(seed, monkeypatch):
    monkeypatch.setattr(variance, "_IDENTITY_VARIANCE_INFLATION", 0)
    seed_count, identity_count = 5, 8
    rng = np.random.default_rng(seed)
    values = sample_differences(rng, seed_count, identity_count, seed % 3, seed % 2)

    # In the names below, `ms` is a mean square and `df` its degrees of freedom.
    seed_df, identity_df = seed_count - 1, identity_count - 1
    seed_ms = identity_count * values.mean(1).var(ddof=1)
    identity_ms = seed_count * values.mean(0).var(ddof=1)
    residuals = values - values.mean(1, keepdims=True) - values.mean(0) + values.mean()
    residual_ms = (residuals**2).sum() / (seed_df * identity_df)
    seed_term, identity_term = max(seed_ms - residual_ms, 0), max(identity_ms, residual_ms)
    total = seed_term + identity_term
    df = total**2 / ((seed_term > 0) * seed_ms**2 / seed_df + identity_term**2 / identity_df)
    expected = stats.t.interval(0.95, max(df, 1), values.mean(), np.sqrt(total / values.size))

    estimate, _ = estimate_random_effects_mean(3 * values, np.full(values.shape, 3))
    assert (estimate.lower_bound, estimate.upper_bound) == pytest.approx(expected)


@pytest.mark.parametrize("is_balanced", [True, False])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_interval_covers_a_known_difference(case, is_balanced):
    """A short `scripts/benchmark coverage`. The bounds allow for the noise of 120 data sets."""
    _, _, rates = measure_coverage(generate_population(300, 64), case, is_balanced, (3, 20), 120)
    assert min(coverage for coverage, _, _ in rates.values()) >= 0.9
    _, rejection_rate, relative_width = rates[20]
    if case.is_null:
        assert rejection_rate <= 0.09
    elif case.name == "noisy, high error":
        assert relative_width <= 1 / 3
        assert rejection_rate > 0.5


def test_coverage_holds_when_runs_test_different_identities():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        counts = (rng.random((6, 30)) < 0.3) * rng.integers(1, 20, 30)
        counts[:, 0] = 5
        totals = sample_differences(rng, 6, 30) * counts
        is_tested = counts.any(axis=0)
        estimate, _ = estimate_random_effects_mean(totals[:, is_tested], counts[:, is_tested])
        is_covered.append(estimate.lower_bound <= 0 <= estimate.upper_bound)
    assert 0.93 <= np.mean(is_covered) < 1


def test_the_interval_for_zero_errors_follows_the_rule_of_three():
    totals, counts = np.zeros((20, 40)), np.full((20, 40), 5)
    estimate, _ = estimate_random_effects_mean(totals, counts, image_count=200)
    assert estimate.upper_bound == pytest.approx(3 * 100 / 200, rel=0.1)


def test_the_required_seed_count_gives_enough_power_unless_identity_variance_dominates():
    rng = np.random.default_rng(0)

    def simulate_sweep(seed_count, difference=0, identity_std=0):
        values = difference + sample_differences(rng, seed_count, 40, 2, identity_std)
        return estimate_random_effects_mean(values, np.ones_like(values))

    pilots = [simulate_sweep(8)[1] for _ in range(41)]
    seed_counts = [pilot.estimate_required_seed_count(1.0) or 1000 for pilot in pilots]
    seed_count = int(np.median(seed_counts))
    p_values = [simulate_sweep(seed_count, difference=1)[0].p_value for _ in range(300)]
    assert 0.6 < np.mean(np.less(p_values, 0.05)) < 0.95

    _, components = simulate_sweep(8, identity_std=8)
    assert components.estimate_required_seed_count(1.0) is None
