"""The order of the training images, and its division into batches for each process.

The order depends only on the seed and the epoch. A run is therefore reproducible with any number
of workers, and resumes exactly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np

from faceprobe.errors import require, require_choice
from faceprobe.field_traits import Trait


class BatchKey(NamedTuple):
    """Specifies which B samples one training process loads for one batch.

    Attributes:
        indices: (B,) the samples' indices in the data set.
        epoch_positions: (B,) each sample's position in the epoch's shuffled sequence of samples.
        epoch: The epoch's index.
    """

    indices: np.ndarray
    epoch_positions: np.ndarray
    epoch: int


@dataclass(frozen=True)
class SamplerConfig:
    """The `sampler` settings, which determine the order of the training images in each epoch.

    Attributes:
        name: `shuffle` permutes the images. `balanced` samples all identities equally often.
        images_per_person: For `balanced`, the number of consecutive images drawn from one identity.
            It must be None for `shuffle`.
        drop_last: Whether to skip the last batch of an epoch if it is incomplete, unless it is the
            only one. None means False.
    """

    name: str = "shuffle"
    images_per_person: int | None = None
    drop_last: Annotated[bool | None, Trait.UNHASHED_IF_NULL] = None

    def __post_init__(self) -> None:
        require_choice("sampler", self.name, ("shuffle", "balanced"))
        count = self.images_per_person
        if self.name == "balanced":
            require((count or 0) >= 1, f"sampler.images_per_person must be 1 or more, not {count}.")
        else:
            require(
                count is None,
                f"sampler.images_per_person={count} needs sampler=balanced, but the sampler is "
                f"{self.name}. Set sampler=balanced, or remove sampler.images_per_person.",
            )


def compute_epoch_order(
    indices: np.ndarray, labels: np.ndarray, config: SamplerConfig, seed: int, epoch: int
) -> np.ndarray:
    """Return the (N,) sample indices of one epoch, in training order.

    Args:
        indices: (N,) the training samples' indices in the data set.
        labels: The identity label of every image in the data set.
        config: `shuffle` permutes `indices`. `balanced` cycles through the identities in random
            order, and draws `images_per_person` images of each.
        seed: The random seed, which together with `epoch` determines the order.
        epoch: The epoch's index.
    """
    generator = np.random.default_rng([seed, epoch])
    if not config.images_per_person:
        return generator.permutation(indices)

    def iter_shuffled_cycles(items: np.ndarray) -> Iterator[Any]:
        while True:
            yield from generator.permutation(items)

    sorted_indices = indices[np.argsort(labels[indices], kind="stable")]
    boundaries = np.flatnonzero(np.diff(labels[sorted_indices])) + 1
    image_iterators = list(map(iter_shuffled_cycles, np.split(sorted_indices, boundaries)))
    identity_iterator = iter_shuffled_cycles(np.arange(len(image_iterators)))
    order: list[int] = []
    while len(order) < len(indices):
        image_iterator = image_iterators[next(identity_iterator)]
        order += [next(image_iterator) for _ in range(config.images_per_person)]
    return np.array(order[: len(indices)])


def shard_batches(
    order: np.ndarray,
    epoch: int,
    batch_size: int,
    rank: int,
    world_size: int,
    min_shard_size: int = 1,
    chunk_size: int = 1,
) -> list[BatchKey]:
    """Split an epoch into batches, and return the samples of each batch that process `rank` loads.

    If a batch has too few samples to give this process one, the process loads a duplicate of the
    batch's last sample, so that all processes run the same number of steps.

    Args:
        order: The epoch's sample indices, in order.
        epoch: The epoch's index.
        batch_size: The number of samples in a batch, over all processes.
        rank: This process's index.
        world_size: The number of processes.
        min_shard_size: A last batch that would give a process fewer samples is merged into the
            previous batch. Batch norm needs 2.
        chunk_size: The number of consecutive samples that go to one process, which keeps an
            identity's images in a balanced batch together.
    """
    starts = list(range(0, len(order), batch_size))
    can_merge = min_shard_size > 1 and len(starts) > 1
    if can_merge and len(order) - starts[-1] < min_shard_size * world_size:
        starts.pop()
    min_chunked_batch_size = max(chunk_size, min_shard_size) * world_size
    keys = []
    for start, end in pairwise([*starts, len(order)]):
        positions = np.arange(start, end)
        if world_size > 1:
            step = chunk_size if len(positions) >= min_chunked_batch_size else 1
            shard = positions[(positions - start) // step % world_size == rank]
            positions = shard if len(shard) else positions[-1:]
        keys.append(BatchKey(order[positions], positions, epoch))
    return keys
