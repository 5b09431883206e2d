"""The sequential test of `faceprobe compare` and its tuning, by a short seeded simulation."""

from collections import Counter
from math import log10

import numpy as np
import pytest
from benchmarks import sequential
from benchmarks.coverage import CASES, generate_population

from faceprobe.commands.tuning import TrialScore, tune_methods
from faceprobe.config.search_space import SearchSpace
from faceprobe.reporting.sequential import StopReason, evaluate_look, plan_looks
from faceprobe.reporting.variance import estimate_random_effects_mean


@pytest.mark.parametrize("max_seeds", [2, 4, 5, 32, 100, 1000])
def test_the_alphas_sum_to_five_percent_or_less_and_do_not_depend_on_max_seeds(max_seeds):
    looks = plan_looks(max_seeds)
    assert looks[-1].seed_count == max_seeds
    assert sum(look.alpha for look in looks) <= 0.05
    assert looks[:-1] == plan_looks(1000)[: len(looks) - 1]


def test_false_positives_stay_rare_and_a_large_difference_takes_few_seeds():
    """The bounds allow for the noise of 300 comparisons."""
    null, small, large = (sequential.measure_normal_model(value, 300) for value in (0, 3, 12))
    assert null.clear_rate <= 0.06
    assert min(null.coverage, small.coverage, large.coverage) >= 0.93
    assert large.clear_rate == 1
    assert large.mean_seed_count <= sequential.find_fixed_seed_count(3, small.clear_rate, 150) / 3


@pytest.mark.slow
@pytest.mark.parametrize("case", [CASES[0], CASES[4]], ids=lambda case: case.name)
def test_the_whole_procedure_covers_a_known_difference(case):
    """A short `scripts/benchmark sequential`. The bounds allow for the noise of 40 data sets."""
    _, rates = sequential.measure_procedure(generate_population(300, 32), case, 40)
    assert rates.coverage >= 0.9
    assert rates.clear_rate <= 0.1 if case.is_null else rates.clear_rate > 0.3


@pytest.mark.parametrize(
    ("mean", "seed_std", "identity_std", "expected"),
    [
        (9, 1, 1, StopReason.CLEAR),
        (0, 0.05, 0.05, StopReason.NEGLIGIBLE),
        (0, 0.1, 10, StopReason.NEEDS_IDENTITIES),
        (0, 10, 0.1, None),
    ],
)
def test_each_reason_to_stop(mean, seed_std, identity_std, expected):
    rng = np.random.default_rng(0)
    values = rng.normal(0, seed_std, (8, 1)) + rng.normal(0, identity_std, 30)
    _, variance = estimate_random_effects_mean(values, np.ones(values.shape))
    assert evaluate_look(mean, variance, plan_looks(8)[-1], margin=0.5)[1] == expected


@pytest.mark.parametrize(("max_extensions", "expected_rates"), [(0, [0.01, 0.1]), (9, [0.01, 1])])
def test_a_best_rate_at_the_edge_extends_the_range_for_all(max_extensions, expected_rates):
    rates = []

    def run_trials(trials):
        rates.extend(batch := [trial["optimizer.lr"] for trial in trials])
        return [[TrialScore(abs(log10(rate / best)), 0) for rate in batch] for best in (0.01, 1)]

    indices = tune_methods(SearchSpace.from_settings({}, None, [0.01]), max_extensions, run_trials)
    assert [rates[index] for index in indices] == expected_rates
    assert rates[:5] == [0.001, 0.0032, 0.01, 0.032, 0.1]
    assert len(rates) == (8 if max_extensions else 5)


def test_a_budget_below_the_grid_uses_each_value_equally():
    space = {"head.margin": "interval(0.1,0.5)", "optimizer": "sgdm,adamw"}
    trials = SearchSpace.from_settings(space, 6, [0.01]).list_trials()
    assert len({tuple(trial.values()) for trial in trials}) == 6
    assert Counter(trial["optimizer"] for trial in trials) == {"sgdm": 3, "adamw": 3}
    assert Counter(trial["head.margin"] for trial in trials) == {0.1: 2, 0.3: 2, 0.5: 2}
    assert Counter(trial["optimizer.lr"] for trial in trials) == {0.001: 2, 0.01: 2, 0.1: 2}
