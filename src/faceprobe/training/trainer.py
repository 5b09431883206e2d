"""Builds a Lightning `Trainer` from the `trainer` settings, and runs or resumes training."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from faceprobe.errors import DivergenceError, UserError, format_single_line, require
from faceprobe.models.initial_weights import preserve_random_state
from faceprobe.runs.jobs import LAST_CHECKPOINT_FILENAME
from faceprobe.runs.results import read_csv
from faceprobe.training.checkpointing import AtomicCheckpointIO, CheckpointPolicy, TimedCheckpoint
from faceprobe.training.cluster import configure_processes
from faceprobe.training.datamodule import SplitDataModule
from faceprobe.training.full_float32 import FullFloat32
from faceprobe.training.history import History
from faceprobe.training.lightning_internals import kill_spawned_processes
from faceprobe.training.module import FaceModule
from faceprobe.training.sampled_updates import SampledUpdates
from faceprobe.training.scored_weights import ScoredCheckpoint
from faceprobe.training.strategies import build_strategy
from faceprobe.training.sync_batch_norm import SyncBatchNormPlugin

log = logging.getLogger(__name__)
# The data module draws each epoch's order, and shards it among the processes, itself.
FIXED_ARGUMENTS = {"reload_dataloaders_every_n_epochs": 0, "use_distributed_sampler": False}
# The exceptions that are rebuilt from another process's traceback, by their name in it.
_NESTED_ERROR_TYPES = {
    f"{error_type.__module__}.{error_type.__name__}": error_type
    for error_type in (UserError, DivergenceError)
}
_NESTED_ERROR_PATTERN = re.compile(
    f".*(?P<type>{'|'.join(map(re.escape, _NESTED_ERROR_TYPES))}): (?P<message>.*)", re.DOTALL
)


def fit_module(
    module: FaceModule,
    data: SplitDataModule,
    arguments: dict[str, Any],
    *,
    history: History,
    callbacks: list[Callback],
    loggers: list[Logger],
    checkpoint_policy: CheckpointPolicy,
    has_custom_code: bool,
) -> pd.DataFrame | None:
    """Train `module`, resuming from `last.ckpt` if the job's output directory contains one.

    Args:
        module: The model to train.
        data: Provides the training and validation batches.
        arguments: The keyword arguments of Lightning's `Trainer`.
        history: Records the logged metrics. Its directory is the job's output directory.
        callbacks: The callbacks to use in addition to `history` and the checkpoint callback.
        loggers: The loggers to use in addition to `history`.
        checkpoint_policy: The save interval, and the metric that selects `best.ckpt`.
        has_custom_code: Whether `callbacks` or `module` may change the weights outside the
            optimizer's steps, so that the validated weights have to be tracked.

    Returns:
        A table with a row for each validation and a column for each metric. In distributed
        training, all processes except rank 0 return None.
    """
    directory, callbacks = history.path.parent, [*callbacks, history]
    if not arguments.get("enable_checkpointing", True):
        checkpoint_policy = replace(checkpoint_policy, every_seconds=inf, keep=False, monitor=None)
        arguments = arguments | {"enable_checkpointing": True}
    if has_custom_code:
        saver = ScoredCheckpoint(directory, history, checkpoint_policy)
        callbacks = [saver.snapshot, *callbacks, saver]
    else:
        callbacks.append(TimedCheckpoint(directory, history, checkpoint_policy))
    if module.head.uses_partial_fc:
        callbacks.insert(0, SampledUpdates(module.head))
    if arguments["accelerator"] == "cuda":
        callbacks.insert(0, FullFloat32())
    last_path = directory / LAST_CHECKPOINT_FILENAME
    if is_resumed := last_path.exists():
        log.info("Resuming from %s", last_path)
        arguments = arguments | {"num_sanity_val_steps": 0}  # Epoch 0 is in the checkpoint.
    with _suppress_lightning_advice(), preserve_random_state():
        trainer = _build_trainer(
            {"default_root_dir": directory} | arguments, module, callbacks, loggers
        )
        trainer.loggers = [*trainer.loggers, history]
        with _translate_fit_errors(trainer):
            checkpoint = last_path if is_resumed else None
            trainer.fit(module.train(), datamodule=data, ckpt_path=checkpoint, weights_only=True)
    if not trainer.is_global_zero:
        return None
    require(
        history.path.exists(),
        "Training ended without running validation, so there are no scores to report. Check that "
        f"trainer.limit_val_batches (currently {trainer.limit_val_batches}) and trainer.max_epochs "
        f"(currently {trainer.max_epochs}) are not 0.",
    )
    epochs = read_csv(history.path)
    if (epoch_count := epochs.epoch.iloc[-1]) < (trainer.max_epochs or 0):
        log.info("Stopped after %g of %d epochs.", epoch_count, trainer.max_epochs)
    return epochs


def _build_trainer(
    arguments: dict[str, Any], module: FaceModule, callbacks: list[Callback], loggers: list[Logger]
) -> Trainer:
    user_plugins = arguments.get("plugins") or []
    user_plugins = user_plugins if isinstance(user_plugins, list) else [user_plugins]
    is_on_one_gpu = arguments["accelerator"] == "cuda" and arguments.get("devices") == 1
    if is_on_one_gpu and torch.cuda.is_initialized() and (index := torch.cuda.current_device()):
        arguments = arguments | {"devices": [index]}  # The GPU that `spread_gpus` has assigned.
    plugins = [AtomicCheckpointIO(), *user_plugins]
    if arguments.get("sync_batchnorm"):
        plugins.append(SyncBatchNormPlugin(module))
    arguments = configure_processes(
        arguments | FIXED_ARGUMENTS, plugins, partial(build_strategy, module=module)
    )
    try:
        return Trainer(**arguments, callbacks=callbacks, logger=loggers or False)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(
            f"The trainer.* settings are not valid arguments of Lightning's Trainer: {error}"
        ) from error


@contextmanager
def _translate_fit_errors(trainer: Trainer) -> Iterator[None]:
    """Convert exceptions from `trainer.fit` to `UserError` or `KeyboardInterrupt` if applicable.

    Invalid Lightning settings, and a `UserError` in a child process, are raised as `UserError`.
    Lightning's exit on Ctrl-C becomes `KeyboardInterrupt`. Spawned processes are killed on exit.
    """
    try:
        yield
    except SystemExit as exit_request:
        if trainer.interrupted:  # Lightning turns Ctrl-C into an exit, which would end a notebook.
            raise KeyboardInterrupt from exit_request
        raise
    except MisconfigurationException as error:
        raise UserError(format_single_line(error)) from error
    except (torch.multiprocessing.ProcessRaisedException, UserError) as error:
        # From a DDP process or a loader's worker, a user error arrives inside its traceback.
        if match := _NESTED_ERROR_PATTERN.fullmatch(str(error)):
            raise _NESTED_ERROR_TYPES[match["type"]](match["message"].strip()) from error
        raise
    except (ValueError, RuntimeError) as error:
        if str(error).startswith(("Early stopping conditioned", "`val_check_interval`")):
            raise UserError(format_single_line(error)) from error
        raise
    finally:
        kill_spawned_processes(trainer)


@contextmanager
def _suppress_lightning_advice() -> Iterator[None]:
    """Temporarily hide Lightning's INFO log messages and its advisory warnings.

    The warnings, such as `PossibleUserWarning`, concern settings that faceprobe uses deliberately.
    """
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", r"`isinstance\(treespec|Experiment logs directory")
        logging.getLogger("pytorch_lightning.profilers").setLevel(logging.INFO)  # Their reports.
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(logging.WARNING if level == logging.INFO else level)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
