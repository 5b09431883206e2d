"""Finalizes a sweep: writes its report, and finds its best trial and its failed jobs."""

import shlex
from contextlib import suppress
from pathlib import Path

import pandas as pd

from faceprobe.commands.result import Result
from faceprobe.config.composition import Invocation
from faceprobe.errors import CorruptFileError
from faceprobe.reporting.tables import Table
from faceprobe.resources import get_global_rank
from faceprobe.runs.crashes import clear_crashes
from faceprobe.runs.failures import read_failures
from faceprobe.runs.jobs import RECORD_FILENAME, read_record, verify_job_checksums
from faceprobe.runs.results import RESULTS_FILENAME, read_csv
from faceprobe.runs.trials import pop_trials
from faceprobe.runs.wandb_logger import OFFLINE_RUNS_GLOB


def finalize_sweep(invocation: Invocation, invocation_id: str) -> Result:
    """Return the combined result of a finished sweep, and write its report if it has scores.

    The result has the scores of all finished jobs in the run directory, and the best trial (of an
    optimizing sweeper) and the failures that were recorded with `invocation_id`.
    """
    run_dir, summary = invocation.run_dir, list[Table | str]()
    if get_global_rank():
        return Result(run_dir)
    clear_crashes(run_dir)
    if "optimized_metric" in invocation.schema.model_fields:
        from faceprobe.reporting.report import write_report

        summary += write_report(run_dir, invocation.comparison, strict=False).build_summary()
    summary += describe_offline_runs(run_dir)

    tables = _read_finished_results(run_dir, invocation.command)
    best_directory = None
    if trials := pop_trials(run_dir, invocation_id):
        select_best = max if invocation.direction == "maximize" else min
        best = select_best(trials, key=lambda trial: trial.value)
        best_directory = run_dir / best.directory_name
        summary += [
            f"Best trial: {best.settings}, with {invocation.metric} {best.value:.4g}",
            f"Its files: {best_directory}",
        ]
    results = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    failures = [item for item in read_failures(run_dir) if item.invocation == invocation_id]
    return Result(run_dir, results, summary, best_directory, failures)


def describe_offline_runs(run_dir: Path) -> list[str]:
    """Return a line with the command that uploads the offline wandb runs in `run_dir`, if any."""
    if not any(run_dir.glob(f"*/{OFFLINE_RUNS_GLOB}")):
        return []
    return [f"To see it in wandb: wandb sync {shlex.quote(str(run_dir))}/*/{OFFLINE_RUNS_GLOB}"]


def _read_finished_results(run_dir: Path, command: str) -> list[pd.DataFrame]:
    """Return the results of each finished job of `command` in `run_dir`."""
    tables = []
    for directory in sorted(path.parent for path in run_dir.glob(f"*/{RECORD_FILENAME}")):
        with suppress(CorruptFileError):  # The report names the corrupt files.
            record = read_record(directory)
            if record and record.finished and record.command == command:
                verify_job_checksums(directory, record)
                tables.append(read_csv(directory / RESULTS_FILENAME))
    return tables
