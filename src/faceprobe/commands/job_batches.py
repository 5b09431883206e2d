"""Launches batches of jobs on Hydra's launcher, for a command that chooses its jobs as it goes.

Hydra's sweepers work the same way, but only a package under `hydra_plugins` can be one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from faceprobe.commands.hydra_task import HydraTask, JobObserver, JobOutcome
from faceprobe.commands.registry import import_command
from faceprobe.config.composition import Invocation
from faceprobe.config.overrides import to_hydra_overrides, to_override_strings
from faceprobe.config.resolve import resolve_config
from faceprobe.config.run_schema import RunConfig
from faceprobe.errors import require
from faceprobe.field_traits import collect_traits
from faceprobe.hydra_internals import Hydra, create_launcher
from faceprobe.reporting.labels import format_metric_name
from faceprobe.runs.metric_specs import Metric


@dataclass(frozen=True)
class JobSettings:
    """What sets one job apart from the command line that all jobs share.

    Attributes:
        swept: Its value of each swept setting, by key, in Hydra's override grammar.
        values: Further settings by key, as Python values.
    """

    swept: Mapping[str, str]
    values: Mapping[str, Any]


@dataclass(frozen=True)
class BatchLauncher:
    """Runs jobs of `invocation.schema.job_command` with the settings of `invocation`.

    Attributes:
        invocation: The prepared command line of the command that chooses the jobs.
        hydra: The Hydra instance that composes the jobs' configurations.
        observer: Is notified of each batch and job.
    """

    invocation: Invocation
    hydra: Hydra
    observer: JobObserver

    def resolve_base_settings(self) -> RunConfig:
        """Return the choosing command's settings, with the first value of each swept setting."""
        sweep_values = self.invocation.sweep_values
        for key, values in sweep_values.items():
            require(values, f"{key} is swept over a range. List its values, as in {key}=0.1,0.5.")
        return self.resolve_settings(
            JobSettings({key: sweep_values[key][0] for key in sweep_values}, {})
        )

    def resolve_settings(self, job: JobSettings) -> RunConfig:
        """Return the validated settings of the choosing command, with those of `job` applied."""
        invocation = self.invocation
        cfg = self.hydra.compose_config(
            invocation.config_name, self._list_overrides(job), RunMode.RUN
        )
        HydraConfig.instance().set_config(cfg)  # Interpolations such as ${hydra:...} read it.
        return resolve_config(
            cfg, invocation.schema, invocation.catalog, cfg.hydra, invocation.sweep_values
        )

    def launch(
        self, jobs: Sequence[JobSettings], tuned_keys: Sequence[str], metric: Metric
    ) -> list[JobOutcome]:
        """Run `jobs`, in parallel if the launcher does so, and return the outcome of each.

        Args:
            jobs: The settings of each job.
            tuned_keys: The keys in `JobSettings.values` that are tuned. With `seed` and the swept
                ones, they name a job in progress lines and in loggers.
            metric: The metric whose value each outcome has.
        """
        invocation, command = self.invocation, str(self.invocation.schema.job_command)
        schema = import_command(command).schema
        extra_keys = invocation.schema.model_fields.keys() - schema.model_fields.keys()
        common_values = {"command": command, "optimized_metric": metric.key}
        deletions, overrides = [f"~{key}" for key in sorted(extra_keys)], []
        for job in jobs:
            items = self._list_overrides(replace(job, values={**job.values, **common_values}))
            kept = [item for item in items if _get_key(item).partition(".")[0] not in extra_keys]
            overrides.append(kept + deletions)
        sweep_values = {**invocation.sweep_values, **{key: [] for key in (*tuned_keys, "seed")}}
        batch = replace(
            invocation,
            command=command,
            schema=schema,
            sweep_values=sweep_values,
            tuned_keys=tuned_keys,
            metric=format_metric_name(metric),
            job_count=len(jobs),
        )
        self.observer.on_launch_start(batch)
        launcher = create_launcher(
            self.hydra, self._compose_launcher_config(), HydraTask(batch, self.observer).run_job
        )
        return [item.return_value for item in launcher.launch(overrides, initial_job_idx=0)]

    def _compose_launcher_config(self) -> DictConfig:
        invocation = self.invocation
        return self.hydra.compose_config(
            invocation.config_name,
            invocation.overrides,
            RunMode.MULTIRUN,
            self.observer.configures_logging,
        )

    def _list_overrides(self, job: JobSettings) -> list[str]:
        """Return the command line's overrides, with those of `job` replacing any of equal key."""
        invocation = self.invocation
        prefixed_keys = {_get_key(item): item.partition("=")[0] for item in invocation.overrides}
        swept = [f"{prefixed_keys.get(key, key)}={value}" for key, value in job.swept.items()]
        values = to_hydra_overrides(
            to_override_strings(job.values), collect_traits(invocation.schema), is_sweep=False
        )
        replaced_keys = {*job.swept, *job.values}
        shared = [
            item
            for item in invocation.overrides
            if _get_key(item) not in replaced_keys
            and not _get_key(item).startswith(("hydra.", "hydra/"))
        ]
        return [*shared, *swept, *values]


def _get_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
