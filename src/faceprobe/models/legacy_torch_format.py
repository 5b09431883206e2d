"""A reader for the state dict format of PyTorch before 1.6, which executes no code from the file.

MobileFaceNet's and VGGFace's weights were published in this format, and `torch.load` opens it only
with `weights_only=False`. A file is five pickles (a magic number, a version, a description of the
system, the state dict, and the keys of its storages), followed by each storage's length and values.
"""

import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faceprobe.models.pickled_metadata import METADATA_PLACEHOLDERS

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}


class UnsupportedGlobalError(pickle.UnpicklingError):
    """The pickle is valid, but refers to a class or function that a state dict does not need."""


class _TensorView(NamedTuple):
    """The offset, shape and strides of a tensor in a storage (flat buffer) not yet read."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDictUnpickler(pickle.Unpickler):
    """A restricted unpickler that rejects every class and function a state dict does not need.

    Each tensor is unpickled as a `_TensorView`, which gives only the location of its data. The
    dtype of each storage (flat data buffer) is added to `dtypes`, under the storage's key.
    """

    def __init__(self, file: BufferedReader, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file)
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _TensorView(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "_codecs", "encode":  # This is how the bytes of a NumPy scalar are pickled.
                return lambda text, _encoding: text
        if placeholder := METADATA_PLACEHOLDERS.get(f"{module}.{name}"):
            return placeholder
        raise UnsupportedGlobalError(f"{module}.{name} is not part of a state dict")

    def persistent_load(self, reference: Any) -> str:
        _kind, dtype, key, _device, _length, view_metadata = reference
        if view_metadata:
            raise ValueError("a storage that is a view of another is not supported")
        self.dtypes[key] = dtype
        return key


def read_legacy_file(path: Path) -> Any:
    """Return the possibly nested dict of CPU tensors in a file saved by PyTorch before 1.6."""
    dtypes: dict[str, torch.dtype] = {}
    with path.open("rb") as file:
        try:
            magic_number, _version, _system, content, keys = (
                _StateDictUnpickler(file, dtypes).load() for _ in range(5)
            )
        except UnsupportedGlobalError:
            raise
        except pickle.UnpicklingError as error:
            raise ValueError("the file does not start with five pickles") from error
        if magic_number != _MAGIC_NUMBER:
            raise ValueError("the file does not start with PyTorch's magic number")
        file_size = path.stat().st_size
        storages = {key: _read_storage(file, dtypes[key], file_size) for key in keys}
    return _resolve_views(content, storages)


def _resolve_views(value: Any, storages: dict[str, Tensor], max_depth: int = 2) -> Any:
    """Return `value` with a tensor for each `_TensorView`, in up to `max_depth` nested dicts."""
    if isinstance(value, _TensorView):
        # `as_strided` raises for a view that exceeds the bounds of its storage.
        return storages[value.storage_key].as_strided(value.shape, value.strides, value.offset)
    if isinstance(value, dict) and max_depth:
        return {key: _resolve_views(item, storages, max_depth - 1) for key, item in value.items()}
    return value


def _read_storage(file: BufferedReader, dtype: torch.dtype, file_size: int) -> Tensor:
    byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
    if file.tell() + byte_count > file_size:
        raise EOFError(f"a storage of {byte_count} bytes exceeds the file of {file_size} bytes")
    storage = torch.empty(byte_count, dtype=torch.uint8)
    file.readinto(storage.numpy().data)
    return storage.view(dtype)
