"""The trials that `faceprobe compare` gives every method, from the settings under `tuning`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, log, prod
from typing import Any, NamedTuple

import numpy as np
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from faceprobe.errors import UserError, require

MAX_TRIAL_COUNT = 1000
_DEFAULT_POINT_COUNT = 5
_MIN_POINT_COUNT = 3  # With fewer, every value is at an edge of its range.
_DEFAULT_RATE_FACTOR = 10
_DEFAULT_RATE_STEP = 10**0.5

type Trial = dict[str, Any]  # Maps the key of each tuned setting to its value.


class _Interval(NamedTuple):
    start: float
    end: float
    is_logarithmic: bool = True


@dataclass(frozen=True)
class SearchSpace:
    """A grid of settings, of which `trial_count` combinations are tried.

    Attributes:
        values: The values of each tuned setting, by key. The rate is first, and ascends.
        trial_count: The number of combinations to try. It is at most the size of the grid.
    """

    values: Mapping[str, Sequence[Any]]
    trial_count: int

    @classmethod
    def from_settings(
        cls,
        space: Mapping[str, Any],
        trial_count: int | None,
        default_rates: Sequence[float],
        rate_key: str = "optimizer.lr",
    ) -> SearchSpace:
        """Build the grid that the `tuning` settings describe.

        Args:
            space: For each dotted key, a list of values, or a sweep in Hydra's override grammar.
                An `interval` is divided evenly: on a log scale for the rate, or with the tag `log`.
            trial_count: The number of trials. None gives every combination, with two rates in each
                decade and five values from any other interval.
            default_rates: The untuned learning rate of each method. Unless `space` has the rate,
                its range is from a tenth of the lowest of them to ten times the highest.
            rate_key: The key of the learning rate.
        """
        parsed = {key: _parse_values(key, item) for key, item in space.items()}
        if (rates := parsed.pop(rate_key, None)) is None:
            factor = _DEFAULT_RATE_FACTOR if trial_count != 1 else 1
            rates = _Interval(start=min(default_rates) / factor, end=max(default_rates) * factor)
        limits = rates if isinstance(rates, list) else [rates.start, rates.end]
        require(
            all(isinstance(rate, int | float) and rate > 0 for rate in limits),
            f"tuning.space.{rate_key} takes numbers above 0, not {limits}.",
        )
        if isinstance(rates, _Interval):
            rates = rates._replace(is_logarithmic=True)
            if not trial_count:
                step_count = round(log(rates.end / rates.start, _DEFAULT_RATE_STEP))
                rates = _divide_interval(rate_key, rates, max(step_count + 1, _MIN_POINT_COUNT))
        parsed = {rate_key: sorted(rates) if isinstance(rates, list) else rates} | parsed
        lists = [item for item in parsed.values() if isinstance(item, list)]
        point_count = _DEFAULT_POINT_COUNT
        if trial_count and (interval_count := len(parsed) - len(lists)):
            point_count = ceil((trial_count / prod(map(len, lists))) ** (1 / interval_count) - 1e-9)
            point_count = max(point_count, min(_MIN_POINT_COUNT, trial_count))
        values = {
            key: item if isinstance(item, list) else _divide_interval(key, item, point_count)
            for key, item in parsed.items()
        }
        grid_size = prod(map(len, values.values()))
        require(
            (trial_count or grid_size) <= min(grid_size, MAX_TRIAL_COUNT),
            f"tuning.space has {grid_size:,} combinations, and tuning.trial_count={trial_count}. "
            f"Set tuning.trial_count to at most {min(grid_size, MAX_TRIAL_COUNT):,}.",
        )
        return cls(values, trial_count or grid_size)

    @property
    def rate_key(self) -> str:
        """The key of the learning rate."""
        return next(iter(self.values))

    def list_trials(self) -> list[Trial]:
        """Return the whole grid, or a fixed sample that uses each value about equally often."""
        grid_size = prod(map(len, self.values.values()))
        if self.trial_count == grid_size:
            combinations = dict.fromkeys(product(*map(range, map(len, self.values.values()))))
        else:
            rng, combinations = np.random.default_rng(0), {}
            # A Latin hypercube, topped up if it repeats a combination.
            while len(combinations) < self.trial_count:
                columns = [
                    np.resize(rng.permutation(len(values)), self.trial_count)
                    for values in self.values.values()
                ]
                combinations |= dict.fromkeys(zip(*map(rng.permutation, columns), strict=True))
        return [
            {
                key: values[index]
                for (key, values), index in zip(self.values.items(), indices, strict=True)
            }
            for indices in sorted(list(combinations)[: self.trial_count])
        ]

    def extrapolate_rate(self, rate: float, direction: int) -> float:
        """Return the rate one grid step above `rate` if `direction` is 1, or below it if -1."""
        rates = self.values[self.rate_key]
        step = (rates[-1] / rates[0]) ** (1 / (len(rates) - 1)) if rates[1:] else _DEFAULT_RATE_STEP
        return _round_value(rate * step**direction)


def _parse_values(key: str, value: Any) -> list[Any] | _Interval:
    if isinstance(value, str):
        try:
            override = OverridesParser.create().parse_override(f"{key}={value}")
        except HydraException as error:
            raise UserError(
                f"tuning.space.{key}={value} is not a Hydra sweep. Write values as in 0.1,0.5, or "
                "a range as in 'interval(0.1,0.5)'."
            ) from error
        if override.is_interval_sweep():
            sweep: Any = override.value()
            return _Interval(sweep.start, sweep.end, "log" in sweep.tags)
        value = (
            list(override.sweep_iterator(lambda item: getattr(item, "text", item)))
            if override.is_sweep_override()
            else override.value()
        )
    values = value if isinstance(value, list) else [value]
    require(values, f"tuning.space.{key} lists no values.")
    return [item for index, item in enumerate(values) if item not in values[:index]]


def _divide_interval(key: str, interval: _Interval, point_count: int) -> list[float]:
    low, high, is_logarithmic = interval
    require(
        low <= high and (low > 0 or not is_logarithmic),
        f"The interval of tuning.space.{key} must ascend, and on a log scale start above 0. It is "
        f"{low:g} to {high:g}.",
    )
    points = (
        np.geomspace(low, high, point_count)
        if is_logarithmic
        else np.linspace(low, high, point_count)
    )
    return list(dict.fromkeys(map(_round_value, points)))


def _round_value(value: float) -> float:
    return float(f"{value:.2g}")
