"""Builds the LightningModule and the LightningDataModule for `faceprobe train`."""

import logging
from dataclasses import asdict
from math import inf
from typing import Any

import torch

from faceprobe.commands.faces import uses_default_crop
from faceprobe.commands.head_initialization import select_head_initialization
from faceprobe.commands.training_data import TrainingData
from faceprobe.config.training_schema import TrainConfig
from faceprobe.data.batches import import_albumentations
from faceprobe.data.faces import FaceDataset
from faceprobe.errors import UserError, require
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.checkpoints import Checkpoint, CheckpointMetadata, serialize_head
from faceprobe.models.components import ComponentSpec
from faceprobe.models.heads.base import Head, build_head, get_head_class
from faceprobe.models.initial_weights import preserve_random_state
from faceprobe.models.probes import probe_training
from faceprobe.models.specs import ModelSpec
from faceprobe.training.datamodule import (
    FaceDataModule,
    LoaderConfig,
    PackedDataModule,
    SplitDataModule,
)
from faceprobe.training.head_fitting import MAX_FIT_ELEMENT_COUNT
from faceprobe.training.module import FaceModule, TrainingConfig
from faceprobe.training.optimization import OptimizationConfig
from faceprobe.training.seeding import seed_generators

log = logging.getLogger(__name__)
_MIN_COMPILED_STEP_COUNT = 20_000  # An estimate: a minute of compiling, against 3 ms saved a step.


def build_modules(
    cfg: TrainConfig, model: ModelSpec, data: TrainingData
) -> tuple[FaceModule, SplitDataModule]:
    """Build the LightningModule (backbone and head) and the data module for a training job.

    Args:
        cfg: The resolved settings of `faceprobe train`.
        model: The backbone's architecture, activation functions and initial weights.
        data: The data set and its split into training and validation images.
    """
    backbone = _build_backbone(cfg, model)
    datamodule = _build_datamodule(cfg, model, data, backbone)
    head_spec, feature_count = cfg.head.to_spec("head"), backbone.feature_count
    torch.manual_seed(cfg.seed)
    head = build_head(head_spec, feature_count, len(datamodule.identities))
    head.configure_partial_fc(cfg.head.sample_rate)
    is_head_initialized = _initialize_head(cfg, head, datamodule.identities)
    is_fitted = head.fits == "every_epoch" or (head.fits == "once" and not is_head_initialized)
    require(
        not is_fitted or len(data.split.train) * feature_count <= MAX_FIT_ELEMENT_COUNT,
        f"head={cfg.head.name} computes its weights from all training embeddings at once, but "
        f"{len(data.split.train):,} images times {feature_count:,} dimensions is above the limit "
        f"of {MAX_FIT_ELEMENT_COUNT:,} values in memory. Use another head, or fewer training "
        "images.",
    )
    metadata = CheckpointMetadata(
        model,
        serialize_head(head_spec),
        datamodule.identities,
        data.trained_images,
        asdict(cfg.crop),
        uses_default_crop(cfg),
        asdict(cfg.illumination),
    )
    should_compile = _should_compile(cfg, len(data.split.train))
    config = TrainingConfig(
        _build_optimization(cfg),
        cfg.seed,
        is_head_initialized,
        should_compile,
        data.faces.similarity_groups,
    )
    arguments: dict[str, Any] = {
        "backbone": backbone,
        "head": head,
        "metadata": metadata,
        "training_config": config,
    }
    with preserve_random_state():
        seed_generators([cfg.seed], torch.device("cpu"))  # For a subclass's own parameters.
        module = (
            cfg.module.to_spec("module").build(**arguments)
            if cfg.module
            else FaceModule(**arguments)
        )
    require(
        any(parameter.requires_grad for parameter in module.parameters()),
        f"Nothing is left to train: with backbone.freeze_until={cfg.backbone.freeze_until} and "
        f"head={cfg.head.name}, the model has no trainable parameters. Set backbone.freeze_until "
        "to an earlier layer, or use head=softmax.",
    )
    return module, datamodule


def _build_backbone(cfg: TrainConfig, model: ModelSpec) -> Backbone:
    backbone = model.build()
    backbone.trains_batch_norm = cfg.backbone.batch_norm == "train"
    backbone.uses_dropout = cfg.dropout
    backbone.freeze_unused_parameters()
    if cfg.backbone.freeze_until:
        backbone.freeze_until(cfg.backbone.freeze_until)
    if model.needs_probe(backbone):
        probe_training(backbone, model.get_activation_modules(backbone))
    return backbone


def _build_datamodule(
    cfg: TrainConfig, model: ModelSpec, data: TrainingData, backbone: Backbone
) -> SplitDataModule:
    nodes = {name: node for name, node in cfg.augment.transforms.items() if node}
    if nodes:
        import_albumentations()
    config = LoaderConfig(
        cfg.batch_size,
        cfg.sampler,
        [ComponentSpec.from_node("augmentation", *item).build() for item in nodes.items()],
        cfg.workers,
        cfg.seed,
        min_identities=get_head_class(cfg.head.to_spec("head").factory).min_identities_per_batch,
        needs_images=cfg.module is not None,
        preload=cfg.preload,
    )
    if isinstance(data.faces, FaceDataset):
        return FaceDataModule(data.faces, data.split, config, backbone, model)
    return PackedDataModule(data.faces, data.split, config, backbone)


def _initialize_head(cfg: TrainConfig, head: Head, identities: list[str]) -> bool:
    """Initialize `head` as the `head.init` setting specifies, or else from the initial checkpoint.

    Returns True if training must skip the initial `head.fit`, which computes the head's weights
    from the training embeddings.
    """
    initialization = select_head_initialization(cfg, head, identities)
    checkpoint = cfg.context.stored_model and cfg.context.stored_model.checkpoint
    if initialization == "class_means":
        head.fits = "once"
    if checkpoint and initialization == "checkpoint":
        _restore_head(cfg, head, checkpoint)
    elif checkpoint and not cfg.head.initialization:
        log.info(
            "The head is reinitialized, because the checkpoint was trained with a different head "
            "or on different identities."
        )
    return initialization in ("checkpoint", "random")


def _restore_head(cfg: TrainConfig, head: Head, checkpoint: Checkpoint) -> None:
    """Load the weights of `head` from the `checkpoint` that training starts from."""
    checkpoint.load_head_spec(cfg.context.catalog)  # Rejects weights that other code has made.
    try:
        head.load_state_dict(checkpoint.head_state)
    except RuntimeError as error:
        raise UserError(
            f"The head weights in {checkpoint.path} do not match the parameter names or shapes of "
            f"head={cfg.head.name} with the options {cfg.head.to_spec('head').options}. Use the "
            "head options that the checkpoint was trained with."
        ) from error


def _build_optimization(cfg: TrainConfig) -> OptimizationConfig:
    optimizer, scheduler = cfg.optimizer.to_spec("optimizer"), cfg.scheduler
    return OptimizationConfig(
        optimizer,
        None if cfg.optimizer.head_lr == optimizer.options["lr"] else cfg.optimizer.head_lr,
        cfg.optimizer.layer_decay,
        cfg.optimizer.no_decay,
        None if scheduler.is_constant else scheduler.to_spec("scheduler"),
        scheduler.interval,
        scheduler.monitor,
    )


def _should_compile(cfg: TrainConfig, image_count: int) -> bool:
    """Return whether to use `torch.compile` for the training step, as `cfg.compile` specifies.

    For `compile=auto`, this is true with `trainer.devices=1` on CUDA, if the estimated number of
    steps on `image_count` training images, over all jobs of the sweep, is at least 20,000.
    """
    if cfg.compile != "auto":
        return cfg.compile
    trainer = cfg.trainer
    devices = trainer.get("devices")
    device_count = len(devices) if isinstance(devices, list) else devices
    if trainer["accelerator"] != "cuda" or device_count != 1 or trainer.get("num_nodes", 1) != 1:
        return False
    limits = (
        (trainer.get("max_epochs") or -1) * image_count / cfg.batch_size,
        trainer.get("max_steps", -1),
    )
    step_count = min((limit for limit in limits if limit > 0), default=inf)
    return step_count * cfg.context.job_count >= _MIN_COMPILED_STEP_COUNT
