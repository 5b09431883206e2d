"""Reads model weights from files without executing any code in those files."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from yaml import YAMLError

from faceprobe.errors import UserError, require
from faceprobe.models.legacy_torch_format import read_legacy_file
from faceprobe.models.pickled_metadata import METADATA_PLACEHOLDERS
from faceprobe.storage.digests import is_intact_zip

METADATA_KEY = "faceprobe"  # The entry of a faceprobe checkpoint that describes its model.
_PARSER_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RuntimeError,
    EOFError,
    SafetensorError,
    YAMLError,
)
# The entries in which training scripts store a network's state dict, in order of preference.
_STATE_DICT_KEYS = (
    *("state_dict", "state_dict_backbone", "model_state_dict", "model_state", "model", "backbone"),
    *("net", "network", "module", "state_dict_ema", "model_ema"),
)


@contextmanager
def translate_read_errors(path: Path, expected: str) -> Iterator[None]:
    """Convert an exception from reading a missing, corrupt or unsupported file to a `UserError`.

    Args:
        path: The file that the `with` block reads.
        expected: The expected content, such as "a state dict", for the error message.
    """
    require(path.is_file(), f"There is no file at {path}.")
    try:
        yield
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} contains more than tensors and plain Python data (numbers, strings, lists and "
            "dicts). It was not loaded, because unpickling other objects could execute code."
        ) from error
    except _PARSER_ERRORS as error:
        raise UserError(f"{path} is damaged, or is not {expected}.") from error


def load_torch_file(path: Path) -> Any:
    """Verify the checksums of the `torch.save` archive at `path`, and load it onto the CPU."""
    if not is_intact_zip(path):
        raise ValueError("the file is not a zip archive, or a checksum does not match")
    return torch.load(path, map_location="cpu", weights_only=True)


def read_state_dict(path: Path, expected: str = "a state dict") -> dict[str, Tensor]:
    """Return the tensors of the network in a safetensors or `torch.save` file, by their keys.

    In a training script's checkpoint, they are those of an entry such as `state_dict`, unless the
    top level has at least as many tensors.

    Args:
        path: The file to read. PyTorch's zip and legacy formats are both supported.
        expected: The expected content, such as "IResNet weights", for the error message.
    """
    with translate_read_errors(path, expected):
        content = _read_content(path)
        require(
            METADATA_KEY not in content,
            f"{path} is a faceprobe checkpoint, which also records its activations, preprocessing "
            f"and training images. Pass it as checkpoint={path}, not as backbone.weights.",
        )
        entries = (content.get(key) for key in _STATE_DICT_KEYS)
        entry = next((entry for entry in entries if isinstance(entry, Mapping)), content)
        if len(_select_tensors(content)) < max(len(_select_tensors(entry)), 1):
            content = entry
        state = _select_tensors(content)
    require(
        state,
        f"{path} is not {expected}: it has no tensors at its top level or under a key such as "
        f"state_dict. Its keys are {list(content)[:5]}.",
    )
    return state


def _select_tensors(content: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}


def _read_content(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return read_legacy_file(path)
    with torch.serialization.safe_globals([(cls, n) for n, cls in METADATA_PLACEHOLDERS.items()]):
        return load_torch_file(path)
