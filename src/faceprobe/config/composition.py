"""Composes a command's Hydra configuration, and determines the values that all its jobs share.

These include the run directory, the swept settings and the metric that a sweeper optimizes.
"""

import secrets
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from math import prod
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from faceprobe.config.errors import translate_hydra_errors, validate_config
from faceprobe.config.overrides import quote_value, to_hydra_overrides
from faceprobe.config.report_schema import ComparisonSchema
from faceprobe.config.run_schema import RunConfig, get_run_directory
from faceprobe.errors import require
from faceprobe.field_traits import collect_traits
from faceprobe.hydra_internals import Hydra, create_hydra
from faceprobe.models.components import open_catalog
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.resources import get_global_rank
from faceprobe.runs.metric_specs import ResultSpec
from faceprobe.runs.requeue import MAX_REQUEUE_COUNT
from faceprobe.storage.catalog import Catalog

# Maps an override's prefix to its package in hydra_plugins, and to the extra that installs it.
_HYDRA_PLUGINS = {
    "hydra/launcher=joblib": ("hydra_joblib_launcher", "joblib"),
    "hydra/launcher=submitit": ("hydra_submitit_launcher", "slurm"),
    "hydra/sweeper=optuna": ("hydra_optuna_sweeper", "optuna"),
}


@dataclass(frozen=True)
class Invocation:
    """One call of a faceprobe command, which runs a single job or a sweep of several jobs.

    Attributes:
        command: The command's name, such as `train`.
        schema: The pydantic model that validates the command's settings.
        overrides: The `key=value` overrides, quoted for Hydra's parser.
        catalog: The built-in and the user's YAML files.
        config_name: The name of Hydra's primary config file, which is `command` by default.
        is_sweep: Whether Hydra runs the command in multirun mode (`-m`).
        command_line: The arguments of the equivalent shell command, which each job records.
        run_dir: The directory that contains a subdirectory for each job. `prepare_invocation` sets
            this attribute and those below.
        sweep_values: The values of each swept setting, by key. The list is empty for a continuous
            range.
        tuned_keys: The settings whose values `faceprobe compare` selects for each job.
        metric: The name of the metric that each job returns to Hydra's sweeper. None if the command
            computes no scores.
        comparison: The baseline, metrics and display names for the report written after a sweep.
        job_count: The number of jobs. None if a continuous range is swept without a trial count.
        direction: `minimize` or `maximize` for an optimizing sweeper such as Optuna, else None.
        has_generated_name: Whether `name` was unset, so that a repeat gets another `run_dir`.
    """

    command: str
    schema: type[RunConfig]
    overrides: list[str]
    catalog: Catalog
    config_name: str
    is_sweep: bool
    command_line: Sequence[str] = ()
    run_dir: Path = Path()
    sweep_values: Mapping[str, list[str]] = field(default_factory=dict)
    tuned_keys: Sequence[str] = ()
    metric: str | None = None
    comparison: ComparisonConfig = field(default_factory=ComparisonConfig)
    job_count: int | None = None
    direction: str | None = None
    has_generated_name: bool = False

    @classmethod
    def from_overrides(
        cls,
        command: str,
        schema: type[RunConfig],
        overrides: Sequence[str],
        catalog: Catalog,
        is_sweep: bool = False,
        config_name: str | None = None,
    ) -> Invocation:
        """Create an invocation from command-line overrides, quoting their values for Hydra.

        Args:
            command: The command's name.
            schema: The pydantic model of the command's settings, which declares those that are
                paths, text or lists.
            overrides: `key=value` strings, as on the command line.
            catalog: The built-in and the user's YAML files.
            is_sweep: Whether to run in Hydra's multirun mode (`-m`).
            config_name: The name of Hydra's primary config file. None selects `command`.
        """
        flags = ["-m"] * is_sweep + [f"--config-dir={path}" for path in catalog.config_dirs]
        flags += [f"--config-name={config_name}"] if config_name else []
        command_line = ["faceprobe", command, *flags, *overrides]
        if schema.job_command:  # It also takes the recipes of its jobs' command.
            is_sweep, overrides = True, [*overrides, f"command={command}"]
        hydra_overrides = to_hydra_overrides(overrides, collect_traits(schema), is_sweep)
        _validate_group_choices(command, overrides, catalog, schema.job_command)
        config_name = config_name or command
        return cls(command, schema, hydra_overrides, catalog, config_name, is_sweep, command_line)


@contextmanager
def open_hydra(invocation: Invocation) -> Iterator[Hydra]:
    """Yield a Hydra instance that searches the config directories of `invocation`.

    Configuration errors that are raised inside the context are re-raised as `UserError`.
    """
    with (
        translate_hydra_errors(invocation.catalog, invocation.command),
        create_hydra(invocation.command, invocation.catalog.config_dirs) as hydra,
    ):
        yield hydra


def prepare_invocation(invocation: Invocation, hydra: Hydra) -> Invocation:
    """Return a copy of `invocation` with the values that all its jobs share filled in.

    These are the run directory, the swept values, the job count, the metric to optimize with its
    direction, and the report settings. They are read from the configuration that `hydra` composes.
    """
    cfg = compose_base_config(invocation, hydra)
    is_sweep = invocation.is_sweep or cfg.hydra.mode == RunMode.MULTIRUN
    require(not cfg.hydra.job.chdir, "hydra.job.chdir=true would break relative paths. Remove it.")
    require(
        get_global_rank() is None or cfg.name,
        "Distributed training needs the same run directory in every process. Add name=NAME.",
    )
    require(
        cfg.name is None or "name" not in invocation.schema.unused_keys,
        f"The setting name has no effect, because `faceprobe {invocation.command}` creates no run "
        "directory. Remove it.",
    )
    if has_generated_name := cfg.name is None:
        cfg.name = generate_run_name(invocation.command)
    run_dir, overrides = _resolve_run_directory(cfg, invocation.overrides, is_sweep)
    sets_requeues = any("max_num_timeout" in override for override in overrides)
    if is_sweep and cfg.hydra.launcher.get("max_num_timeout") == 0 and not sets_requeues:
        overrides.append(f"hydra.launcher.max_num_timeout={MAX_REQUEUE_COUNT}")

    sweep_values = _parse_sweep_values(cfg, overrides, hydra) if is_sweep else {}
    require(
        "dataset" not in sweep_values or not cfg.dataset.root,
        f"One dataset.root cannot serve {','.join(sweep_values.get('dataset', ()))}, the swept "
        "data sets. Remove dataset.root, store each data set in DIR/NAME, and set data_dir=DIR.",
    )
    result_spec = invocation.schema.find_result_spec(cfg)
    metric = cfg.get("optimized_metric") or invocation.schema.get_default_metric(cfg)
    trial_count = cfg.hydra.sweeper.get("n_trials")
    sources = cfg.hydra.runtime.config_sources  # These include `hydra.searchpath`.
    return replace(
        invocation,
        catalog=open_catalog([source.path for source in sources if source.schema == "file"]),
        overrides=overrides,
        is_sweep=is_sweep,
        run_dir=run_dir,
        sweep_values=sweep_values,
        metric=metric,
        comparison=_parse_comparison_config(cfg),
        job_count=trial_count or prod(map(len, sweep_values.values())) or None,
        direction=_get_sweeper_direction(cfg, metric, result_spec) if is_sweep else None,
        has_generated_name=has_generated_name,
    )


def generate_run_name(command: str) -> str:
    """Return a unique run name, made of the time, `command` and a random suffix."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{secrets.token_hex(3)}"


def compose_base_config(invocation: Invocation, hydra: Hydra) -> DictConfig:
    """Return the Hydra configuration of `invocation`, ignoring the overrides that are swept.

    The result is writable, and includes Hydra's settings under the key `hydra`.
    """
    cfg = hydra.compose_config(
        invocation.config_name,
        invocation.overrides,
        RunMode.MULTIRUN,
        validate_sweep_overrides=False,
    )
    OmegaConf.set_readonly(cfg, False)
    return cfg


def _resolve_run_directory(
    cfg: DictConfig, overrides: Sequence[str], is_sweep: bool
) -> tuple[Path, list[str]]:
    """Return the run directory, and `overrides` amended so that every job uses it.

    `hydra.run.dir` or `hydra.sweep.dir` takes precedence over `output_dir` and `name`.
    """
    run_dir = get_run_directory(Path(str(cfg.output_dir)), str(cfg.name))
    pinned = {"name": str(cfg.name)}
    mode = "sweep" if is_sweep else "run"
    hydra_dir = Path(cfg.hydra[mode].dir).expanduser()
    if hydra_dir not in (Path(), run_dir):
        run_dir, pinned = hydra_dir, {"name": hydra_dir.name, "output_dir": str(hydra_dir.parent)}
    if is_sweep or hydra_dir != Path():
        pinned[f"hydra.{mode}.dir"] = str(run_dir)
    kept = [item for item in overrides if item.lstrip("+").partition("=")[0] not in pinned]
    added = [f"++{key}={quote_value(value, is_literal=True)}" for key, value in pinned.items()]
    return run_dir, kept + added


def _parse_comparison_config(cfg: DictConfig) -> ComparisonConfig:
    node = OmegaConf.masked_copy(cfg, [key for key in ComparisonSchema.model_fields if key in cfg])
    return validate_config(ComparisonSchema, OmegaConf.to_container(node, resolve=True)).comparison


def _get_sweeper_direction(
    cfg: DictConfig, metric: str | None, result_spec: ResultSpec | None
) -> str | None:
    """Return `hydra.sweeper.direction` (`minimize` or `maximize`), or None if it is not set.

    Raises `UserError` if `metric` is None, or if `result_spec` declares the opposite direction for
    `metric`.
    """
    if (configured := cfg.hydra.sweeper.get("direction")) is None:
        return None
    direction = str(getattr(configured, "name", configured))
    require(
        metric,
        f"`faceprobe {cfg.command}` has no metric to optimize. Remove the hydra/sweeper override.",
    )
    if result_spec and (declared := result_spec.get_metric(str(metric)).spec.direction):
        require(
            direction == declared,
            f"optimized_metric={metric} needs hydra.sweeper.direction={declared}, not {direction}.",
        )
    return direction


def _parse_sweep_values(
    cfg: DictConfig, overrides: Sequence[str], hydra: Hydra
) -> dict[str, list[str]]:
    """Return the values of each setting swept in `hydra.sweeper.params` or `overrides`, by key.

    The list is empty for a continuous range, such as `interval(0,1)`.
    """
    params = [f"{key}={value}" for key, value in (cfg.hydra.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides([*params, *overrides])
    last_by_key = {override.key_or_group: override for override in parsed}
    return {
        key: list(override.sweep_string_iterator()) if override.is_discrete_sweep() else []
        for key, override in last_by_key.items()
        if override.is_sweep_override()
    }


def _validate_group_choices(
    command: str, overrides: Sequence[str], catalog: Catalog, job_command: str | None
) -> None:
    """Raise `UserError` for three mistakes in `overrides` that Hydra would report misleadingly.

    They are an `experiment=` file written for another command, a directory passed as `dataset=`,
    and a Hydra launcher or sweeper whose plugin is not installed.
    """
    values = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    for name in values.get("experiment", "").split(","):
        if name in catalog.list_files("experiment"):
            declared = catalog.read_config("experiment", name).get("command", command)
            require(
                declared in (command, job_command),
                f"experiment={name} is a recipe for `faceprobe {declared}`, not for "
                f"`faceprobe {command}`. Run that command, or remove experiment={name}.",
            )
    if (dataset := values.get("dataset")) and dataset not in catalog.list_files("dataset"):
        require(
            not Path(dataset).is_dir(),
            "dataset takes a data set's name, not a path. For a directory of images, write: "
            f"dataset=folder dataset.root={shlex.quote(dataset)}",
        )
    for prefix, (package, extra) in _HYDRA_PLUGINS.items():
        if any(override.startswith(prefix) for override in overrides):
            require(
                find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{package}"),
                f"{prefix} needs the Hydra plugin {package}. In faceprobe's source directory, "
                f"run: pip install '.[{extra}]'",
            )
