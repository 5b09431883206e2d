"""Lets any optimizer update only the class centers that Partial FC has sampled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from faceprobe.errors import require
from faceprobe.models.heads.base import Head
from faceprobe.models.heads.margin import MarginHead
from faceprobe.models.heads.partial_fc import CenterShard
from faceprobe.torch_internals import exclude_from_ddp
from faceprobe.training.callback_base import LowOverheadCallback


class SampledUpdates(LowOverheadCallback):
    """A callback that shards the centers of a margin head, and updates the sampled ones.

    For one optimizer step, the parameter `head.centres` and its optimizer state hold the sampled
    rows. At all other times they are empty, and the shard holds the values. It must precede any
    callback that reads the model's parameters.

    Args:
        head: The head, which `uses_partial_fc`.
    """

    def __init__(self, head: Head) -> None:
        assert isinstance(head, MarginHead)
        self._head = head
        self._indices: Tensor | None = None
        self._is_loaded = False
        self._state: dict[str, Tensor] = {}  # Such as the momentum, with a row for each center.

    @property
    def _shard(self) -> CenterShard:
        assert self._head.shard
        return self._head.shard

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._head.shard_centers(trainer.strategy.root_device)
        exclude_from_ddp(pl_module, ["head.centres"])
        others = (p for p in pl_module.parameters() if p is not self._head.centres)
        require(
            trainer.world_size == 1 or any(parameter.requires_grad for parameter in others),
            "With head.sample_rate on several devices, part of the backbone must be trained.",
        )

    def on_after_backward(self, *_: Any) -> None:
        self.collect_gradients()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self.load_rows(optimizer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._is_loaded:
            self.store_rows(trainer.optimizers[0])

    def collect_gradients(self) -> None:
        """Make the parameter the sampled rows, with their gradient. Call it after each backward."""
        parameter, shard = self._head.centres, self._shard
        parts = [
            (s.indices, s.rows.detach(), s.rows.grad)
            for s in shard.samples
            if s.rows.grad is not None
        ]
        shard.samples.clear()
        if shard.world_size > 1:  # DDP averages the other gradients over the processes.
            for _, _, gradient in parts:
                gradient /= shard.world_size
        if self._indices is not None and parameter.grad is not None:  # Gradients accumulate.
            parts.append((self._indices, parameter.data, parameter.grad))
        if not parts:
            return
        indices, rows, gradient = parts[0]
        if parts[1:]:
            indices, positions = torch.cat([part[0] for part in parts]).unique(return_inverse=True)
            rows = shard.centers.index_select(0, indices)
            gradient = torch.zeros_like(rows).index_add_(
                0, positions, torch.cat([part[2] for part in parts])
            )
        self._indices = indices
        _assign_rows(parameter, rows, gradient)

    def load_rows(self, optimizer: Optimizer) -> None:
        """Give `optimizer` the state of the sampled rows. Call it before the step."""
        self._is_loaded = self._indices is not None
        if self._indices is not None:
            for name, table in self._state.items():
                optimizer.state[self._head.centres][name] = table.index_select(0, self._indices)

    def store_rows(self, optimizer: Optimizer) -> None:
        """Move the sampled rows and their state from `optimizer` to the shard, after the step."""
        parameter, centers = self._head.centres, self._shard.centers
        assert self._indices is not None
        centers.index_copy_(0, self._indices, parameter.data)
        state = optimizer.state[parameter]
        for name in [
            name for name in state if getattr(state[name], "shape", None) == parameter.shape
        ]:
            if name not in self._state:
                self._state[name] = torch.zeros_like(centers)
            self._state[name].index_copy_(0, self._indices, state.pop(name))
        self._indices, self._is_loaded = None, False
        _assign_rows(parameter, centers.new_empty(0, centers.shape[1]), None)

    def state_dict(self) -> dict[str, Any]:
        return {name: self._shard.gather_rows(table) for name, table in self._state.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shard = self._shard
        self._state = {
            name: shard.select_rows(table).to(shard.centers.device, copy=shard.world_size > 1)
            for name, table in state_dict.items()
        }


@contextmanager
def hide_sharded_gradient(head: Head) -> Iterator[None]:
    """Remove the gradient of sharded centers in the `with` block, so that clipping skips it.

    Otherwise each process would clip the backbone's gradient by a different factor.
    """
    if not head.is_sharded:
        yield
        return
    centers = head.get_parameter("centres")
    gradient, centers.grad = centers.grad, None
    yield
    centers.grad = gradient


def _assign_rows(parameter: nn.Parameter, rows: Tensor, gradient: Tensor | None) -> None:
    parameter.grad = None
    parameter.data = rows
    parameter.grad = gradient
