"""The CPU cores and GPU memory available to this process, and its rank in a distributed job."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process should use.

    This is `OMP_NUM_THREADS` if it is set, except for torchrun's default value of 1. Otherwise, it
    is the available cores divided by the number of distributed processes on this machine.
    """
    thread_count = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets 1 by default, whatever the number of cores.
    is_torchrun_default = thread_count == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    if thread_count.isdigit() and int(thread_count) and not is_torchrun_default:
        return int(thread_count)
    return max(1, (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def count_free_gpu_bytes(device: torch.device) -> int:
    """Return the memory that new tensors can use on `device`, including PyTorch's unused cache."""
    from torch import cuda  # Commands without a network do not import torch.

    cached_bytes = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return cuda.mem_get_info(device)[0] + cached_bytes


def get_global_rank() -> int | None:
    """Return this process's rank, or None unless torchrun or SLURM started several processes."""
    return _get_rank_and_world_size()[0] if get_world_size() > 1 else None


def get_world_size() -> int:
    """Return the number of processes that torchrun or SLURM started for this job, or 1."""
    return _get_rank_and_world_size()[1]


def _get_rank_and_world_size() -> tuple[int, int]:
    for rank_key, size_key in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if int(os.environ.get(size_key, 1)) > 1 and rank_key in os.environ:
            return int(os.environ[rank_key]), int(os.environ[size_key])
    return 0, 1
