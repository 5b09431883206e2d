"""Caches a data set's images or features in GPU memory, for reuse by consecutive training jobs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from faceprobe.resources import count_free_gpu_bytes

_MAX_MEMORY_FRACTION = 0.25  # Of a GPU's free memory. The model and other jobs need the rest.
_UPLOAD_CHUNK_BYTES = 2**28

_uploaded: dict[tuple[str, torch.device], list[Tensor]] = {}


def upload_arrays(
    key: str, arrays: Sequence[np.ndarray], device: torch.device
) -> list[Tensor] | None:
    """Copy `arrays` to `device`, and cache the resulting tensors in place of any earlier ones.

    Args:
        key: A hash of the arrays' content. If `key` and `device` are the same as in the previous
            call, the cached tensors are returned without copying.
        arrays: The arrays to copy, which may be memory-mapped.
        device: The device to copy them to.

    Returns:
        One tensor for each array, or None if they would take more than 25% of a GPU's free memory.
    """
    if (key, device) not in _uploaded:
        clear_uploads()
        byte_count = sum(array.nbytes for array in arrays)
        if device.type == "cuda" and byte_count > _MAX_MEMORY_FRACTION * count_free_gpu_bytes(
            device
        ):
            return None
        _uploaded[key, device] = [_upload(array, device) for array in arrays]
    return _uploaded[key, device]


def clear_uploads() -> None:
    """Release the device tensors that `upload_arrays` has cached, so their memory can be freed."""
    _uploaded.clear()


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.tensor(array[:0]).new_empty(array.shape, device=device)
    step = max(1, _UPLOAD_CHUNK_BYTES // array[0].nbytes)
    for start in range(0, len(array), step):
        tensor[start : start + step] = torch.tensor(array[start : start + step])
    return tensor
