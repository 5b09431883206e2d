"""Constant, cosine, polynomial and step learning rate schedules, with optional linear warm-up."""

from collections.abc import Sequence
from math import cos, pi

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from faceprobe.errors import require


class ConstantSchedule(LRScheduler):
    """Increases the learning rate linearly during warm-up, and then keeps it constant.

    Subclasses override `compute_decay` to decrease the learning rate after warm-up.

    Args:
        optimizer: The optimizer whose learning rates are scheduled.
        total_steps: The number of scheduler steps in the training run.
        warmup: The fraction of `total_steps` over which the learning rate increases from zero.
    """

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup: float = 0.0) -> None:
        require(
            0 <= warmup < 1,
            "scheduler.warmup is the fraction of training steps used for learning rate warm-up, so "
            f"it must be at least 0 and below 1, not {warmup}.",
        )
        self.total_steps, self.warmup_steps = total_steps, round(warmup * total_steps)
        super().__init__(optimizer)

    def compute_decay(self, progress: float) -> float:
        """Return the factor by which the base learning rate is multiplied after warm-up.

        `progress` increases from 0 at the end of warm-up to 1 at the end of training.
        """
        return 1.0

    def get_lr(self) -> list[float]:  # type: ignore[override]
        step, warmup_steps = self.last_epoch, self.warmup_steps  # torch calls a step an epoch.
        if step < warmup_steps:
            factor = (step + 1) / warmup_steps
        else:
            progress = (step - warmup_steps) / max(1, self.total_steps - warmup_steps)
            factor = self.compute_decay(min(1.0, progress))
        return [factor * float(rate) for rate in self.base_lrs]


class CosineSchedule(ConstantSchedule):
    """Decreases the learning rate to zero by cosine annealing, after a linear warm-up."""

    def compute_decay(self, progress: float) -> float:
        return (1 + cos(pi * progress)) / 2


class PolynomialSchedule(ConstantSchedule):
    """Multiplies the base learning rate by `(1 - progress) ** power`, after a linear warm-up.

    `progress` increases from 0 at the end of warm-up to 1 at the end of training.
    """

    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup: float = 0.0, power: float = 1.0
    ) -> None:
        require(power > 0, f"scheduler.power must be above 0, not {power}.")
        self.power = power
        super().__init__(optimizer, total_steps, warmup)

    def compute_decay(self, progress: float) -> float:
        return (1 - progress) ** self.power


class StepSchedule(ConstantSchedule):
    """Multiplies the learning rate by `gamma` at each of `milestones`, after a linear warm-up.

    A milestone is a fraction of the steps after warm-up: 0.5 is halfway through those steps.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: float = 0.0,
        milestones: Sequence[float] = (0.5, 0.75),
        gamma: float = 0.1,
    ) -> None:
        require(
            isinstance(milestones, Sequence) and all(0 < value < 1 for value in milestones),
            "scheduler.milestones must be a list of fractions of the training steps, each above 0 "
            f"and below 1, such as [0.5,0.75], not {milestones}.",
        )
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, total_steps, warmup)

    def compute_decay(self, progress: float) -> float:
        return self.gamma ** sum(progress >= milestone for milestone in self.milestones)
