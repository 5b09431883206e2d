"""The public Python API: `run` executes a command; `load` and `load_backbone` load a model."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from faceprobe.commands.hydra_task import execute_command
from faceprobe.commands.launcher import (
    format_failures,
    launch_jobs,
    resolve_base_config,
)
from faceprobe.commands.registry import import_command, list_commands
from faceprobe.commands.result import Result
from faceprobe.config.composition import Invocation, generate_run_name
from faceprobe.config.overrides import Overrides, to_override_strings
from faceprobe.config.resolve import resolve_config
from faceprobe.config.schemas import EmbedderConfig
from faceprobe.errors import require, require_choice
from faceprobe.models.components import StrPath, open_catalog
from faceprobe.storage.catalog import Catalog

if TYPE_CHECKING:
    from faceprobe.inference.photos import PhotoEmbedder
    from faceprobe.models.backbones.base import Backbone

_SWEEP_FLAGS = ("-m", "--multirun")


def run(
    command: str | DictConfig,
    overrides: Overrides = (),
    *,
    multirun: bool = False,
    config_dir: StrPath | Sequence[StrPath] = (),
) -> Result:
    """Run a command, as `faceprobe COMMAND` would.

    Args:
        command: The command's name, or a configuration that `hydra.compose` made from
            `faceprobe.conf`.
        overrides: `key=value` strings as on the command line, or a dictionary of them.
        multirun: Whether to sweep over comma-separated values, as `-m` does.
        config_dir: The directory or directories with your YAML files, as `--config-dir`.

    Returns:
        A `Result`, with the output directory in `folder` and a DataFrame of scores in `results`.

    Raises:
        UserError: If a setting or an input is invalid, or a job of a sweep failed.
    """
    catalog, arguments = open_catalog(config_dir), to_override_strings(overrides)
    if isinstance(command, DictConfig):
        require(
            not arguments and not multirun,
            "run() takes no overrides or multirun=True when command is a DictConfig. Pass the "
            "overrides to hydra.compose, or pass the command's name instead.",
        )
        return _run_composed(command, catalog)
    require_choice("command", command, list_commands())
    schema = import_command(command).schema
    settings = [argument for argument in arguments if argument not in _SWEEP_FLAGS]
    flag = next((setting for setting in settings if setting.startswith("-")), None)
    require(
        not flag,
        f"{flag} is a command-line flag, but overrides takes key=value settings. For --config-dir "
        "or --multirun, use the config_dir or multirun argument of run().",
    )
    is_sweep = multirun or settings != arguments
    result = launch_jobs(Invocation.from_overrides(command, schema, settings, catalog, is_sweep))
    require(result.best or not result.failures, format_failures(result))
    return result


def load(
    model: StrPath, overrides: Overrides = (), *, config_dir: StrPath | Sequence[StrPath] = ()
) -> PhotoEmbedder:
    """Load a face model as an object whose `embed(images)` returns (N, D) embeddings of N images.

    Args:
        model: A backbone's name, or the path of a checkpoint, a job directory or an ONNX file.
        overrides: `key=value` settings as on the command line, such as `crop=yunet` or
            `device=cpu`.
        config_dir: The directory or directories with your YAML files, as `--config-dir`.
    """
    from faceprobe.commands.model_loading import build_embedder_spec, build_inference_config
    from faceprobe.inference.photos import PhotoEmbedder

    cfg = _resolve_model_config(model, overrides, open_catalog(config_dir))
    spec = build_embedder_spec(cfg, cfg.descriptor)
    return PhotoEmbedder(spec, cfg.model_dir, build_inference_config(cfg))


def load_backbone(
    model: StrPath, overrides: Overrides = (), *, config_dir: StrPath | Sequence[StrPath] = ()
) -> Backbone:
    """Load a backbone network with gradients disabled, for example as a distillation teacher.

    The network maps (B, size, size, 3) face crops to (B, D) embeddings.

    Args:
        model: A backbone's name, or the path of a checkpoint or of a job directory.
        overrides: Settings such as `backbone.weights=FILE` or `activation=ab_relu`.
        config_dir: The directory or directories with your YAML files, as `--config-dir`.
    """
    from faceprobe.commands.model_loading import load_model_spec

    cfg = _resolve_model_config(model, overrides, open_catalog(config_dir))
    return load_model_spec(cfg).build().requires_grad_(False)


def _resolve_model_config(model: StrPath, overrides: Overrides, catalog: Catalog) -> EmbedderConfig:
    settings = _build_model_overrides(model, catalog) + to_override_strings(overrides)
    cfg = resolve_base_config(
        Invocation.from_overrides("export", EmbedderConfig, settings, catalog)
    )
    assert isinstance(cfg, EmbedderConfig)
    return cfg


def _run_composed(composed: DictConfig, catalog: Catalog) -> Result:
    cfg = composed.copy()
    cfg.name = cfg.name or generate_run_name(cfg.command)
    require_choice("command", cfg.command, list_commands())
    schema = import_command(cfg.command).schema
    return execute_command(resolve_config(cfg, schema, catalog, composed.get("hydra")))


def _build_model_overrides(model: StrPath, catalog: Catalog) -> list[str]:
    """Return the overrides that select `model`, which is a backbone's name or a path."""
    backbones, source = catalog.list_files("backbone"), fspath(model)
    if source in backbones and not isinstance(model, PathLike):
        return [f"backbone={source}"]
    require(
        Path(source).expanduser().exists(),
        f"The model '{source}' is neither an existing path nor a backbone's name. The backbones "
        f"are: {', '.join(backbones)}.",
    )
    if source.lower().endswith(".onnx"):
        return ["backbone=onnx", f"backbone.weights={source}"]
    return [f"checkpoint={source}"]
