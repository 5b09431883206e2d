"""Keeps float32 training on a GPU at full precision, instead of TF32."""

from contextlib import ExitStack
from typing import Any

from faceprobe.models.hardware import disable_tf32
from faceprobe.training.callback_base import LowOverheadCallback


class FullFloat32(LowOverheadCallback):
    """A callback that turns TF32 off in each training process, as it is for feature extraction."""

    def __init__(self) -> None:
        self._contexts = ExitStack()

    def setup(self, *_: Any, **__: Any) -> None:
        self._contexts.enter_context(disable_tf32())

    def teardown(self, *_: Any, **__: Any) -> None:
        self._contexts.close()

    on_exception = teardown
