"""Measures the false alarms, coverage and seed counts of `faceprobe compare` by simulation.

One simulation draws score differences from a known normal model. The other runs the whole
procedure, with its locked test set and its tuning, on softmax classifiers of feature vectors.
"""

from bisect import bisect_left
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from benchmarks.coverage import (
    CASES,
    MIN_IMAGES,
    Case,
    Learner,
    Population,
    embed_lfw_population,
    generate_population,
)
from benchmarks.harness import print_header, print_row
from faceprobe.commands.tuning import TrialScore, tune_methods
from faceprobe.config.search_space import SearchSpace, Trial
from faceprobe.reporting.sequential import StopReason, evaluate_look, plan_looks
from faceprobe.reporting.statistics import ALPHA, Estimate
from faceprobe.reporting.variance import estimate_random_effects_mean

SIMULATION_COUNT, PROCEDURE_COUNT = 2000, 400
NORMAL_IDENTITY_COUNT, IDENTITY_COUNT = 20, 50
MAX_SEEDS, TUNING_SEED_COUNT, MARGIN = 32, 2, 0.5
SMALL_DIFFERENCE, LARGE_DIFFERENCE = 3, 12
_TRAIN_COUNT = _VALIDATION_COUNT = 2  # Per identity. The remaining two images are the test set.
_STEP_COUNT = 10
_SECOND_RATE_FACTOR = 10  # The second method's best rate is a tenth of the first's.


class SequentialOutcome(NamedTuple):
    """Where one simulated comparison stopped."""

    estimate: Estimate
    is_clear: bool
    seed_count: int


class SequentialRates(NamedTuple):
    """The fractions of comparisons that were clear and that covered, and their mean seed count."""

    clear_rate: float
    coverage: float
    mean_seed_count: float


def run_looks(differences: np.ndarray, image_count: int | None = None) -> SequentialOutcome:
    """Apply the sequential test to the (seeds, identities) mean score `differences`."""
    for look in plan_looks(len(differences)):
        rows = differences[: look.seed_count]
        mean, variance = estimate_random_effects_mean(rows, np.ones(rows.shape), image_count)
        estimate, reason = evaluate_look(mean.mean, variance, look, MARGIN)
        if reason:
            break
    return SequentialOutcome(estimate, reason == StopReason.CLEAR, look.seed_count)


def summarize_outcomes(
    outcomes: list[SequentialOutcome], true_difference: float
) -> SequentialRates:
    """Return the rates of `outcomes`, given the difference that their intervals should contain."""
    rows = [
        (is_clear, estimate.lower_bound <= true_difference <= estimate.upper_bound, seed_count)
        for estimate, is_clear, seed_count in outcomes
    ]
    return SequentialRates(*np.mean(rows, axis=0))


def sample_normal_differences(difference: float, count: int) -> np.ndarray:
    """Return `count` comparisons with a seed deviation of 5 points and a residual one of 10."""
    rng = np.random.default_rng(0)
    shape = count, MAX_SEEDS
    return (
        difference
        + rng.normal(0, 5, (*shape, 1))
        + rng.normal(0, 10, (*shape, NORMAL_IDENTITY_COUNT))
    )


def measure_normal_model(difference: float, count: int) -> SequentialRates:
    """Return the rates of `count` comparisons from the normal model, with a true `difference`."""
    samples = sample_normal_differences(difference, count)
    return summarize_outcomes(list(map(run_looks, samples)), difference)


def find_fixed_seed_count(difference: float, power: float, count: int) -> int:
    """Return the fewest seeds with which one test at 5% finds `difference` with `power`."""
    samples = sample_normal_differences(difference, count)

    def compute_power(seed_count: int) -> float:
        weights = np.ones((seed_count, NORMAL_IDENTITY_COUNT))
        estimates = (estimate_random_effects_mean(s[:seed_count], weights)[0] for s in samples)
        return float(np.mean([estimate.p_value < ALPHA for estimate in estimates]))

    return bisect_left(range(MAX_SEEDS), power, lo=2, key=compute_power)


def _compute_errors(inputs: np.ndarray, rate: float, is_test: bool, rng: Generator) -> np.ndarray:
    """Train a softmax classifier for each of S seeds; return its (S, identities) error in percent.

    `inputs` is (S, identities, images, D), with the images ordered as training, validation, test.
    """
    seed_count, _, _, dimension = inputs.shape
    inputs = inputs / np.linalg.norm(inputs, axis=-1, keepdims=True)
    train = inputs[:, :, :_TRAIN_COUNT].reshape(seed_count, -1, dimension)
    targets = np.eye(IDENTITY_COUNT).repeat(_TRAIN_COUNT, axis=0)
    weights = rng.normal(size=(seed_count, dimension, IDENTITY_COUNT))
    for _ in range(_STEP_COUNT):
        weights -= rate * train.mT @ (softmax(train @ weights, axis=2) - targets)
    boundary = _TRAIN_COUNT + _VALIDATION_COUNT
    scored = inputs[:, :, boundary:] if is_test else inputs[:, :, _TRAIN_COUNT:boundary]
    predicted = (scored @ weights[:, None]).argmax(3)
    return 100 * (predicted != np.arange(IDENTITY_COUNT)[:, None]).mean(2)


def _simulate_procedure(population: Population, case: Case, rng: Generator) -> np.ndarray:
    """Sample a data set, tune both methods, and return (seeds, identities) test differences."""
    identities = rng.choice(len(population), IDENTITY_COUNT, replace=False)
    features = np.concatenate([rng.permutation(population[i])[:MIN_IMAGES] for i in identities])
    seed_count = TUNING_SEED_COUNT + MAX_SEEDS
    sort_keys = rng.random((seed_count, IDENTITY_COUNT, MIN_IMAGES, 1))
    sort_keys[:, :, _TRAIN_COUNT + _VALIDATION_COUNT :] += 1  # The locked images stay last.

    def split_inputs(learner: Learner) -> np.ndarray:
        inputs = learner(features, seed_count, rng)
        inputs = inputs.reshape(len(inputs), IDENTITY_COUNT, MIN_IMAGES, -1)
        return np.take_along_axis(inputs, sort_keys.argsort(2), 2)

    methods = (split_inputs(case.first), 1), (split_inputs(case.second), _SECOND_RATE_FACTOR)
    tuning_seed, confirmation_seed = rng.integers(2**32, size=2)
    rates: list[float] = []

    def run_trials(trials: list[Trial]) -> list[list[TrialScore]]:
        def score_trial(inputs: np.ndarray, rate: float) -> TrialScore:
            errors = _compute_errors(inputs, rate, False, np.random.default_rng(tuning_seed))
            return TrialScore(errors.mean(), 0)

        rates.extend(trial["optimizer.lr"] for trial in trials)
        return [
            [score_trial(inputs[MAX_SEEDS:], factor * trial["optimizer.lr"]) for trial in trials]
            for inputs, factor in methods
        ]

    winner_indices = tune_methods(SearchSpace.from_settings({}, None, [1.0]), 3, run_trials)
    first, second = (
        _compute_errors(
            inputs[:MAX_SEEDS],
            factor * rates[index],
            True,
            np.random.default_rng(confirmation_seed),
        )
        for (inputs, factor), index in zip(methods, winner_indices, strict=True)
    )
    return first - second


def measure_procedure(
    population: Population, case: Case, count: int
) -> tuple[float, SequentialRates]:
    """Return the true difference of `case`, and the rates of `count` simulated comparisons.

    Args:
        population: The identities from which each data set is sampled.
        case: The two feature extractors. Their true difference is the mean over all data sets.
        count: The number of data sets.
    """
    rng = np.random.default_rng(3)
    samples = [_simulate_procedure(population, case, rng) for _ in range(count)]
    true_difference = 0.0 if case.is_null else float(np.mean(samples))
    image_count = IDENTITY_COUNT * (MIN_IMAGES - _TRAIN_COUNT - _VALIDATION_COUNT)
    outcomes = [run_looks(sample, image_count) for sample in samples]
    return true_difference, summarize_outcomes(outcomes, true_difference)


def _print_rates(model: str, methods: str, difference: float, rates: SequentialRates) -> None:
    percentages = (f"{100 * rate:.1f}" for rate in rates[:2])
    print_row(model, methods, f"{difference:.2f}", *percentages, f"{rates.mean_seed_count:.1f}")


def main() -> None:
    """Print the rates for each model, and the seeds of the fixed design that has equal power."""
    print_header("Scores", "Methods", "Difference", "Clear (%)", "Covered (%)", "Mean seeds")
    normal = {
        difference: measure_normal_model(difference, SIMULATION_COUNT)
        for difference in (0, SMALL_DIFFERENCE, 5, LARGE_DIFFERENCE)
    }
    for difference, rates in normal.items():
        _print_rates("normal", "", difference, rates)
    populations = {"generated": generate_population(), "LFW": embed_lfw_population()}
    for (name, population), case in product(populations.items(), CASES):
        if population:
            _print_rates(name, case.name, *measure_procedure(population, case, PROCEDURE_COUNT))
    power = normal[SMALL_DIFFERENCE].clear_rate
    seed_count = find_fixed_seed_count(SMALL_DIFFERENCE, power, SIMULATION_COUNT)
    print(f"\nOne test at 5% needs {seed_count} seeds to find {SMALL_DIFFERENCE} points as often.")
