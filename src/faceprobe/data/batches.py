"""Loading and augmentation of training batches on the CPU.

An image's augmentation depends only on the seed, the epoch, and the image's index and position in
the epoch, so it is reproducible with any number of data loader workers.
"""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from math import prod
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from faceprobe.data.faces import FaceDataset
from faceprobe.data.image_dataset import ImageDataset
from faceprobe.data.images import to_network_input
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.sampling import BatchKey
from faceprobe.errors import require
from faceprobe.progress import track_progress
from faceprobe.torch_internals import allocate_shared_bytes

_MAX_CACHE_FRACTION = 0.25  # Of the cache's limit, for one data set's resized inputs.


def import_albumentations() -> Any:
    """Import albumentations without its update check, which would contact pypi.org."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    return import_module("albumentations")


class Augmentation:
    """Applies albumentations `transforms` to batches, reproducibly for a given `seed`.

    The random state is derived for each image and epoch, because the seeding built into
    albumentations would repeat the same random values in every epoch.

    Attributes:
        is_flip_only: Whether the only transform is a horizontal flip. If so, it is applied to a
            whole batch in one call instead of image by image.
    """

    def __init__(self, transforms: Sequence[Any], seed: int) -> None:
        albumentations = import_albumentations()
        self._pipeline, self._seed = albumentations.Compose(list(transforms)), seed
        self.is_flip_only = list(map(type, transforms)) == [albumentations.HorizontalFlip]
        self._epoch, self._flip_mask = -1, np.empty(0, bool)

    def __call__(self, images: np.ndarray, key: BatchKey) -> None:
        """Augment the (B, size, size, 3) uint8 `images` in place.

        `key` has the epoch and the sample indices of the batch, which seed the random transforms.
        """
        if not self.is_flip_only:
            samples = zip(images, key.indices.tolist(), key.epoch_positions.tolist(), strict=True)
            for image, index, position in samples:
                image[:] = self._transform_image(image, [self._seed, index, key.epoch, position])
        elif (is_flipped := self.draw_flips(key)).any():
            stacked = images[is_flipped].reshape(-1, *images.shape[2:])  # One image, one call.
            images[is_flipped] = cv2.flip(stacked, 1).reshape(-1, *images.shape[1:])

    def draw_flips(self, key: BatchKey) -> np.ndarray:
        """Return a (B,) bool mask of the images to flip horizontally in the batch `key`.

        Each value depends only on the seed, the epoch and the image's position in the epoch, and
        not on the batch size.
        """
        if key.epoch != self._epoch or key.epoch_positions[-1] >= len(self._flip_mask):
            generator = np.random.default_rng([self._seed, key.epoch, 1])
            uniform = generator.random(2 * key.epoch_positions[-1] + 1024)
            self._epoch, self._flip_mask = key.epoch, uniform < self._pipeline[0].p
        return self._flip_mask[key.epoch_positions]

    def _transform_image(self, image: np.ndarray, entropy: list[int]) -> np.ndarray:
        generator = np.random.default_rng(entropy)
        self._pipeline.set_random_state(generator, random.Random(int(generator.integers(2**63))))
        result = self._pipeline(image=image)["image"]
        require(
            result.shape == image.shape and result.dtype == np.uint8,
            f"An augmentation must keep the image's shape {image.shape} and its uint8 values, but "
            f"the transforms in the augment setting returned {result.dtype} of shape "
            f"{result.shape}. Remove any transform that resizes or normalizes from augment: the "
            "backbone normalizes its input itself.",
        )
        return result


def load_resized_inputs(faces: FaceDataset, size: int) -> np.ndarray | None:
    """Return all N crops of `faces`, resized, as a memory-mapped (N, size, size, 3) uint8 array.

    The array is stored in the disk cache. Returns None if it would take more than a quarter of the
    cache's size limit.
    """
    cache, shape = faces.crop_cache.cache, (len(faces), size * size * 3)
    if prod(shape) > _MAX_CACHE_FRACTION * cache.limit_gb * 1e9:
        return None
    key = cache.make_key(faces.crops_fingerprint, "inputs", size)
    with cache.lock(key):
        if (matrix := cache.map_matrix(key, len(faces), np.uint8)) is None:
            file_digests = {sample.file_digest for sample in faces.samples}
            cache.record_sources(faces.crops_fingerprint, file_digests)
            with cache.create_matrix(key, shape, np.uint8) as matrix:
                images = map_in_threads(lambda i: faces.load_input(i, size), range(len(faces)))
                for index, image in enumerate(track_progress(images, "Resizing faces", len(faces))):
                    matrix[index] = image.ravel()
    return np.asarray(matrix).reshape(len(faces), size, size, 3)


@dataclass
class FaceBatches(Dataset[tuple[Any, np.ndarray, np.ndarray]]):
    """A PyTorch dataset of whole batches of the face crops in a `FaceDataset`.

    Indexing it with a `BatchKey`, which lists a batch's samples, returns (inputs, labels, indices).

    Attributes:
        faces: The N images.
        labels: (N,) the class label of each image.
        image_size: The height and width of the network's input, in pixels.
        resized_inputs: All images, already resized, as (N, size, size, 3) uint8. If None, each
            batch's crops are loaded and resized on demand.
        augmentation: Applied to the images of each batch. None disables augmentation.
        cached_features: Precomputed (N, ...) float32 outputs of the backbone's frozen layers: one
            array for the images, and optionally one for their horizontal flips. If not empty, a
            batch's inputs are its rows of each array instead of (B, size, size, 3) uint8 images.
    """

    faces: FaceDataset
    labels: np.ndarray
    image_size: int
    resized_inputs: np.ndarray | None = None
    augmentation: Augmentation | None = None
    cached_features: Sequence[np.ndarray] = ()

    @property
    def needs_workers(self) -> bool:
        """Whether batches are slow enough to build that data loader worker processes are needed.

        This is true if each image has to be loaded or augmented separately.
        """
        if self.augmentation and not self.augmentation.is_flip_only:
            return True
        return self.resized_inputs is None and not self.cached_features

    def __getitem__(self, key: BatchKey) -> tuple[Any, np.ndarray, np.ndarray]:
        indices, labels = key.indices, self.labels[key.indices]
        if self.cached_features:
            return [features[indices] for features in self.cached_features], labels, indices
        if self.resized_inputs is None:
            images = np.stack([self.faces.load_input(index, self.image_size) for index in indices])
        else:
            images = self.resized_inputs[indices]
        if self.augmentation:
            self.augmentation(images, key)
        return images, labels, indices


@dataclass
class PackedBatches(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """A PyTorch dataset of whole batches, decoded on demand from RecordIO or a similar source.

    Indexing it with a `BatchKey`, which lists a batch's samples, returns the (B, size, size, 3)
    uint8 images, their (B,) labels and their (B,) indices in the data set.

    Attributes:
        faces: The N images.
        labels: (N,) the class label of each image.
        image_size: The height and width of the network's input, in pixels.
        augmentation: Applied to the images of each batch. None disables augmentation.
    """

    faces: ImageDataset
    labels: np.ndarray
    image_size: int
    augmentation: Augmentation | None = None
    needs_workers = True

    def __getitem__(self, key: BatchKey) -> tuple[Tensor, Tensor, Tensor]:
        shape = len(key.indices), self.image_size, self.image_size, 3
        # A worker decodes straight into the memory that it shares with the main process.
        is_worker = get_worker_info() is not None
        images = (
            allocate_shared_bytes(prod(shape))
            if is_worker
            else torch.empty(prod(shape), dtype=torch.uint8)
        )
        images = images.view(shape)
        for image, index in zip(images.numpy(), key.indices.tolist(), strict=True):
            image[:] = to_network_input(self.faces.load_crop(index), self.image_size)
        # As views of one tensor, the labels and the indices leave a worker in one transfer.
        labels, indices = torch.from_numpy(np.stack([self.labels[key.indices], key.indices]))
        if self.augmentation:
            self.augmentation(images.numpy(), key)
        return images, labels, indices
