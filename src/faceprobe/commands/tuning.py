"""Tunes every method of `faceprobe compare` with the same trials, and selects each one's best."""

from collections.abc import Callable
from typing import NamedTuple

from faceprobe.config.search_space import SearchSpace, Trial
from faceprobe.reporting.tuned_comparison import find_edge_direction


class TrialScore(NamedTuple):
    """The validation result of one method in one trial. Lower is better, in the fields' order.

    Attributes:
        cost: The mean of the tuning metric over the seeds, negated if higher is better.
        loss: The mean validation loss, which breaks ties. Infinite if a seed diverged.
    """

    cost: float
    loss: float


# Runs each of T trials for each of M methods, and returns their scores as M lists of length T.
type TrialRunner = Callable[[list[Trial]], list[list[TrialScore]]]


def tune_methods(space: SearchSpace, max_extensions: int, run_trials: TrialRunner) -> list[int]:
    """Run the trials of `space`, and extend its rates while a method's best is at their edge.

    Args:
        space: The trials that every method gets.
        max_extensions: The maximum number of trials that are added, for all methods alike.
        run_trials: Trains and validates all methods.

    Returns:
        For each method, the index of its best trial among all that were run.
    """
    trials = space.list_trials()
    scores = run_trials(trials)
    max_trial_count = len(trials) + max_extensions
    while extensions := _list_extensions(space, trials, scores)[: max_trial_count - len(trials)]:
        trials = trials + extensions
        scores = [old + new for old, new in zip(scores, run_trials(extensions), strict=True)]
    return [row.index(min(row)) for row in scores]


def _list_extensions(
    space: SearchSpace, trials: list[Trial], scores: list[list[TrialScore]]
) -> list[Trial]:
    rates, extensions = [trial[space.rate_key] for trial in trials], []
    for row in scores:
        direction = find_edge_direction(rates, [score.cost for score in row])
        if all(score.loss == float("inf") for score in row):
            direction = -1
        if direction:
            rate = space.extrapolate_rate(max(rates) if direction > 0 else min(rates), direction)
            extensions.append(trials[row.index(min(row))] | {space.rate_key: rate})
    return [trial for index, trial in enumerate(extensions) if trial not in extensions[:index]]
