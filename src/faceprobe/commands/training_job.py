"""Computes the hashes and metadata that identify a training job, in addition to its settings."""

from dataclasses import asdict
from typing import Any

import numpy as np

from faceprobe.commands.head_initialization import select_head_initialization
from faceprobe.commands.jobs import JobSpec, describe_dataset
from faceprobe.commands.model_loading import describe_model, get_code_versions
from faceprobe.commands.training_data import TrainingData
from faceprobe.config.training_metrics import list_custom_metrics
from faceprobe.config.training_schema import TrainConfig
from faceprobe.evaluation.result_specs import CUSTOM_METRICS_KEY
from faceprobe.models.components import iter_nested_targets
from faceprobe.models.heads.base import get_head_class
from faceprobe.models.initial_weights import compute_tensors_sha256
from faceprobe.models.specs import ModelSpec
from faceprobe.runs.code_aliases import resolve_code_alias
from faceprobe.runs.methods import DEFAULTS_KEY
from faceprobe.runs.user_code import compute_code_version, is_user_code
from faceprobe.storage.digests import compute_digest
from faceprobe.training.module import FaceModule

_GROUPS_WITH_TARGETS = (
    *("dataset", "datasets", "augment", "module", "optimizer"),
    *("scheduler", "callbacks", "trainer"),
)


def describe_training_job(
    cfg: TrainConfig, model: ModelSpec, data: TrainingData, module: FaceModule | None
) -> JobSpec:
    """Return a training job's metadata, with hashes of its data, initial weights and custom code.

    The hashes decide whether an existing job directory is resumed or a new one is created.

    Args:
        cfg: The resolved settings.
        model: The definition of the model that training starts from.
        data: The data set, its split and the verification benchmarks.
        module: An instance of the user's `FaceModule` subclass, or None. The weights of its frozen
            submodules, such as a teacher network, are hashed.
    """
    config, split = cfg.to_dict(), data.split
    settings: dict[str, Any] = get_code_versions([cfg.head.to_spec("head")])
    for group in _GROUPS_WITH_TARGETS:
        if targets := list(filter(is_user_code, iter_nested_targets(config.get(group)))):
            version = compute_digest(list(map(compute_code_version, targets)))[:8]
            name = str(config[group].get("name"))
            settings[f"{group}.code"] = resolve_code_alias(group, name, version)
    settings["callbacks.name"] = "+".join(cfg.callbacks) or "none"
    if module and (frozen := module.list_frozen_submodules()):
        digests = {name: compute_tensors_sha256(item.state_dict()) for name, item in frozen.items()}
        settings["module.sha256"] = compute_digest(digests)[:12]
    inputs = {
        "split": split.compute_fingerprints(data.faces),
        "keeps_checkpoints": cfg.checkpoints.keep,
        "pairs": {
            name: item.inputs.fingerprints["images"] for name, item in data.benchmarks.items()
        },
    }
    monitor, mode = cfg.checkpoints.monitor, cfg.checkpoints.mode
    if (monitor, mode) != ("val_error", "min"):
        settings |= {"checkpoints.monitor": monitor, "checkpoints.mode": mode}
    if not _can_extend_training(cfg):
        inputs["epochs"] = cfg.trainer.get("max_epochs")
    if initial := cfg.context.stored_model and cfg.context.stored_model.checkpoint:
        inputs["start"] = [
            compute_tensors_sha256(initial.head_state),
            initial.metadata.trained_on.compute_fingerprint(),
        ]
    tested = {"val": split.val, "held_out": split.held_out}
    ratios = {name: len(indices) / len(split.train) for name, indices in tested.items()}
    columns = {"activation": cfg.activation.name, "head": cfg.head.name}
    identities = [data.faces.identities[i] for i in np.unique(data.faces.labels[split.train])]
    head = module.head if module else get_head_class(cfg.head.to_spec("head").factory)
    facts = {
        DEFAULTS_KEY: {"head.init": select_head_initialization(cfg, head, identities)},
        "test_to_train": ratios,
        "sites": model.sites,
        CUSTOM_METRICS_KEY: list(map(asdict, list_custom_metrics(config))),
    }
    spec = JobSpec(columns, settings, inputs, facts)
    return describe_dataset(cfg, data.faces) | describe_model(cfg, model) | spec


def _can_extend_training(cfg: TrainConfig) -> bool:
    """Return whether a finished job can be resumed with a larger `trainer.max_epochs`.

    That requires that no epoch depends on the total epoch count, as it would with a cosine learning
    rate schedule.
    """
    intervals = {"check_val_every_n_epoch", "val_check_interval", "max_steps", "max_time"}
    return (
        cfg.scheduler.is_constant
        and not (cfg.callbacks or cfg.module)  # These may stop early, or read the run's length.
        and not intervals & cfg.trainer.keys()
        and (cfg.trainer.get("max_epochs") or -1) > 0
        and "trainer.max_epochs" not in cfg.context.swept_keys
    )
