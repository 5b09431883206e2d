"""Builds a job's experiment loggers, such as wandb, and logs evaluation results to them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from faceprobe.config.run_schema import RunConfig
from faceprobe.errors import require
from faceprobe.field_traits import Trait, collect_traits
from faceprobe.models.components import TARGET_KEY, ComponentSpec
from faceprobe.runs.jobs import Job
from faceprobe.runs.redaction import redact_settings, redact_text
from faceprobe.runs.results import ROW_SETTINGS
from faceprobe.runs.tracking import log_image, log_table

# Importing Lightning takes longer than a scoring job with cached features. These jobs therefore use
# the base class of `WandbLogger`, and no CSV logger, which would only repeat results.csv.
_SCORING_TARGETS = {
    "faceprobe.training.loggers.WandbLogger": "faceprobe.runs.wandb_logger.WandbJobLogger",
    "pytorch_lightning.loggers.CSVLogger": None,
}


def build_logger_specs(cfg: RunConfig) -> list[ComponentSpec]:
    """Return the `_target_` and options of each experiment logger configured in `cfg.logger`.

    The primary logger is first, followed by each nested dictionary that has its own `_target_`.
    """
    nested = {
        name: node
        for name, node in cfg.logger.items()
        if isinstance(node, dict) and TARGET_KEY in node
    }
    main = {key: value for key, value in cfg.logger.items() if key not in nested}
    require(
        TARGET_KEY in main or main.keys() <= {"images"},
        f"The logger settings {', '.join(main)} are set, but logger.{TARGET_KEY} is not. Select a "
        "logger, as in logger=wandb, or remove those settings.",
    )
    return [
        ComponentSpec.from_node(
            "logger",
            node[TARGET_KEY].rpartition(".")[2],
            {key: value for key, value in node.items() if key != "images"},
        )
        for node in (main, *nested.values())
        if node.get(TARGET_KEY)
    ]


def build_logger(spec: ComponentSpec, cfg: RunConfig, job_directory: Path) -> Any:
    """Instantiate the experiment logger that `spec` defines, for the job in `job_directory`.

    It receives the arguments `save_dir`, `job_config` and `job_name` if its constructor has them.
    """
    arguments = {
        "save_dir": str(job_directory),
        "job_config": redact_settings(cfg.to_dict()),
        "job_name": _format_job_name(cfg) or job_directory.name,
    }
    return spec.build(**{key: value for key, value in arguments.items() if spec.has_parameter(key)})


def should_log_images(cfg: RunConfig) -> bool:
    """Return `logger.images`: whether figures that show faces may be sent to the loggers."""
    value = cfg.logger.get("images", False)
    require(isinstance(value, bool), f"logger.images must be true or false, not {value!r}.")
    return value


def log_results(
    cfg: RunConfig, job: Job, results: pd.DataFrame, face_figures: Sequence[Path] = ()
) -> None:
    """Log a job's scores and settings to the experiment loggers in `cfg.logger`; finalize them.

    Args:
        cfg: The resolved settings.
        job: The job, whose directory is the loggers' `save_dir`.
        results: The content of the job's `results.csv`, with one row per score.
        face_figures: The paths of figures that show faces, logged only if `logger.images` is true.
    """
    loggers = [
        build_logger(replace(spec, target=target), cfg, job.directory)
        for spec in build_logger_specs(cfg)
        if (target := _SCORING_TARGETS.get(spec.target, spec.target))
    ]
    for path in face_figures if should_log_images(cfg) else ():
        log_image(loggers, path)
    log_table(loggers, "results", results)
    for logger in loggers:
        logger.log_hyperparams(redact_settings(cfg.to_dict()))
        logger.log_metrics(_compute_mean_scores(results), 0)
        logger.finalize("success")


def _format_job_name(cfg: RunConfig) -> str:
    """Return the job's display name in loggers: its `key=value` overrides, joined by spaces.

    In a sweep, only swept overrides are included. Otherwise, those that affect the results are.
    """
    overrides, traits = cfg.context.overrides, collect_traits(type(cfg))
    keys = cfg.context.swept_keys or [
        key
        for key in overrides
        if traits.is_hashed(key) or Trait.CHECKPOINT in traits.get_traits(key)
    ]
    return " ".join(
        redact_text(f"{key}={overrides[key]}")
        for key in keys
        if key in overrides and not key.startswith("hydra")
    )


def _compute_mean_scores(results: pd.DataFrame) -> dict[str, float]:
    """Return the mean of each metric in `results` over the data splits, by logging key.

    A key is the metric's name, prefixed by the settings that vary between rows and by any subset,
    as in `embedding/cosine/map` or `sex=female/accuracy`. A metric without a value is omitted.
    """
    columns = [key for key in ROW_SETTINGS if key in results and results[key].nunique() > 1]
    columns += ["subset"] * ("subset" in results)
    measured = results.dropna(subset="value")
    means = measured.groupby([*columns, "metric"], dropna=False, as_index=False).value.mean()
    return {
        "/".join(str(name) for name in names if pd.notna(name)): mean
        for *names, mean in means.itertuples(index=False)
    }
