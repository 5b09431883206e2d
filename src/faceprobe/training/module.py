"""`FaceModule`, the LightningModule that trains and validates a face recognition model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from faceprobe.errors import require
from faceprobe.inference.descriptors import EMBEDDING, Descriptor
from faceprobe.inference.network import DescriptorNetwork
from faceprobe.matching.groups import compute_group_mean
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.checkpoints import METADATA_KEY, CheckpointMetadata, read_checkpoint
from faceprobe.models.components import StrPath, open_catalog
from faceprobe.models.heads.base import Head, build_head
from faceprobe.storage.cache import Cache
from faceprobe.storage.directories import get_default_directory
from faceprobe.training.batch_sources import Batch
from faceprobe.training.head_fitting import fit_head, require_finite
from faceprobe.training.lightning_internals import (
    count_completed_batches,
    is_logged_step,
    log_scalars,
    schedule_validation_now,
)
from faceprobe.training.optimization import OptimizationConfig
from faceprobe.training.progress import is_last_batch, is_last_epoch, is_stopping_early
from faceprobe.training.sampled_updates import hide_sharded_gradient
from faceprobe.training.seeding import RESEED_INTERVAL, seed_generators
from faceprobe.training.step import Inputs, StepRunner
from faceprobe.training.step_statistics import RunningMeans, ThroughputMeter
from faceprobe.training.validation_outcomes import OutcomeAccumulator


@dataclass(frozen=True)
class TrainingConfig:
    """The settings that a `FaceModule` needs for training, but not for inference.

    Attributes:
        optimization: The optimizer and learning rate scheduler settings.
        seed: The random seed for dropout and for any other random numbers in the loss.
        is_head_initialized: Whether to skip the initial `Head.fit`, which computes the head's
            weights from the training embeddings before the first step.
        should_compile: Whether to compile the training step with `torch.compile`.
        similarity_groups: The data set's (N,) index that is equal for similar images, or None. Such
            a group has the weight of one image in `val_error` and `val_loss`.
    """

    optimization: OptimizationConfig
    seed: int = 0
    is_head_initialized: bool = False
    should_compile: bool = False
    similarity_groups: np.ndarray | None = None


class FaceModule(LightningModule):
    """A backbone and a head that map (B, size, size, 3) uint8 RGB faces to (B, classes) logits.

    To customize training, subclass it and override `compute_loss`. The subclass's constructor takes
    its own options and passes the remaining keyword arguments to `super().__init__`. Parameters
    that the subclass adds are trained and saved. An added submodule whose parameters are all frozen
    stays in evaluation mode, and is not saved in checkpoints.

    Args:
        backbone: Maps the face images to (B, features) embeddings.
        head: Maps the embeddings to logits, and defines the default loss.
        metadata: The description of the model and its training data that is saved in checkpoints.
        training_config: The optimizer, seed and compilation settings. None for inference only.

    Attributes:
        identities: The identity name for each class index.
        final_epoch: The number of epochs trained, if it is set after the last one; otherwise None.
        validation_outcomes: The per-image results of the latest validation, as (N,) tensors: `row`
            (the index in the data set), `predicted` (the class index), `val_error` (100 if
            misclassified, otherwise 0) and `val_loss` (the cross-entropy).
    """

    def __init__(
        self,
        backbone: Backbone,
        head: Head,
        metadata: CheckpointMetadata,
        training_config: TrainingConfig | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.identities = backbone, head, metadata.identities
        self.metadata, self.training_config = metadata, training_config
        self.validation_outcomes: dict[str, Tensor] = {}
        self.final_epoch: float | None = None
        self._outcome_accumulator = OutcomeAccumulator()
        self._step_runner, self._running_means = StepRunner(), RunningMeans()
        self._throughput = ThroughputMeter()
        self._head_fit_step = 0 if training_config and training_config.is_head_initialized else None
        self._finite_flags: list[Tensor] = []

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: StrPath,
        map_location: Any = None,
        *,
        weights_only: bool = True,
        config_dir: StrPath | Sequence[StrPath] = (),
        weights: str | None = None,
    ) -> FaceModule:
        """Load a checkpoint's backbone and head into a base-class `FaceModule` in evaluation mode.

        Unlike Lightning's implementation, this does not import a class just because the checkpoint
        names it, so a subclass that was used for training is not restored.

        Args:
            checkpoint_path: A `.ckpt` file, or a directory that contains one finished training job.
            map_location: The device to move the module to. Default: the CPU.
            weights_only: Must be true, because unrestricted unpickling can execute code.
            config_dir: The directory or directories with the YAML files of any custom backbone,
                activation or head that the checkpoint uses.
            weights: The path of the pretrained weights file that supplies the frozen layers. It is
                needed only if that file has moved since training.
        """
        require(
            weights_only,
            "load_from_checkpoint does not support weights_only=False, which would let a "
            "checkpoint file execute code. Remove the weights_only argument.",
        )
        catalog = open_catalog(config_dir)
        checkpoint = read_checkpoint(Path(checkpoint_path).expanduser(), catalog)
        metadata, cache = checkpoint.metadata, Cache(get_default_directory("cache"))
        model = metadata.model.relocate_weights(weights, get_default_directory("models"), cache)
        backbone, class_count = model.build(), len(metadata.identities)
        head = build_head(checkpoint.load_head_spec(catalog), backbone.feature_count, class_count)
        head.load_state_dict(checkpoint.head_state)
        return FaceModule(backbone, head, metadata).to(map_location or "cpu").eval()

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar training loss of a batch. Override this to customize training.

        Args:
            images: (B, size, size, 3) uint8 RGB face images, already augmented.
            labels: (B,) int64 class indices.
        """
        return self.head.training_loss(self.features(images), labels)

    def features(self, inputs: Inputs) -> Tensor:
        """Run the backbone, and return the (B, features) unnormalized embeddings for the head.

        `inputs` is either (B, size, size, 3) uint8 images, or a list whose first tensor is the
        precomputed output of the backbone's frozen layers, which are then skipped.
        """
        if isinstance(inputs, Tensor):
            return self.backbone(inputs)
        trained_stages = self.backbone.list_stages()[len(self.backbone.frozen_layers) :]
        return self.backbone.run_stages(inputs[0], trained_stages).flatten(1)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.head(self.features(inputs))

    def embeddings(self, images: Tensor) -> Tensor:
        """Return (B, features) L2-normalized embeddings of (B, size, size, 3) uint8 RGB `images`.

        These are the vectors that evaluation commands such as `faceprobe retrieve` compare.
        """
        return self._descriptor_network(images)[1]

    def list_frozen_submodules(self) -> dict[str, nn.Module]:
        """Return, by name, the child modules added by a subclass whose parameters are all frozen.

        An example is a teacher network for distillation. The backbone and the head are excluded.
        """
        return {
            name: child
            for name, child in self.named_children()
            if child not in (self.backbone, self.head)
            and {parameter.requires_grad for parameter in child.parameters()} == {False}
        }

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for child in self.list_frozen_submodules().values():
            child.eval()
        return self

    def refit_head(self) -> None:
        """Recompute the head's weights from the current backbone's training embeddings.

        Does nothing unless `head.fits` is `every_epoch`, as it is for the RBF head.
        """
        if self.head.fits == "every_epoch":
            fit_head(self)

    def configure_optimizers(self) -> Any:
        assert self.training_config, (
            "This FaceModule has no training_config, so it supports only inference. To fine-tune "
            "a checkpoint, run `faceprobe train checkpoint=FILE`."
        )
        replaced_sites = list(self.metadata.model.activations)
        return self.training_config.optimization.configure(self, replaced_sites)

    def configure_gradient_clipping(self, *arguments: Any, **options: Any) -> None:
        with hide_sharded_gradient(self.head):
            super().configure_gradient_clipping(*arguments, **options)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        # Lightning steps a plateau scheduler after the epoch's checkpoint, so a resumed run would
        # miss that step. `on_validation_end` takes it instead.
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def on_train_start(self) -> None:
        assert self.training_config
        batch_size = self.trainer.train_dataloader.batch_size  # type: ignore[union-attr]
        self._step_runner = StepRunner(self.training_config.should_compile, batch_size)
        if not self.global_step:
            self._fit_head_if_due()
        self._throughput.restart()

    def on_train_epoch_start(self) -> None:
        self._running_means.reset()
        self._throughput.restart()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx % RESEED_INTERVAL == 0 and self.training_config:
            position = self.current_epoch, self.global_rank, batch_idx
            seed_generators([self.training_config.seed, *position], self.device)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        (inputs, labels, _), trainer = batch, self.trainer
        accumulates_gradients = trainer.accumulate_grad_batches > 1
        loss, statistics = self._step_runner(self, inputs, labels, accumulates_gradients)
        self._running_means.update(statistics, len(labels))
        if is_logged_step(trainer):  # Only these steps wait for the device.
            self._running_means.flush_if_full()
            log_scalars(trainer, {"train_loss_step": loss.detach().cpu()}, prog_bar=True)
            learning_rate = trainer.optimizers[0].param_groups[0]["lr"]
            log_scalars(trainer, {"epoch": self.count_epochs(batch_idx), "lr": learning_rate})
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        self._throughput.update(len(batch[1]) * trainer.world_size)
        if is_logged_step(trainer):
            log_scalars(trainer, {"images_per_second": self._throughput.pop_rate()})
        if is_last_batch(trainer, batch_idx):
            self._fit_head_if_due()
            if is_last_epoch(trainer):  # The results must be those of the final model.
                schedule_validation_now(trainer)

    def on_validation_start(self) -> None:
        if self.trainer.sanity_checking:
            self._fit_head_if_due()

    def validation_step(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        inputs, labels, indices = batch
        if not len(labels):  # With `split.train=all`, only the callbacks have something to score.
            return {}
        if isinstance(inputs, Tensor):
            features, embeddings = self._descriptor_network(inputs)
        else:
            skipped_count = len(self.backbone.frozen_layers)
            features, embeddings = self._descriptor_network(
                *inputs, skipped_stage_count=skipped_count
            )
        self._finite_flags.append(features.isfinite().all())
        if dataloader_idx == 0:  # Held-out identities have no class.
            self._outcome_accumulator.update(self.head, features, labels, indices)
        return {"features": embeddings.nan_to_num(0, 0, 0), "labels": labels, "indices": indices}

    def collect_validation_outcomes(self) -> None:
        """Update `validation_outcomes` with the batches since the last call, if there are any.

        It gathers from all processes, so each must call it.
        """
        outcomes = self._outcome_accumulator.pop_outcomes(self.head)
        self.validation_outcomes = outcomes or self.validation_outcomes

    def on_validation_epoch_end(self) -> None:
        scores = self._running_means.compute(self.trainer.strategy)
        self._running_means.reset()
        self.collect_validation_outcomes()
        if outcomes := self.validation_outcomes:
            groups = self.training_config.similarity_groups if self.training_config else None
            for name in ("val_error", "val_loss"):
                mean = compute_group_mean(groups, outcomes["row"], outcomes[name])
                scores[name] = torch.tensor(mean, dtype=torch.float64)
        finite_flags, self._finite_flags = self._finite_flags, []
        require_finite(all(finite_flags) and all(score.isfinite() for score in scores.values()))
        log_scalars(self.trainer, scores, prog_bar=True)
        log_scalars(self.trainer, {"epoch": self.count_epochs()})  # Lightning's own counts from 0.

    def on_validation_end(self) -> None:
        scheduler, scores = self.lr_schedulers(), self.trainer.callback_metrics
        if isinstance(scheduler, ReduceLROnPlateau) and not self.trainer.sanity_checking:
            monitor = self.training_config and self.training_config.optimization.monitor
            require(
                monitor in scores,
                f"scheduler.monitor must name a logged metric ({', '.join(scores)}), "
                f"not {monitor}.",
            )
            scheduler.step(scores[str(monitor)])
        self._throughput.restart()

    def count_epochs(self, batch_index: int | None = None) -> float:
        """Return the training progress in fractional epochs, such as 2.5.

        With `batch_index`, count the current epoch's batches up to and including that one. If it is
        None, count the batches that are already completed.
        """
        trainer = self.trainer
        if trainer.sanity_checking:
            return 0.0
        if self.final_epoch is not None:
            return self.final_epoch
        if batch_index is None and trainer.is_last_batch:  # Even if a callback alters the count.
            return self.current_epoch + 1.0
        batch_count = count_completed_batches(trainer) if batch_index is None else batch_index + 1
        return self.current_epoch + batch_count / trainer.num_training_batches

    def build_checkpoint_entries(
        self, stage: str, state_dict: Mapping[str, Tensor] | None = None
    ) -> dict[str, Any]:
        """Return the `state_dict` and metadata entries of a checkpoint.

        The state dict omits frozen backbone tensors that can be reloaded from the pretrained
        weights file, and the frozen submodules that a subclass adds.

        Args:
            stage: A label for the metadata that identifies the checkpoint within its training run:
                "last", "best" or "step N".
            state_dict: The weights to store. Default: the module's current weights.
        """
        entry = self._metadata_entry
        training = entry["training"] and entry["training"] | {"stage": stage}
        frozen_prefixes = tuple(f"{name}." for name in self.list_frozen_submodules())
        stored = {
            key: tensor
            for key, tensor in (state_dict or self.state_dict()).items()
            if key not in self._pretrained_keys and not key.startswith(frozen_prefixes)
        }
        return {"state_dict": stored, METADATA_KEY: entry | {"training": training}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        epochs = self.count_epochs()
        is_last = epochs in (trainer.max_epochs, self.final_epoch) or is_stopping_early(
            trainer, epochs
        )
        stage = "last" if is_last else f"step {self.global_step}"
        checkpoint.update(self.build_checkpoint_entries(stage, checkpoint["state_dict"]))
        checkpoint["running_means"] = self._running_means.state_dict(trainer.strategy)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.state_dict() | checkpoint["state_dict"]
        self._running_means.load_state_dict(checkpoint.get("running_means", []))
        self._head_fit_step = checkpoint.get("global_step", 0)

    @cached_property
    def _metadata_entry(self) -> dict[str, Any]:
        return self.metadata.to_entry()

    @cached_property
    def _pretrained_keys(self) -> set[str]:
        """The state dict keys of frozen backbone tensors that equal the pretrained weights.

        Checkpoints omit these tensors, because they can be reloaded from the weights file.
        """
        return {f"backbone.{key}" for key in self.metadata.model.find_unchanged_keys(self.backbone)}

    @cached_property
    def _descriptor_network(self) -> DescriptorNetwork:
        """A backbone wrapper that returns both the raw and the L2-normalized embeddings.

        Validation passes the raw ones to the head, and scores retrieval on the normalized ones.
        """
        embedding = Descriptor(EMBEDDING, mirror=self.backbone.mirrored)
        return DescriptorNetwork(self.backbone, [Descriptor("raw", scaling="none"), embedding])

    def _fit_head_if_due(self) -> None:
        is_first = self._head_fit_step is None
        is_outdated = self._head_fit_step != self.global_step
        if {"never": False, "once": is_first, "every_epoch": is_outdated}[self.head.fits]:
            fit_head(self)
            self._head_fit_step = self.global_step
