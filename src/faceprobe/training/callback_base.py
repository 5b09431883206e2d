"""The base class of faceprobe's own Lightning callbacks."""

from typing import Any

from pytorch_lightning import Callback

_PER_BATCH_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step"),
)


class LowOverheadCallback(Callback):
    """A callback whose per-batch training hooks are None, unless a subclass overrides them.

    Lightning skips a hook that is not callable. It wraps any other, even an empty one, in a
    profiler context, and for four callbacks that takes a tenth of a small network's step.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _PER_BATCH_HOOKS:
            if getattr(cls, name) is getattr(Callback, name):
                setattr(cls, name, None)
