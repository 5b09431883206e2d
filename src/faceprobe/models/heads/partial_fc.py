"""Partial FC (An et al. 2022): class centers that are sharded over processes, and sampled.

In shapes, B is this process's batch size, G the batch size over all processes, K the number of
centers that this process samples, and D the embedding dimension.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

_EXCLUDED_LOGIT = -1e4  # Finite, so that a process with no negative has no NaN gradient.
_TILE_SHAPE = 1024, 16_384  # Validation images by centers: 64 MB of logits.


class Sample(NamedTuple):
    """The centers of one step: their (K,) sorted `indices` in the shard, and a (K, D) leaf copy."""

    indices: Tensor
    rows: Tensor


class Similarities(NamedTuple):
    """How each of B embeddings compares with the sampled centers of all processes.

    Attributes:
        target_cosines: (B, 1), the cosine to the center of its own class.
        negative_logits: (B, 1), the log-sum-exp of its logits for the other classes.
        is_misclassified: (B,), whether another class is nearer than its own.
    """

    target_cosines: Tensor
    negative_logits: Tensor
    is_misclassified: Tensor


class CenterShard:
    """This process's consecutive block of class centers. Every process must call each method.

    Args:
        centers: The (C, D) centers of all classes.
        sample_rate: The fraction of its centers that a process uses in a step.
        device: The device that holds the shard.

    Attributes:
        centers: This process's centers. The first `C % world_size` processes have one more.
        samples: The samples that were drawn since the list was last cleared.
    """

    def __init__(self, centers: Tensor, sample_rate: float, device: torch.device) -> None:
        is_distributed = dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.world_size = dist.get_world_size() if is_distributed else 1
        self.sizes = [len(block) for block in centers.tensor_split(self.world_size)]
        self.start, self.sample_rate = sum(self.sizes[: self.rank]), sample_rate
        self.centers = self.select_rows(centers.detach()).to(device, copy=self.world_size > 1)
        self.samples: list[Sample] = []

    def select_rows(self, table: Tensor) -> Tensor:
        """Return this process's rows of `table`, which has a row for each class."""
        return table.split(self.sizes)[self.rank]

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Return the concatenated `rows` of all processes on rank 0, and no rows on the others."""
        if self.world_size == 1:
            return rows
        if self.rank:
            dist.send(rows, 0)
            return rows[:0].cpu()
        table = torch.empty(sum(self.sizes), *rows.shape[1:], dtype=rows.dtype)
        for rank, block in enumerate(table.split(self.sizes)):  # A device has room for one shard.
            received = rows.new_empty(block.shape) if rank else rows
            if rank:
                dist.recv(received, rank)
            block.copy_(received)
        return table

    def find_local_labels(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions of the `labels` that this shard owns, and their indices in it."""
        indices = labels - self.start
        positions = ((indices >= 0) & (indices < len(self.centers))).nonzero()[:, 0]
        return positions, indices[positions]

    def compare_batch(self, embeddings: Tensor, labels: Tensor, scale: float) -> Similarities:
        """Sample centers for a training batch, and compare the batch with them.

        The gradient of a loss that each process computes from its own result reaches `embeddings`
        as it would with all centers in one process. The sample's gradient is their sum.

        Args:
            embeddings: This process's (B, D) embeddings.
            labels: Their (B,) class indices.
            scale: The factor that turns cosines into logits.
        """
        batch_sizes = self._stack(labels.new_tensor(len(labels))).tolist()
        offset, total = sum(batch_sizes[: self.rank]), sum(batch_sizes)
        positions, indices = self.find_local_labels(self._concatenate(labels, offset, total))
        self.samples.append(sample := self._draw_sample(indices))
        targets = positions, torch.searchsorted(sample.indices, indices)
        with torch.autocast(embeddings.device.type, enabled=False):
            unit_embeddings = self._concatenate(F.normalize(embeddings.float()), offset, total)
            logits = _ScaledCosines.apply(scale * unit_embeddings, sample.rows)
            target_logits = logits.new_zeros(total).index_put((positions,), logits[targets])
            negatives = logits.index_put(targets, logits.new_tensor(_EXCLUDED_LOGIT))
            statistics = target_logits, negatives.logsumexp(1), negatives.detach().amax(1)
            stacked = self._stack(torch.stack(statistics))[..., offset : offset + len(labels)]
            target_logits = stacked[:, 0].sum(0)
            return Similarities(
                (target_logits / scale)[:, None],
                stacked[:, 1].logsumexp(0)[:, None],
                stacked[:, 2].amax(0) > target_logits,
            )

    @torch.no_grad()
    def classify(self, embeddings: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Return each embedding's nearest class among all, and its cross-entropy, as (N,) tensors.

        Args:
            embeddings: (N, D) embeddings, which must be the same in all processes.
            labels: Their (N,) class indices.
            scale: The factor that turns cosines into logits.
        """
        queries = scale * F.normalize(embeddings.float())
        positions, indices = self.find_local_labels(labels)
        target_logits = queries.new_zeros(len(labels))
        target_logits[positions] = (queries[positions] * F.normalize(self.centers[indices])).sum(1)
        maxima, nearest, log_sums = [], [], []
        for index, centers in enumerate(self.centers.split(_TILE_SHAPE[1])):
            unit_centers = F.normalize(centers)
            tiles = (block @ unit_centers.T for block in queries.split(_TILE_SHAPE[0]))
            columns = zip(*((*tile.max(1), tile.logsumexp(1)) for tile in tiles), strict=True)
            maximum, column, log_sum = map(torch.cat, columns)
            maxima.append(maximum)
            nearest.append(column + self.start + index * _TILE_SHAPE[1])
            log_sums.append(log_sum)
        maximum, predicted = _select_maxima(torch.stack(maxima), torch.stack(nearest))
        log_sum = self._stack(torch.stack(log_sums).logsumexp(0)).logsumexp(0)
        _, predicted = _select_maxima(self._stack(maximum), self._stack(predicted))
        return predicted, log_sum - self._sum(target_logits)

    def _draw_sample(self, positive_indices: Tensor) -> Sample:
        """Return the centers at `positive_indices`, and random others up to the sample rate."""
        priorities = torch.rand(len(self.centers), device=self.centers.device)
        priorities[positive_indices] = 2
        count = max(int(self.sample_rate * len(priorities)), len(positive_indices.unique()), 1)
        indices = priorities.topk(count, sorted=False).indices.sort().values
        return Sample(indices, self.centers.index_select(0, indices).requires_grad_())

    def _sum(self, tensor: Tensor) -> Tensor:
        return _SumOverProcesses.apply(tensor) if self.world_size > 1 else tensor

    def _concatenate(self, tensor: Tensor, offset: int, total: int) -> Tensor:
        """Return the `total` rows of all processes, in which `tensor` starts at `offset`."""
        padding = (0, 0) * (tensor.ndim - 1) + (offset, total - offset - len(tensor))
        return self._sum(F.pad(tensor, padding))

    def _stack(self, tensor: Tensor) -> Tensor:
        return self._concatenate(tensor[None], self.rank, self.world_size)


def _select_maxima(values: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    maximum, rows = values.max(0)
    return maximum, classes.gather(0, rows[None])[0]


class _SumOverProcesses(torch.autograd.Function):
    """An all-reduce that passes each process the gradients of all processes' losses."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.apply(gradient)


class _ScaledCosines(torch.autograd.Function):
    """`x @ normalize(centers).T`, with only one (K, D) temporary in the backward pass.

    Unlike `compute_scaled_cosines`, it has no second derivative, and its output is read-only.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, centers: Tensor) -> Tensor:
        inverse_norms = centers.norm(dim=1).clamp_min(1e-12).reciprocal()
        logits = (x @ centers.T).mul_(inverse_norms)
        ctx.save_for_backward(x, centers, inverse_norms, logits)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, centers, inverse_norms, logits = ctx.saved_tensors
        gradient = gradient * inverse_norms
        radial = (gradient * logits).sum(0) * inverse_norms
        return gradient @ centers, (centers * -radial[:, None]).addmm_(gradient.T, x)
