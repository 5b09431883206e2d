"""Iterables of training and validation batches, read from device memory or loaded on the CPU."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from faceprobe.data.batches import Augmentation, FaceBatches, PackedBatches
from faceprobe.data.sampling import BatchKey
from faceprobe.training.cluster import ignore_requeue_signal
from faceprobe.training.step import Inputs

type Batch = tuple[Inputs, Tensor, Tensor]  # Inputs, labels, and indices into the data set.
type KeyPlanner = Callable[[], Sequence[BatchKey]]


class BatchSource(ABC):
    """An iterable over one epoch's (inputs, labels, indices) batches, which can resume mid-epoch.

    Args:
        plan_keys: Returns a `BatchKey`, which lists the sample indices, for each batch of the next
            epoch. The number of batches and their sizes must be the same for every epoch.

    Attributes:
        batch_size: The number of images that this process loads for the epoch's first batch.
    """

    def __init__(self, plan_keys: KeyPlanner) -> None:
        keys = plan_keys()
        self.batch_size = len(keys[0].indices)
        self._plan_keys, self._batch_count = plan_keys, len(keys)
        self._position: tuple[int, int] = (0, 0)  # The epoch and the index of the current batch.
        self._resume_position: tuple[int, int] | None = None

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[Batch]:
        # As a generator, this plans at the first batch, when Lightning has restored its progress.
        keys, resumed, self._resume_position = self._plan_keys(), self._resume_position, None
        epoch = keys[0].epoch
        start = resumed[1] if resumed and resumed[0] == epoch else 0
        for index, batch in enumerate(self.load_batches(keys[start:]), start):
            self._position = epoch, index
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Return the (epoch, batch index) of the most recently yielded batch, for a checkpoint.

        A mid-epoch checkpoint is saved before that batch is trained on, so training resumes at it.
        """
        return {"position": self._position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iteration start at the batch index that `state_dict` recorded.

        If the next iteration is for a different epoch than the recorded one, it starts at batch 0.
        """
        self._position = self._resume_position = state_dict["position"]

    @abstractmethod
    def load_batches(self, keys: Sequence[BatchKey]) -> Iterator[Batch]:
        """Yield (inputs, labels, indices) for each of `keys`; a key lists one batch's samples."""


class DeviceBatchSource(BatchSource):
    """Builds batches by indexing a data set that is already in the training device's memory.

    Only the sample indices and the horizontal flip masks are copied to the device, once per epoch.

    Args:
        plan_keys: Returns a `BatchKey` (the sample indices) for each batch of the next epoch.
        inputs: (N, size, size, 3) uint8 images, or a list of (N, ...) precomputed outputs of the
            backbone's frozen layers.
        labels: (N,) class labels, on the same device as `inputs`.
        flips: An augmentation whose only transform is a random horizontal flip. None disables
            flipping.
    """

    def __init__(
        self,
        plan_keys: KeyPlanner,
        inputs: Tensor | list[Tensor],
        labels: Tensor,
        flips: Augmentation | None = None,
    ) -> None:
        super().__init__(plan_keys)
        self._inputs, self._labels, self._flips = inputs, labels, flips

    def load_batches(self, keys: Sequence[BatchKey]) -> Iterator[Batch]:
        sizes, device = [len(key.indices) for key in keys], self._labels.device

        def upload(arrays: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(device, non_blocking=True)

        order = upload([key.indices for key in keys])
        masks = self._flips and upload(list(map(self._flips.draw_flips, keys))).split(sizes)
        batches = zip(order.split(sizes), self._labels[order].split(sizes), strict=True)
        for position, (indices, labels) in enumerate(batches):
            if not isinstance(self._inputs, Tensor):
                yield [item.index_select(0, indices) for item in self._inputs], labels, indices
                continue
            images = self._inputs.index_select(0, indices)
            if masks:
                images = torch.where(masks[position].view(-1, 1, 1, 1), images.flip(2), images)
            yield images, labels, indices


class HostBatchSource(BatchSource):
    """Loads each batch on the CPU.

    Persistent DataLoader workers are used only if each image must be decoded or augmented
    separately. Otherwise the main process slices the batches from arrays.

    Args:
        plan_keys: Returns a `BatchKey` (the sample indices) for each batch of the next epoch.
        batches: A PyTorch dataset that returns a whole batch when indexed with a `BatchKey`.
        worker_count: The number of DataLoader worker processes, if workers are used.
        pin_memory: Whether to return page-locked tensors, for asynchronous copies to a GPU.
    """

    def __init__(
        self,
        plan_keys: KeyPlanner,
        batches: FaceBatches | PackedBatches,
        worker_count: int,
        pin_memory: bool,
    ) -> None:
        super().__init__(plan_keys)
        self._batches, self._keys = batches, list[BatchKey]()
        # Slicing a batch from an array takes less time than receiving it from a worker.
        worker_count = worker_count if batches.needs_workers else 0
        self._loader = None
        if worker_count or pin_memory:
            self._loader = DataLoader(
                batches,
                batch_size=None,
                sampler=self._keys,
                num_workers=worker_count,
                persistent_workers=worker_count > 0,
                worker_init_fn=ignore_requeue_signal,
                # Inside a joblib worker, only forked loaders start.
                multiprocessing_context="fork"
                if worker_count and sys.platform == "linux"
                else None,
                pin_memory=pin_memory,
                generator=torch.Generator(),  # Leaves the global generator, for dropout, unchanged.
            )

    def load_batches(self, keys: Sequence[BatchKey]) -> Iterator[Batch]:
        if self._loader is None:
            return (_convert_to_tensors(*self._batches[key]) for key in keys)
        self._keys[:] = keys
        return iter(self._loader)


def _convert_to_tensors(inputs: Any, labels: Any, indices: Any) -> Batch:
    is_list = isinstance(inputs, list)
    inputs = list(map(torch.as_tensor, inputs)) if is_list else torch.as_tensor(inputs)
    return inputs, torch.as_tensor(labels), torch.as_tensor(indices)


class EmptyBatchSource(BatchSource):
    """A placeholder validation loader that yields one empty batch, for an empty validation set.

    Lightning skips validation if there are no batches, but the callbacks that evaluate benchmarks
    must still run.
    """

    def __init__(self) -> None:
        super().__init__(lambda: [BatchKey(np.empty(0, int), np.empty(0, int), 0)])

    def load_batches(self, keys: Sequence[BatchKey]) -> Iterator[Batch]:
        yield torch.empty(0), torch.empty(0), torch.empty(0)
