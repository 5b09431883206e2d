"""The advice and the caveats in a verdict."""

import re

import numpy as np
import pytest
from scipy import stats

from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.reporting.comparisons import Comparison
from faceprobe.reporting.differences import PairedDifference
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.variance import estimate_random_effects_mean
from faceprobe.reporting.verdicts import build_verdict, format_advice, list_general_advice


def build_comparison(values):
    """Return the comparison for (seeds, identities) score differences in `values`."""
    estimate, variance = estimate_random_effects_mean(values, np.ones_like(values))
    difference = PairedDifference(
        estimate,
        repeat_differences=values.mean(1),
        repeat_unit="seed",
        has_single_seed=False,
        unpaired_run_count=0,
        identity_count=values.shape[1],
        variance=variance,
    )
    metric = TRAINING.get_metric("val_error")
    return Comparison("att", "a", "b", "", metric, difference, adjusted_p_value=estimate.p_value)


def simulate_verdict(seed_count, mean=0.0, identity_std=0.0, seed_means=None):
    """Return the text of the verdict on random differences for 40 identities."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 10, (seed_count, 40))
    if seed_means:
        noise += np.array(seed_means)[:, None] - noise.mean(1, keepdims=True)
    identity_effects = rng.normal(0, identity_std, 40)
    values = noise - noise.mean() + identity_effects - identity_effects.mean() + mean
    return " ".join(build_verdict(build_comparison(values), DisplayNames()).sentences)


def simulate_advice(rng, true_difference, seed_std, identity_std):
    """Start with 3 seeds, and do what each report says, with at most 50 seeds.

    Returns:
        Whether any look was clear, and whether the user then cites a difference.
    """
    identity_effects = rng.normal(true_difference, identity_std, 20)

    def run_seeds(count):
        return (
            identity_effects + rng.normal(0, seed_std, (count, 1)) + rng.normal(0, 10, (count, 20))
        )

    values = run_seeds(3)
    while not (comparison := build_comparison(values)).is_significant:
        match = re.search(r"five|ten|\d+(?= seeds in all| the interval)", format_advice(comparison))
        seed_count = min(int({"five": 5, "ten": 10}.get(match[0], match[0])), 50) if match else 0
        if seed_count <= len(values):
            return False, False
        values = np.vstack([values, run_seeds(seed_count - len(values))])
    (advice,) = list_general_advice([comparison])
    assert "confirm it once under a new name, on as many fresh seeds and at least ten" in advice
    return True, build_comparison(run_seeds(max(len(values), 10))).is_significant


@pytest.mark.parametrize("identity_std", [0, 5])
def test_following_the_advice_keeps_false_alarms_below_five_percent(identity_std):
    rng = np.random.default_rng(0)
    outcomes = [simulate_advice(rng, 0, 5, identity_std) for _ in range(300)]
    any_look_rate, cited_rate = np.mean(outcomes, axis=0)
    assert cited_rate <= 0.05 < any_look_rate


@pytest.mark.parametrize(
    ("seed_count", "mean", "identity_std", "expected"),
    [
        (3, 1, 0, "Add seeds to narrow that"),
        (6, 1, 0, "seeds in all would detect"),
        (6, 0.01, 0, "but with 24 the interval should narrow"),
        (6, 1, 20, "it takes more identities"),
    ],
)
def test_the_advice_names_what_would_narrow_the_interval(seed_count, mean, identity_std, expected):
    assert expected in simulate_verdict(seed_count, mean, identity_std)


def test_an_interval_narrower_than_a_paired_t_interval_gets_a_caveat():
    margin = stats.t.ppf(0.975, 2) * stats.sem([-1, 0, 1])
    expected = f"would give \N{PLUS-MINUS SIGN}{margin:.2f})"
    assert expected in simulate_verdict(seed_count=3, seed_means=[-1, 0, 1])
    assert "paired t" not in simulate_verdict(seed_count=6, identity_std=20)
