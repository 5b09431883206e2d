"""Makes a network's initial weights reproducible, and records whether they were loaded."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_loaded_modules: WeakSet[nn.Module] = WeakSet()


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Save the global random states of Python and NumPy, and restore them when the block exits.

    Reseeding inside the `with` block then does not affect the caller's use of those two generators.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the global CPU generators of Python, NumPy and PyTorch, only for the `with` block."""
    with preserve_random_state(), torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002 - a user's constructor may draw from it
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def track_state_dict_loads() -> Iterator[None]:
    """Record which modules are created in the `with` block and then filled by `load_state_dict`.

    `has_loaded_state_dict` reads the record.
    """
    with ExitStack() as hooks:

        def add_load_hook(module: nn.Module, *_: Any) -> None:
            hooks.enter_context(module.register_load_state_dict_pre_hook(_record_load))

        hooks.enter_context(register_module_parameter_registration_hook(add_load_hook))
        yield


def _record_load(module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    # With `strict=False`, a state dict may have no key that belongs to the module.
    if any(prefix + name in state for name, _ in module.named_parameters(recurse=False)):
        _loaded_modules.add(module)


def has_loaded_state_dict(network: nn.Module) -> bool:
    """Return whether a submodule of `network` loaded a parameter under `track_state_dict_loads`."""
    return any(module in _loaded_modules for module in network.modules())


def compute_tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the names and bytes of `tensors`, which must be on the CPU."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(name.encode())
        hasher.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
