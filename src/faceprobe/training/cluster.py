"""Configures Lightning for distributed training started by faceprobe, torchrun or SLURM's srun."""

import os
import signal
from collections.abc import Callable
from typing import Any

from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.strategies import Strategy

from faceprobe.errors import require
from faceprobe.resources import get_global_rank, get_world_size
from faceprobe.training.lightning_internals import SrunEnvironment


def configure_processes(
    arguments: dict[str, Any], plugins: list[Any], build_strategy: Callable[[Any], Strategy]
) -> dict[str, Any]:
    """Return the `Trainer` keyword `arguments`, extended with the settings for multiple processes.

    The result has `plugins`, plus a cluster environment plugin under SLURM, and, for several
    devices, the result of `build_strategy` for the requested strategy. Raises `UserError` if
    torchrun or srun started a number of processes other than `devices` times `num_nodes`.
    """
    devices, node_count = arguments.get("devices", "auto"), arguments.get("num_nodes", 1)
    device_count = len(devices) if isinstance(devices, list) else devices
    is_count_known = isinstance(device_count, int) and device_count >= 0
    require(
        get_world_size() == 1
        or not is_count_known
        or get_world_size() == device_count * node_count,
        f"torchrun or srun started {get_world_size()} processes, which does not match "
        f"trainer.devices={devices} and trainer.num_nodes={node_count}. Set trainer.devices to the "
        "number of processes per node, and trainer.num_nodes to the number of nodes.",
    )
    if device_count != 1 or node_count != 1:
        arguments = arguments | {"strategy": build_strategy(arguments.get("strategy", "auto"))}
    # Lightning's own detection would miss an interactive allocation.
    if "SLURM_NTASKS" in os.environ and not any(isinstance(p, ClusterEnvironment) for p in plugins):
        plugins = [*plugins, _select_slurm_environment()]
    return arguments | {"plugins": plugins}


def ignore_requeue_signal(worker_id: int) -> None:
    """Make a DataLoader worker ignore SIGUSR2, if the submitit launcher started this SLURM job.

    The signal announces the job's time limit, and only the main process should handle it. This
    function is a `worker_init_fn`, and does not use `worker_id`.
    """
    if "SUBMITIT_EXECUTOR" in os.environ:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def _select_slurm_environment() -> ClusterEnvironment:
    """Return the Lightning plugin that determines process ranks inside a SLURM allocation.

    SLURM's environment variables have the correct ranks only if srun started several processes.
    Otherwise the ranks come from torchrun, or from Lightning's own process launcher.
    """
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if get_global_rank() is None:
        return LightningEnvironment()
    return SrunEnvironment(auto_requeue=False)  # `runs.requeue` does that, for torchrun too.
