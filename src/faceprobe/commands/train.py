"""`faceprobe train`: trains or fine-tunes a face recognition model, and saves its results."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import Logger

from faceprobe.commands.job_logging import build_logger, build_logger_specs, should_log_images
from faceprobe.commands.job_summary import load_result
from faceprobe.commands.jobs import open_job, write_excluded_images, write_results
from faceprobe.commands.model_loading import load_model_spec
from faceprobe.commands.result import Result
from faceprobe.commands.training_data import TrainingData, load_training_data
from faceprobe.commands.training_job import describe_training_job
from faceprobe.commands.training_module import build_modules
from faceprobe.config.training_schema import TrainConfig
from faceprobe.data.union import UnionDataset
from faceprobe.errors import require
from faceprobe.models.components import ComponentSpec, instantiate
from faceprobe.models.hardware import get_gpu_name
from faceprobe.reporting.contact_sheets import save_sample_crops, save_worst_errors
from faceprobe.reporting.figures import build_training_chart
from faceprobe.resources import get_global_rank
from faceprobe.runs.gpu_slots import claim_gpu
from faceprobe.runs.methods import describe_training
from faceprobe.runs.metric_specs import HELD_OUT_PREFIX
from faceprobe.runs.redaction import redact_settings
from faceprobe.runs.results import read_csv
from faceprobe.training.checkpointing import CheckpointPolicy, delete_checkpoints
from faceprobe.training.device_cache import clear_uploads
from faceprobe.training.error_area import ErrorAreaCallback
from faceprobe.training.history import STEPS_FILENAME, History, build_result_rows
from faceprobe.training.member_scores import MemberScoresCallback
from faceprobe.training.module import FaceModule
from faceprobe.training.monitors import ModelMonitor, TransientProgressBar, find_learned_values
from faceprobe.training.outcomes import OutcomeRecorder
from faceprobe.training.protocol_callback import ProtocolCallback
from faceprobe.training.retrieval_callback import RetrievalCallback
from faceprobe.training.scored_weights import validate_callback
from faceprobe.training.trainer import fit_module

_CONVERGED_LOSS_THRESHOLD = 0.01
_LOGGER_TARGETS = {"pytorch_lightning.loggers.CSVLogger": "faceprobe.training.loggers.CSVLogger"}


def train(cfg: TrainConfig) -> Result:
    """Train the model that `cfg` configures, write its output files, and return its scores.

    An interrupted job with the same settings resumes from its last checkpoint. For a finished job,
    the stored results are returned without training.
    """
    if not (cfg.spread_gpus and cfg.trainer["accelerator"] == "cuda"):
        return _run_job(cfg)
    with claim_gpu(cfg.run_dir, torch.cuda.device_count()) as index, torch.cuda.device(index):
        return _run_job(cfg)


def _run_job(cfg: TrainConfig) -> Result:
    model, data = load_model_spec(cfg), load_training_data(cfg)
    # A user's module is built first, because the weights that it loads are part of the job hash.
    modules = build_modules(cfg, model, data) if cfg.module else None
    spec = describe_training_job(cfg, model, data, modules[0] if modules else None)
    gpu_name = get_gpu_name(cfg.trainer["accelerator"])
    with open_job(cfg, spec, cfg.trainer.get("max_epochs"), gpu_name) as job:
        if job.record.finished:
            return load_result(job)
        if not get_global_rank():
            write_excluded_images(job, data.faces.excluded)
        module, datamodule = modules or build_modules(cfg, model, data)
        module.metadata = replace(module.metadata, training=describe_training(job.record))
        checkpoints = cfg.checkpoints
        epochs = fit_module(
            module,
            datamodule,
            instantiate(cfg.trainer),
            history=_build_history(cfg, data, job.directory),
            callbacks=_build_callbacks(cfg, module, data, job.directory),
            loggers=_build_loggers(cfg, job.directory),
            checkpoint_policy=CheckpointPolicy(
                checkpoints.every_seconds,
                checkpoints.keep,
                checkpoints.monitor,
                checkpoints.mode == "max",
            ),
            has_custom_code=bool(cfg.callbacks or cfg.module),
        )
        if not cfg.context.swept_keys:
            clear_uploads()
        if epochs is None:
            return Result(job.directory)
        components = cfg.backbone, cfg.activation, cfg.head, cfg.module
        method = "+".join(component.name for component in components if component)
        write_results(cfg, job, spec, [{"method": method} | r for r in build_result_rows(epochs)])
        steps = read_csv(job.directory / STEPS_FILENAME)
        build_training_chart(epochs, steps, data.benchmarks).save(job.directory, ["png"])
        job.finish()
        if not checkpoints.keep:
            delete_checkpoints(job.directory)
        return load_result(job, list(_iter_training_notes(epochs)))


def _iter_training_notes(epochs: pd.DataFrame) -> Iterator[str]:
    has_first_epoch = epochs.epoch.between(0, 1, inclusive="right").any()
    max_loss = epochs.get("train_loss", pd.Series(1.0)).max()
    if has_first_epoch and max_loss < _CONVERGED_LOSS_THRESHOLD:
        yield "The model fitted its training images from the start, so it had little to learn."
    if epochs.epoch.iloc[0] == 0 and epochs.iloc[0].get("val_error") == 0:
        yield "The model made no validation error before training, so that score shows nothing."


def _build_history(cfg: TrainConfig, data: TrainingData, directory: Path) -> History:
    images = [directory / "crops.png"] if should_log_images(cfg) and not get_global_rank() else []
    for path in images:
        save_sample_crops(path, cfg.dataset.name, data.faces)
    return History(directory, redact_settings(cfg.to_dict()), images)


def _build_callbacks(
    cfg: TrainConfig, module: FaceModule, data: TrainingData, directory: Path
) -> list[Callback]:
    """Return the built-in Lightning callbacks that this job needs, and those in `cfg.callbacks`.

    A built-in callback with nothing to compute is omitted, because each adds overhead to every
    step.
    """
    sites, callbacks = module.metadata.model.sites, list[Callback]()
    retrieval = RetrievalCallback(
        cfg.ks, cfg.distance, ("", HELD_OUT_PREFIX), cfg.gpu_ranking, data.faces.similarity_groups
    )
    benchmarks = ProtocolCallback(data.benchmarks)
    if sites or find_learned_values(module, sites):
        callbacks.append(ModelMonitor(sites))
    callbacks += [retrieval, benchmarks] if data.benchmarks else [retrieval]
    if isinstance(data.faces, UnionDataset):
        callbacks.append(MemberScoresCallback(data.faces, retrieval))
    callbacks.append(ErrorAreaCallback(data.faces.similarity_groups))
    callbacks.append(
        OutcomeRecorder(directory, retrieval, benchmarks, save_worst_errors, should_log_images(cfg))
    )
    for name, node in cfg.callbacks.items():
        callbacks.append(callback := ComponentSpec.from_node("callback", name, node).build())
        require(
            isinstance(callback, Callback),
            f"The _target_ of callbacks.{name} must build a pytorch_lightning.Callback, but it "
            f"returned an object of type {type(callback).__name__}.",
        )
        validate_callback(name, callback, module)
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if cfg.context.swept_keys and cfg.trainer["enable_progress_bar"] and not has_progress_bar:
        callbacks.append(TransientProgressBar())
    return callbacks


def _build_loggers(cfg: TrainConfig, directory: Path) -> list[Logger]:
    specs = (
        replace(spec, target=_LOGGER_TARGETS.get(spec.target, spec.target))
        for spec in build_logger_specs(cfg)
    )
    loggers = [build_logger(spec, cfg, directory) for spec in specs]
    for logger in loggers:
        require(
            isinstance(logger, Logger),
            "For training, the _target_ of the logger setting must build a Lightning Logger, but "
            f"it returned an object of type {type(logger).__name__}.",
        )
    return loggers
