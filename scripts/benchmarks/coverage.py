"""Measures the coverage of a comparison's confidence interval by simulation.

Each simulated data set is a sample of identities, with their images, from a known population. Two
nearest-mean classifiers are compared on it over several seeds. Their true difference is the mean
over all of the simulated data sets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from benchmarks.harness import find_dataset_directory, print_header, print_row
from faceprobe.reporting.statistics import ALPHA, compute_corrected_t_interval
from faceprobe.reporting.variance import estimate_random_effects_mean

DATASET_COUNT = 1000
IDENTITY_COUNT = 20
MIN_IMAGES, MAX_IMAGES = 6, 60  # per identity
SEED_COUNTS = (2, 3, 5, 20, 200)

# The (image count, D) features of each identity.
type Population = list[np.ndarray]
# Maps (N, D) features and a seed count S to the (S, N, d) inputs of a classifier. A learner that
# does not depend on the seed returns (1, N, d).
type Learner = Callable[[np.ndarray, int, Generator], np.ndarray]


@dataclass(frozen=True)
class Case:
    """Two learners to compare. `is_null` states that their true difference is zero."""

    name: str
    first: Learner
    second: Learner
    is_null: bool = False


class IntervalStatistics(NamedTuple):
    """The behavior of the interval over all simulated data sets.

    Attributes:
        coverage: The fraction of intervals that contain the true difference.
        rejection_rate: The fraction of data sets on which the difference is significant.
        relative_width: The mean width, divided by that of Nadeau and Bengio's interval.
    """

    coverage: float
    rejection_rate: float
    relative_width: float


class _Simulation(NamedTuple):
    """The outcome of S seeds on one data set of P identities."""

    errors: np.ndarray  # (2, S, P): 100 times the misclassified images, for each learner
    image_counts: np.ndarray  # (P,)
    test_counts: np.ndarray  # (P,)


def generate_population(identity_count: int = 2000, feature_count: int = 128) -> Population:
    """Generate `identity_count` Gaussian clusters in `feature_count` dimensions.

    Their standard deviations are log-normal, and their sizes have a heavy tail.
    """
    rng = np.random.default_rng(0)
    image_counts = np.minimum(MIN_IMAGES * (1 + rng.pareto(1.2, identity_count)), MAX_IMAGES)
    return [
        rng.normal(size=feature_count)
        + rng.lognormal(-0.2, 0.3) * rng.normal(size=(image_count, feature_count))
        for image_count in image_counts.astype(int)
    ]


def embed_lfw_population() -> Population:
    """Return MobileFaceNet's embeddings of the identities with at least `MIN_IMAGES` images."""
    import faceprobe

    if not (lfw_directory := find_dataset_directory("lfw")):
        return []
    directories = sorted({path.parent for path in lfw_directory.rglob("*.jpg")})
    path_lists = [sorted(directory.glob("*.jpg"))[:MAX_IMAGES] for directory in directories]
    model = faceprobe.load("mobilefacenet")
    return [model.embed(paths) for paths in path_lists if len(paths) >= MIN_IMAGES]


def _make_projector(dimension: int) -> Learner:
    """Return a high-variance learner: each seed uses a different random projection."""

    def project(features: np.ndarray, seed_count: int, rng: Generator) -> np.ndarray:
        return features @ rng.normal(size=(seed_count, features.shape[1], dimension))

    return project


def _make_truncator(dimension: int) -> Learner:
    """Return a deterministic learner: only the split depends on the seed."""
    return lambda features, *_: features[None, :, :dimension]


def _make_perturber(dimension: int) -> Learner:
    """Return a learner that adds the same noise for all seeds.

    Two of them misclassify different images, so their errors are equal only in expectation.
    """

    def add_noise(features: np.ndarray, _: int, rng: Generator) -> np.ndarray:
        noise = 0.5 * features.std() * rng.normal(size=(len(features), dimension))
        return features[None, :, :dimension] + noise

    return add_noise


CASES = (
    Case("noisy, high error", _make_projector(8), _make_projector(10)),
    Case("noisy, low error", _make_projector(40), _make_projector(64)),
    Case("steady, high error", _make_truncator(8), _make_truncator(10)),
    Case("steady, low error", _make_truncator(32), _make_truncator(64)),
    Case("noisy, no difference", _make_projector(8), _make_projector(8), is_null=True),
    Case("steady, no difference", _make_perturber(12), _make_perturber(12), is_null=True),
)


def _simulate_dataset(
    population: Population, case: Case, is_balanced: bool, seed_count: int, rng: Generator
) -> _Simulation:
    """Sample a data set, and test both learners on `seed_count` random half splits of it."""
    image_limit, classes = MIN_IMAGES if is_balanced else None, np.arange(IDENTITY_COUNT)
    identity_indices = rng.choice(len(population), IDENTITY_COUNT, replace=False)
    clusters = [rng.permutation(population[index])[:image_limit] for index in identity_indices]
    image_counts, features = np.array(list(map(len, clusters))), np.concatenate(clusters)
    train_counts = image_counts // 2
    labels = np.repeat(classes, image_counts)
    is_train = np.concatenate([np.arange(count) < count // 2 for count in image_counts])
    averaging_matrix = (labels[is_train] == classes[:, None]) / train_counts[:, None]
    # Each row shuffles the images within each identity.
    permutations = (labels + rng.random((seed_count, len(labels)))).argsort()
    test_labels, errors = labels[~is_train], []
    for learner in (case.first, case.second):
        inputs = learner(features, seed_count, rng)
        inputs = inputs[np.arange(len(inputs))[:, None], permutations]
        means = averaging_matrix @ inputs[:, is_train]
        scores = inputs[:, ~is_train] @ means.mT - (means**2).sum(2)[:, None] / 2
        errors.append(100.0 * (scores.argmax(2) != test_labels) @ (test_labels[:, None] == classes))
    return _Simulation(np.stack(errors), image_counts, image_counts - train_counts)


def _evaluate_interval(
    simulation: _Simulation, seed_count: int, true_difference: float
) -> tuple[bool, bool, float, float]:
    """Return whether the interval covers, whether it rejects, its width and the baseline's."""
    errors, image_counts, test_counts = simulation
    differences = (errors[0] - errors[1])[:seed_count]
    # The expected number of images that are tested at least once.
    tested_count = (image_counts * (1 - (1 - test_counts / image_counts) ** seed_count)).sum()
    interval, _ = estimate_random_effects_mean(
        differences, np.tile(test_counts, (seed_count, 1)), round(tested_count)
    )
    test_train_ratio = test_counts.sum() / (image_counts - test_counts).sum()
    baseline = compute_corrected_t_interval(
        differences.sum(1) / test_counts.sum(), test_train_ratio
    )
    return (
        interval.lower_bound <= true_difference <= interval.upper_bound,
        interval.p_value < ALPHA,
        interval.upper_bound - interval.lower_bound,
        0 if baseline.lower_bound is None else baseline.upper_bound - baseline.lower_bound,
    )


def measure_coverage(
    population: Population,
    case: Case,
    is_balanced: bool,
    seed_counts: Sequence[int],
    dataset_count: int,
) -> tuple[float, float, dict[int, IntervalStatistics]]:
    """Simulate comparisons, and summarize their intervals.

    Args:
        population: The identities to sample from.
        case: The two learners.
        is_balanced: Whether each identity is limited to `MIN_IMAGES` images.
        seed_counts: The numbers of seeds for which to compute an interval.
        dataset_count: The number of data sets to simulate.

    Returns:
        The first learner's error in percent, the true difference in points, and the statistics
        for each seed count.
    """
    rng = np.random.default_rng(2)
    simulations = [
        _simulate_dataset(population, case, is_balanced, max(seed_counts), rng)
        for _ in range(dataset_count)
    ]
    error_rates = [item.errors.sum(2).mean(1) / item.test_counts.sum() for item in simulations]
    first_error, second_error = np.mean(error_rates, axis=0)
    true_difference = 0.0 if case.is_null else first_error - second_error
    statistics = {}
    for seed_count in seed_counts:
        outcomes = [_evaluate_interval(item, seed_count, true_difference) for item in simulations]
        coverage, rejection_rate, width, baseline_width = np.mean(outcomes, axis=0)
        statistics[seed_count] = IntervalStatistics(
            coverage, rejection_rate, width / baseline_width
        )
    return first_error, true_difference, statistics


def main() -> None:
    """Print the coverage and the rejection rate for each population, case and seed count."""
    populations = {"generated": generate_population(), "LFW": embed_lfw_population()}
    columns = [f"{count} seeds" for count in SEED_COUNTS]
    print_header("Features", "People", "Learners", "Error", "Difference", *columns, "Width at 20")
    for (name, population), is_balanced, case in product(populations.items(), (True, False), CASES):
        if not population:
            continue
        # A noisy learner models training, for which 200 seeds are unrealistic.
        seed_counts = SEED_COUNTS[:-1] if "noisy" in case.name else SEED_COUNTS
        error, true_difference, statistics = measure_coverage(
            population, case, is_balanced, seed_counts, DATASET_COUNT
        )
        rates = [
            f"{100 * item.coverage:.1f} / {100 * item.rejection_rate:.1f}"
            for item in statistics.values()
        ]
        print_row(
            name,
            "balanced" if is_balanced else "unbalanced",
            case.name,
            f"{error:.1f}",
            f"{true_difference:.2f}",
            *rates,
            *[""] * (len(SEED_COUNTS) - len(seed_counts)),
            f"{statistics[20].relative_width:.2f}",
        )
