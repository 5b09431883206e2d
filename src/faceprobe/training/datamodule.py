"""LightningDataModules that provide the training and validation batches of a face data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch import Tensor

from faceprobe.data.batches import Augmentation, FaceBatches, PackedBatches, load_resized_inputs
from faceprobe.data.faces import FaceDataset
from faceprobe.data.image_dataset import ImageDataset
from faceprobe.data.sampling import BatchKey, SamplerConfig, compute_epoch_order, shard_batches
from faceprobe.data.splits import Split
from faceprobe.errors import require
from faceprobe.inference.descriptors import Descriptor
from faceprobe.inference.embedder import InferenceConfig
from faceprobe.inference.extraction import extract_features
from faceprobe.matching.groups import draw_one_per_group
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.digests import compute_digest
from faceprobe.training.batch_sources import (
    BatchSource,
    DeviceBatchSource,
    EmptyBatchSource,
    HostBatchSource,
    KeyPlanner,
)
from faceprobe.training.device_cache import upload_arrays
from faceprobe.training.lightning_internals import get_next_epoch_index

# The batch sizes for validation and head fitting. The first two are minimums.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE, _SMALL_FEATURE_BATCH_SIZE = 32, 64, 256
_MAX_SMALL_FEATURE_SIZE = 2**15


@dataclass(frozen=True)
class LoaderConfig:
    """Settings for sampling, augmenting and loading batches during training.

    Attributes:
        batch_size: The total size of a training batch, summed over all processes.
        sampler: Determines the order of the training images in each epoch.
        transforms: The albumentations transforms that augment the training images.
        worker_count: The number of DataLoader workers. They are used only if each image must be
            decoded or augmented separately.
        seed: The random seed for the image order and the augmentation.
        min_identities: The number of identities that the loss needs in each process's batch.
        needs_images: Whether training batches must contain images. If false, they may contain
            precomputed outputs of the backbone's frozen layers instead.
        preload: Whether to keep the whole data set in the training device's memory if it fits.
    """

    batch_size: int
    sampler: SamplerConfig
    transforms: Sequence[Any]
    worker_count: int
    seed: int
    min_identities: int = 1
    needs_images: bool = False
    preload: bool = False


class SplitDataModule(LightningDataModule):
    """The base data module, which batches a train/validation split and shards it across processes.

    Args:
        faces: The data set.
        split: The indices of the training images, the validation images, and the images of held-out
            identities, which are excluded from training.
        config: The batch size, sampler, augmentation and data loader settings.
        backbone: The network to train, which determines the image size and whether batch norm
            requires two images per process.

    Attributes:
        identities: The identity name for each of the head's output classes.
        labels: (N,) the class index of each image.
        subsets: Maps the name of each validation loader (`val`, and optionally `held_out`) to the
            indices of its images.
    """

    def __init__(
        self, faces: ImageDataset, split: Split, config: LoaderConfig, backbone: Backbone
    ) -> None:
        super().__init__()
        self.faces, self.split, self.config, self.image_size = faces, split, config, backbone.size
        self.min_shard_size = 2 if backbone.trains_batch_norm and backbone.batch_norms else 1
        self.subsets = {"val": split.val}
        trained_labels = np.unique(faces.labels[split.train])
        self.identities = [faces.identities[label] for label in trained_labels]
        # The trained identities take the head's classes, and the others follow.
        other_labels = np.setdiff1d(np.arange(len(faces.identities)), trained_labels)
        self.labels = np.argsort(np.concatenate([trained_labels, other_labels]))[faces.labels]
        if np.bincount(self.labels[split.held_out]).max(initial=0) >= 2:
            self.subsets["held_out"] = split.held_out
        self._sources: dict[str, BatchSource] = {}  # Cached, so that their workers persist.

    def build_source(self, name: str, plan_keys: KeyPlanner) -> BatchSource:
        """Build the iterable of batches for one data loader. Subclasses must implement this.

        Args:
            name: `train`, `head` (unaugmented training images for fitting the classifier head), or
                the name of a validation subset (`val` or `held_out`).
            plan_keys: Returns a `BatchKey` (the sample indices) for each batch of the next epoch.
        """
        raise NotImplementedError

    def get_inference_batch_size(self) -> int:
        """Return the batch size for validation and head fitting, which compute no gradients."""
        minimum = _GPU_BATCH_SIZE if self.device.type == "cuda" else _CPU_BATCH_SIZE
        return max(minimum, self.config.batch_size)

    @property
    def device(self) -> torch.device:
        """The device that this process trains on."""
        return self.attached_trainer.strategy.root_device

    @property
    def attached_trainer(self) -> Trainer:
        """The Lightning `Trainer` that uses this data module. Only valid once `fit` has started."""
        assert self.trainer is not None
        return self.trainer

    def setup(self, stage: str) -> None:
        config, world_size = self.config, self.attached_trainer.world_size
        require(
            self.min_shard_size == 1 or config.batch_size >= self.min_shard_size * world_size,
            "Training batch norm layers requires at least 2 images per device, but "
            f"batch_size={config.batch_size} is divided among {world_size} device(s). Raise "
            f"batch_size to {self.min_shard_size * world_size} or more, or set "
            "backbone.batch_norm=frozen.",
        )
        min_size = config.min_identities * (config.sampler.images_per_person or 1) * world_size
        require(
            config.min_identities == 1 or config.batch_size >= min_size,
            f"The head's loss requires at least {config.min_identities} identities in each "
            f"device's batch, but batch_size={config.batch_size} is too small for that with "
            f"{config.sampler.images_per_person or 1} image(s) per identity and {world_size} "
            f"device(s). Raise batch_size to {min_size} or more.",
        )

    def teardown(self, stage: str) -> None:
        self._sources.clear()

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # Lightning's recursive transfer costs a tenth of a small step, even with nothing to move.
        if isinstance(batch, tuple) and batch[1].device == device:
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        return self.train_dataloader().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.train_dataloader().load_state_dict(state_dict)

    def train_dataloader(self) -> BatchSource:
        if "train" not in self._sources:
            self._sources["train"] = self.build_source("train", self._plan_training_keys)
        return self._sources["train"]

    def val_dataloader(self) -> list[BatchSource]:
        return [self._get_ordered_source(*subset) for subset in self.subsets.items()]

    def head_dataloader(self) -> BatchSource:
        """Return a loader of the training images without shuffling or augmentation.

        It provides the images whose embeddings are used to fit a classifier head in closed form.
        """
        return self._get_ordered_source("head", self._draw_training_indices(0))

    def build_augmentation(self, name: str) -> Augmentation | None:
        """Return the image augmentation for the data loader called `name`.

        Returns None unless `name` is `train` and augmentation transforms are configured.
        """
        config = self.config
        is_augmented = name == "train" and config.transforms
        return Augmentation(config.transforms, config.seed) if is_augmented else None

    def build_host_source(
        self, plan_keys: KeyPlanner, batches: FaceBatches | PackedBatches
    ) -> BatchSource:
        """Return an iterable that loads `batches` on the CPU, in the order given by `plan_keys`.

        The batches use pinned memory when training on a GPU.
        """
        pin_memory = self.device.type == "cuda"
        return HostBatchSource(plan_keys, batches, self.config.worker_count, pin_memory)

    def _get_ordered_source(self, name: str, indices: np.ndarray) -> BatchSource:
        if not len(indices):
            return EmptyBatchSource()
        if name not in self._sources:
            keys = self._shard_keys(indices, 0, self.get_inference_batch_size())
            self._sources[name] = self.build_source(name, partial(list, keys))
        return self._sources[name]

    def _draw_training_indices(self, epoch: int) -> np.ndarray:
        """Return the training images of `epoch`: one from each group of similar images."""
        seed = self.config.seed, epoch
        return draw_one_per_group(self.faces.similarity_groups, self.split.train, seed)

    def _plan_training_keys(self) -> list[BatchKey]:
        epoch, config = get_next_epoch_index(self.attached_trainer), self.config
        indices = self._draw_training_indices(epoch)
        order = compute_epoch_order(indices, self.labels, config.sampler, config.seed, epoch)
        if config.sampler.drop_last and len(order) > config.batch_size:
            order = order[: len(order) - len(order) % config.batch_size]
        return self._shard_keys(order, epoch, config.batch_size, config.sampler.images_per_person)

    def _shard_keys(
        self, order: np.ndarray, epoch: int, batch_size: int, chunk_size: int | None = None
    ) -> list[BatchKey]:
        rank, world_size = self.attached_trainer.global_rank, self.attached_trainer.world_size
        return shard_batches(
            order, epoch, batch_size, rank, world_size, self.min_shard_size, chunk_size or 1
        )


class PackedDataModule(SplitDataModule):
    """A data module for a packed data set or a union of data sets, decoded batch by batch.

    It caches neither resized images nor features.
    """

    def build_source(self, name: str, plan_keys: KeyPlanner) -> BatchSource:
        augmentation = self.build_augmentation(name)
        batches = PackedBatches(self.faces, self.labels, self.image_size, augmentation)
        return self.build_host_source(plan_keys, batches)


class FaceDataModule(SplitDataModule):
    """A data module for cropped face images, which it caches on disk and optionally on the GPU.

    If the backbone's first layers are frozen, their outputs are precomputed and replace the images,
    except in training batches that are augmented or whose loss needs images.

    Args:
        faces: The data set.
        split: The indices of the training images, the validation images, and the images of held-out
            identities, which are excluded from training.
        config: The batch size, sampler, augmentation and data loader settings.
        backbone: The network to train.
        model: The architecture and weights that `backbone` was built from. It is used to compute
            the frozen layers' outputs, and its hash is part of their cache key.
    """

    faces: FaceDataset

    def __init__(
        self,
        faces: FaceDataset,
        split: Split,
        config: LoaderConfig,
        backbone: Backbone,
        model: ModelSpec,
    ) -> None:
        super().__init__(faces, split, config, backbone)
        # The first layer only normalizes, so its output is not worth caching.
        self._last_frozen_layer = backbone.frozen_layers[-1] if backbone.frozen_layers[1:] else None
        if layer := self._last_frozen_layer:
            self._frozen_model = model.truncate_after(layer)
            self._feature_shape = backbone.compute_output_shape(layer)
        self._needs_mirror = backbone.mirrored
        self._features: list[np.ndarray] = []  # Of the images, then of their mirror images.
        self._images: np.ndarray | None = None
        self._device_tensors: list[Tensor] | None = None  # Labels, features, then images.

    def setup(self, stage: str) -> None:
        super().setup(stage)
        content = [self.faces.crops_fingerprint, self.labels.tolist(), self.image_size]
        if layer := self._last_frozen_layer:
            precision = "bfloat16" if "bf16" in self.attached_trainer.precision else "float32"
            self._features = self._extract_frozen_outputs(layer, precision)
            content += [self._frozen_model.fingerprint, layer, precision, len(self._features)]
        if self._trains_on_images:
            self._images = load_resized_inputs(self.faces, self.image_size)
        images = [] if self._images is None else [self._images]
        if self.config.preload and (self._features or images):
            key = compute_digest(content, len(images))
            arrays = [self.labels, *self._features, *images]
            self._device_tensors = upload_arrays(key, arrays, self.device)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._device_tensors = None

    def get_inference_batch_size(self) -> int:
        is_small = self._features and prod(self._feature_shape) <= _MAX_SMALL_FEATURE_SIZE
        return _SMALL_FEATURE_BATCH_SIZE if is_small else super().get_inference_batch_size()

    def build_source(self, name: str, plan_keys: KeyPlanner) -> BatchSource:
        augmentation = self.build_augmentation(name)
        features = self._features if name in self.subsets else self._features[:1]
        if name == "train" and self._trains_on_images:
            features = []
        batches = FaceBatches(
            self.faces, self.labels, self.image_size, self._images, augmentation, features
        )
        if self._device_tensors is None or batches.needs_workers:
            return self.build_host_source(plan_keys, batches)
        labels, *tensors = self._device_tensors
        inputs = tensors[: len(features)] or tensors[-1]
        return DeviceBatchSource(plan_keys, inputs, labels, augmentation)

    @property
    def _trains_on_images(self) -> bool:
        return bool(self.config.transforms or self.config.needs_images or not self._features)

    def _extract_frozen_outputs(self, layer: str, precision: str) -> list[np.ndarray]:
        config = InferenceConfig(precision, str(self.device))
        descriptors = [Descriptor("frozen", layer, scaling="none")]
        views = [self.faces, *[replace(self.faces, is_mirrored=True)] * self._needs_mirror]
        return [
            features.reshape(-1, *self._feature_shape)
            for faces in views
            for features in extract_features(faces, self._frozen_model, descriptors, config)
        ]
