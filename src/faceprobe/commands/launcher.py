"""Runs a command through Hydra, as a single job or a sweep, for the CLI and the Python API."""

from contextlib import nullcontext
from dataclasses import replace

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from faceprobe.commands.hydra_task import HydraTask, JobObserver
from faceprobe.commands.job_batches import BatchLauncher
from faceprobe.commands.registry import import_command
from faceprobe.commands.result import Result
from faceprobe.commands.sweeps import finalize_sweep
from faceprobe.config.composition import (
    Invocation,
    compose_base_config,
    open_hydra,
    prepare_invocation,
)
from faceprobe.config.resolve import require_command, resolve_config
from faceprobe.config.run_schema import RunConfig
from faceprobe.runs.requeue import requeue_at_time_limit
from faceprobe.runs.status import mark_sweep_unfinished


def launch_jobs(invocation: Invocation, observer: JobObserver | None = None) -> Result:
    """Run the jobs of `invocation`, notifying `observer`, and return the overall result."""
    observer = observer or JobObserver()
    with open_hydra(invocation) as hydra:
        invocation = prepare_invocation(invocation, hydra)
        observer.on_launch_start(invocation)
        task, overrides = HydraTask(invocation, observer), invocation.overrides
        if invocation.is_sweep and not observer.configures_logging:
            # Launchers configure each job's logging regardless of `with_log_configuration`.
            overrides = ["hydra/job_logging=none", *overrides]
        with (
            requeue_at_time_limit(is_resumable=not invocation.has_generated_name),
            mark_sweep_unfinished(invocation.run_dir, invocation.command, task.invocation_id)
            if invocation.is_sweep
            else nullcontext(),
        ):
            if invocation.schema.job_command:
                launcher = BatchLauncher(replace(invocation, overrides=overrides), hydra, observer)
                command = import_command(invocation.command)
                return command.function(launcher.resolve_base_settings(), launcher)
            launch = hydra.multirun if invocation.is_sweep else hydra.run
            launch(invocation.config_name, task, overrides, observer.configures_logging)
    if task.error:
        raise task.error
    return task.result or finalize_sweep(invocation, task.invocation_id)


def resolve_base_config(invocation: Invocation) -> RunConfig:
    """Return the validated settings of `invocation` without running it.

    Swept overrides are ignored, so each swept setting has its default value.
    """
    with open_hydra(invocation) as hydra:
        invocation = prepare_invocation(invocation, hydra)
        cfg = compose_base_config(invocation, hydra)
        require_command(cfg, invocation.command)
        cfg.hydra.mode = RunMode.MULTIRUN if invocation.is_sweep else RunMode.RUN
        HydraConfig.instance().set_config(cfg)  # Interpolations such as ${hydra:...} read it.
        return resolve_config(
            cfg, invocation.schema, invocation.catalog, cfg.hydra, invocation.sweep_values
        )


def format_failures(result: Result) -> str:
    """Return a heading and one line for each failed job in the sweep's `result`."""
    lines = [f"  {item.settings}: {item.error.splitlines()[0]}" for item in result.failures]
    heading = f"{len(lines)} failed; repeat with name={result.folder.name} to retry:"
    return "\n".join([heading, *lines])
