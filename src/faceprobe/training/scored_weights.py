"""Makes a job's checkpoints hold the weights that it scored, whatever its callbacks do.

A callback can swap weights in for a validation, or change them after the last one, as Lightning's
`WeightAveraging` and `StochasticWeightAveraging` do. A job without custom callbacks or a custom
module needs none of this.
"""

from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn

from faceprobe.errors import require
from faceprobe.models.backbones.base import Backbone
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.checkpointing import CheckpointPolicy, TimedCheckpoint, copy_tensors
from faceprobe.training.history import History
from faceprobe.training.lightning_internals import run_validation
from faceprobe.training.module import FaceModule
from faceprobe.training.progress import is_last_epoch

_MAX_RELATIVE_ERROR = 1e-3  # Far above float32 rounding, which differs between memory layouts.


def validate_callback(name: str, callback: Callback, module: FaceModule) -> None:
    """Raise `UserError` if `callback` is a weight average that would corrupt `module`.

    Args:
        name: The callback's key under the `callbacks` setting.
        callback: The callback to check.
        module: The model that it would be applied to.
    """
    require(
        not (isinstance(callback, WeightAveraging) and module.head.fits == "every_epoch"),
        f"callbacks.{name} would average a head that is fitted in closed form at every epoch. Use "
        "callbacks=ema, which refits the head to the averaged backbone.",
    )
    if isinstance(callback, StochasticWeightAveraging):
        require(
            all(norm.training for norm in module.train().backbone.batch_norms),
            f"callbacks.{name} would reset the statistics of frozen batch norm layers. Set "
            "backbone.batch_norm=train without backbone.freeze_until, or use callbacks=ema.",
        )


class WeightSnapshot(LowOverheadCallback):
    """A callback that copies the weights of each validation. It must precede all other callbacks.

    Attributes:
        state: The state dict entries that a checkpoint stores, as of the latest validation.
    """

    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}
        self._keys: list[str] = []
        self._probe_embeddings = torch.empty(0)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, FaceModule)
        self._keys = list(pl_module.build_checkpoint_entries("last")["state_dict"])

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        backbone = pl_module.backbone
        for name in backbone.frozen_module_names:
            require(
                not any(p.requires_grad for p in backbone.get_module(name).parameters(False)),
                f"A callback or the module unfroze the layer {name}, which backbone.freeze_until "
                "excludes from training. Remove backbone.freeze_until, and freeze it there too.",
            )
        self.state = {}  # Frees the previous copy first.
        self.state = copy_tensors(self._read_tensors(pl_module), pl_module.device)
        self._probe_embeddings = _embed_probe_images(backbone, pl_module.device)

    def is_current(self, module: LightningModule) -> bool:
        """Return whether `module` has the same weights as at the latest validation."""
        return bool(self.state) and all(
            torch.equal(tensor, self.state[key].to(tensor.device))
            for key, tensor in self._read_tensors(module).items()
        )

    def verify_rebuilt_backbone(self, module: FaceModule) -> None:
        """Raise `UserError` unless `state` reproduces the validated backbone of `module`.

        It is loaded into a new backbone, as it would be from a checkpoint.
        """
        if not self.state:
            return
        rebuilt = nn.ModuleDict({"backbone": (backbone := module.metadata.model.build())})
        rebuilt.to(module.device).load_state_dict(self.state, strict=False)
        error = _embed_probe_images(backbone, module.device).dist(self._probe_embeddings)
        require(
            error <= _MAX_RELATIVE_ERROR * self._probe_embeddings.norm(),
            "A checkpoint would not reproduce this job's scores: a callback or the module changed "
            "the backbone's structure, hooks or frozen weights, which are not saved. Make that "
            "change in the backbone's own class or in the activation setting.",
        )

    def _read_tensors(self, module: LightningModule) -> dict[str, Tensor]:
        # Pruning or a parametrization renames a tensor, and keeps its value as an attribute.
        state = module.state_dict()
        return {
            key: state[key] if key in state else attrgetter(key)(module).detach()
            for key in self._keys
        }


class ScoredCheckpoint(TimedCheckpoint):
    """A `TimedCheckpoint` whose `best.ckpt` and final `last.ckpt` hold the validated weights.

    If the weights change after the last validation, it validates them again, and those scores
    replace the last epoch's. It raises `UserError` if the saved weights would not reproduce the
    validated embeddings.

    Args:
        directory: The directory to write the checkpoints to.
        history: Provides the metrics of all validations so far, to determine which is the best.
        policy: The save interval, and the metric that selects `best.ckpt`.

    Attributes:
        snapshot: The callback that copies the validated weights. Add it before all other callbacks.
    """

    def __init__(self, directory: Path, history: History, policy: CheckpointPolicy) -> None:
        super().__init__(directory, history, policy)
        self.snapshot = WeightSnapshot()
        self._previous_best: dict[str, Any] | None = None
        self._trained_epochs, self._is_verified = 0.0, False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        if not (self._is_verified or trainer.sanity_checking):  # Fail early if possible.
            self.snapshot.verify_rebuilt_backbone(pl_module)
            self._is_verified = True
        self._previous_best = self._unsaved_best
        super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        self._trained_epochs = pl_module.count_epochs()
        if not is_last_epoch(trainer):  # Other callbacks still run `on_train_end`.
            super().on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        pl_module.final_epoch = self._trained_epochs
        if not trainer.strategy.broadcast(self.snapshot.is_current(pl_module)):
            if self._history.has_validation(self._trained_epochs):
                self._unsaved_best = self._previous_best
            pl_module.refit_head()
            run_validation(trainer)
        self.snapshot.verify_rebuilt_backbone(pl_module)
        self._save_final(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        assert isinstance(pl_module, FaceModule)
        if pl_module.final_epoch is not None:
            checkpoint["state_dict"] = self.snapshot.state

    def _copy_validated_state(self, module: FaceModule) -> dict[str, Tensor]:
        return self.snapshot.state


@torch.no_grad()
def _embed_probe_images(backbone: Backbone, device: torch.device) -> Tensor:
    shape, generator = (2, backbone.size, backbone.size, 3), torch.Generator().manual_seed(0)
    images = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    return backbone(images.to(device))
