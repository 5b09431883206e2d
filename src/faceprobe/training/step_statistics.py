"""Tracks mean training loss, error rate and throughput without a GPU sync at every step."""

import time
from typing import Any

import torch
from pytorch_lightning.strategies import Strategy
from torch import Tensor

_NAMES = ("train_loss", "train_error")
_MAX_PENDING_STEPS = 1000


class RunningMeans:
    """Accumulates the mean training loss and classification error (in percent) since `reset`.

    Each batch's statistics stay on the device until they are needed, to avoid GPU synchronization.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discard the accumulated loss and error statistics, to start new means."""
        self._totals = torch.zeros(2, 2, dtype=torch.float64)  # (sum, image count) for each name.
        self._pending: list[tuple[Tensor, int]] = []

    def update(self, statistics: Tensor, image_count: int) -> None:
        """Record the statistics of a training batch of `image_count` images.

        `statistics` has the batch's mean loss and, optionally, its number of misclassified images.
        """
        self._pending.append((statistics, image_count))

    def flush_if_full(self) -> None:
        """Add the buffered batch statistics to the CPU totals, if 1000 or more are buffered.

        This limits memory use during a long epoch. The copy to the CPU synchronizes with the GPU.
        """
        if len(self._pending) >= _MAX_PENDING_STEPS:
            self._flush()

    def compute(self, strategy: Strategy) -> dict[str, Tensor]:
        """Return the means `train_loss` and `train_error` over the images of all processes.

        A metric without recorded values is omitted. `strategy` reduces across the processes.
        """
        totals = zip(_NAMES, self._reduce_totals(strategy), strict=True)
        return {name: total / count for name, (total, count) in totals if count}

    def state_dict(self, strategy: Strategy) -> list[dict[str, Tensor]]:
        """Return the accumulated sum and image count of the loss and the error, for a checkpoint.

        They are averaged, not summed, across processes, because every process restores them.
        """
        totals = self._reduce_totals(strategy)
        return [{"mean_value": total.clone(), "weight": count.clone()} for total, count in totals]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        """Restore the accumulated loss and error sums and image counts from a checkpoint."""
        self.reset()
        for index, item in enumerate(state):
            self._totals[index, 0], self._totals[index, 1] = item["mean_value"], item["weight"]

    def _reduce_totals(self, strategy: Strategy) -> Tensor:
        self._flush()
        if strategy.world_size == 1:  # type: ignore[attr-defined]
            return self._totals
        return strategy.reduce(self._totals.to(strategy.root_device, copy=True)).cpu()

    def _flush(self) -> None:
        if not self._pending:
            return
        values, totals = (
            iter(torch.cat([s for s, _ in self._pending]).tolist()),
            self._totals.numpy(),
        )
        for statistics, image_count in self._pending:
            totals[0] += next(values) * image_count, image_count
            if len(statistics) > 1:
                totals[1] += 100 * next(values), image_count
        self._pending.clear()


class ThroughputMeter:
    """Measures training images per second, including data loading time but not validation time."""

    def __init__(self) -> None:
        self._image_count, self._seconds, self._start_time = 0, 0.0, time.perf_counter()

    def restart(self) -> None:
        """Restart the step timer, to exclude the time since the last step, such as validation."""
        self._start_time = time.perf_counter()

    def update(self, image_count: int) -> None:
        """Add a just-finished training step's `image_count` and duration to the totals."""
        now = time.perf_counter()
        self._image_count += image_count
        self._seconds, self._start_time = self._seconds + now - self._start_time, now

    def pop_rate(self) -> float:
        """Return the images per second since the previous `pop_rate` call, and reset the totals."""
        rate = self._image_count / self._seconds
        self._image_count, self._seconds = 0, 0.0
        return rate
