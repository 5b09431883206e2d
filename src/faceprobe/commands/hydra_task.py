"""Runs one job for Hydra, reports it to an observer, and records its failure."""

import gc
import secrets
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from faceprobe.commands.registry import import_command
from faceprobe.commands.result import Result
from faceprobe.config.composition import (
    Invocation,
)
from faceprobe.config.errors import translate_hydra_errors
from faceprobe.config.resolve import require_command, resolve_config
from faceprobe.config.run_schema import RunConfig
from faceprobe.config.schemas import DataConfig
from faceprobe.errors import DivergenceError, describe_error
from faceprobe.runs.code_aliases import use_code_aliases
from faceprobe.runs.crashes import skip_after_crash
from faceprobe.runs.failures import JobFailure, clear_failures, record_failure
from faceprobe.runs.trials import SearchTrial, record_trial
from faceprobe.runs.user_code import make_importable

_GC_INTERVAL_SECONDS = 2


class SweepJob(NamedTuple):
    """The number and the swept settings of one job in a Hydra sweep, for progress messages.

    Attributes:
        number: The job's 1-based index in the sweep.
        settings: The job's swept overrides, separated by spaces, such as `head=arcface seed=1`.
    """

    number: int
    settings: str


class JobOutcome(NamedTuple):
    """How one job ended.

    Attributes:
        result: Its result, or None if it failed.
        value: Its `optimized_metric`, or None if it failed or computes no scores.
        error: The message of its failure, or None.
        has_diverged: Whether it failed with a `DivergenceError`.
    """

    result: Result | None
    value: float | None = None
    error: str | None = None
    has_diverged: bool = False


class JobObserver:
    """The base class for callbacks on the start and end of jobs, for example to print progress.

    Its methods do nothing by default. The `on_job_*` methods run in the job's process.

    Attributes:
        configures_logging: Whether Hydra should apply its logging configuration.
    """

    configures_logging = False

    def on_launch_start(self, invocation: Invocation) -> None:
        """Handle the start of a command. Called before the jobs of `invocation` are launched."""

    def on_message(self, text: str) -> None:
        """Handle a line of `text` about the progress of a command that launches jobs in batches."""

    def on_job_start(self, job: SweepJob | None) -> None:
        """Handle the start of a job. `job` identifies it within a sweep, and is None otherwise."""

    def on_job_end(self, job: SweepJob, result: Result, value: float | None) -> None:
        """Handle the success of a job in a sweep.

        Args:
            job: The job's number and swept overrides.
            result: The job's output directory, scores and summary.
            value: The value of the job's `optimized_metric`, or None if it computes no scores.
        """

    def on_job_failure(self, job: SweepJob, error: Exception) -> None:
        """Handle the `error` that a sweep's `job` raised. The remaining jobs still run."""


def execute_command(cfg: RunConfig) -> Result:
    """Run the command `cfg.command` in this process, and return its result.

    If torch is already imported, the state of its CPU random number generator is restored after.
    """
    command = import_command(cfg.command)
    torch = sys.modules.get("torch")
    with (
        torch.random.fork_rng(devices=[]) if torch else nullcontext(),
        use_code_aliases(cfg.run_dir, cfg.read_same_as),
    ):
        result = command.function(cfg)
    if isinstance(cfg, DataConfig):
        cfg.cache.enforce_limit()
    return result


@dataclass
class HydraTask:
    """The callable that Hydra invokes to run each job.

    A call returns the value of `optimized_metric` for the sweeper. If a job of a sweep fails, the
    failure is recorded and the call returns the worst possible value, an infinity.

    Attributes:
        invocation_id: A random ID that distinguishes the failures of this invocation from earlier
            ones in the same run directory.
        result: The job's result, outside a sweep. None in a sweep or after an error.
        error: The exception that the job raised, outside a sweep. `launch_jobs` re-raises it, so
            that it is not reported as a configuration error.
    """

    invocation: Invocation
    observer: JobObserver
    invocation_id: str = field(default_factory=lambda: secrets.token_hex(8))
    result: Result | None = None
    error: Exception | None = None
    _last_gc_time: float = field(default_factory=time.time)

    def __call__(self, composed: DictConfig) -> float | None:
        outcome = self.run_job(composed)
        if outcome.error is not None and self.invocation.is_sweep:
            return -inf if self.invocation.direction == "maximize" else inf
        return outcome.value

    def run_job(self, composed: DictConfig) -> JobOutcome:
        """Run the job that Hydra has `composed`, and return how it ended."""
        invocation, hydra_node = self.invocation, HydraConfig.get()
        overrides = [override.lstrip("+") for override in hydra_node.overrides.task]
        swept = [item for item in overrides if item.partition("=")[0] in invocation.sweep_values]
        job = None
        if invocation.is_sweep:
            job = SweepJob(int(hydra_node.job.num) + 1, " ".join(swept))
        self.observer.on_job_start(job)
        config: Any = OmegaConf.to_container(composed)
        settings = invocation.schema.select_hashed_settings(config)
        arguments = " ".join(item for item in overrides if not item.startswith("name="))
        try:
            with skip_after_crash(invocation.run_dir, arguments) if job else nullcontext():
                result, value = self._resolve_and_execute(composed, hydra_node)
        except Exception as error:
            has_diverged = isinstance(error, DivergenceError)
            outcome = JobOutcome(None, error=describe_error(error), has_diverged=has_diverged)
            if job is None:
                self.error = error
                return outcome
            self.observer.on_job_failure(job, error)
            is_scored = has_diverged and bool(invocation.tuned_keys)
            failure = JobFailure(arguments, describe_error(error), self.invocation_id, is_scored)
            record_failure(invocation.run_dir, settings, failure)
            return outcome
        clear_failures(invocation.run_dir, settings, self.invocation_id)
        if job:
            if invocation.direction and value is not None and isfinite(value):
                trial = SearchTrial(*job, value, result.folder.name)
                record_trial(invocation.run_dir, self.invocation_id, trial)
            self.observer.on_job_end(job, result, value)
            self._collect_garbage()
        else:
            self.result = result
        return JobOutcome(result, value)

    def _collect_garbage(self) -> None:
        """Run `gc.collect()`, at most once every `_GC_INTERVAL_SECONDS`.

        Reference cycles between a finished job's trainer and model can hold gigabytes. The rate is
        limited because a collection takes as long as a small job.
        """
        if time.time() - self._last_gc_time >= _GC_INTERVAL_SECONDS:
            gc.collect()
            self._last_gc_time = time.time()

    def _resolve_and_execute(
        self, composed: DictConfig, hydra_node: Any
    ) -> tuple[Result, float | None]:
        invocation = self.invocation
        make_importable(invocation.catalog.config_dirs)  # A launcher may use a new process.
        with translate_hydra_errors(invocation.catalog, invocation.command):
            require_command(composed, invocation.command)
            cfg = resolve_config(
                composed, invocation.schema, invocation.catalog, hydra_node, invocation.sweep_values
            ).with_context(command_line=invocation.command_line, tuned_keys=invocation.tuned_keys)
        result, config = execute_command(cfg), cfg.to_dict()
        if result.results.empty or not (result_spec := cfg.find_result_spec(config)):
            return result, None
        return result, result_spec.compute_objective(result.results, config["optimized_metric"])
