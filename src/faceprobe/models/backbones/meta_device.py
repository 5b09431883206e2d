"""Builds modules on PyTorch's meta device, where tensors have shapes but no values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class _SkipInitialization(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == nn.init.__name__:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


@contextmanager
def use_meta_device() -> Iterator[None]:
    """Create the tensors of the `with` block on the meta device, and skip their initialization.

    Initializing a meta tensor has no effect, but makes PyTorch import SymPy, which takes 0.3 s.
    """
    with torch.device("meta"), _SkipInitialization():
        yield
