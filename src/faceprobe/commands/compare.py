"""`faceprobe compare`: tunes methods alike, then tests their difference on fresh seeds.

Every step follows from the settings and from finished jobs, so repeating the command resumes it.
"""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from itertools import batched
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from faceprobe.commands.comparison_plan import ComparisonPlan, plan_comparison
from faceprobe.commands.hydra_task import JobOutcome
from faceprobe.commands.job_batches import BatchLauncher, JobSettings
from faceprobe.commands.result import Result
from faceprobe.commands.sweeps import describe_offline_runs
from faceprobe.commands.tuning import TrialScore, tune_methods
from faceprobe.config.comparison_schema import CompareConfig
from faceprobe.config.search_space import Trial
from faceprobe.errors import CorruptFileError, require
from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.reporting.finished_jobs import read_jobs
from faceprobe.reporting.report import REPORT_OUTPUT_NAMES, write_report
from faceprobe.reporting.tuned_comparison import (
    COMPARISON_FILENAME,
    SeedRun,
    TunedComparison,
    TunedMethod,
    TuningTrial,
    decide_comparisons,
    read_tuned_comparison,
)
from faceprobe.runs.crashes import clear_crashes
from faceprobe.runs.metric_specs import Metric
from faceprobe.runs.results import write_csv
from faceprobe.storage.digests import compute_digest

TUNING_FILENAME = "tuning.csv"


def compare(cfg: CompareConfig, launcher: BatchLauncher) -> Result:
    """Tune and confirm the methods that the command line of `launcher` sweeps, and report on them.

    `cfg` has the settings of the first method.
    """
    plan = plan_comparison(launcher)
    launcher.observer.on_message(plan.describe_job_counts())
    record = TunedComparison(
        dataset=cfg.dataset.name,
        metric_key=plan.metric_key,
        tuning_metric_key=plan.tuning_metric_key,
        test_fraction=plan.test_fraction,
        margin=cfg.margin,
        methods=_tune(plan, launcher),
    )
    if archive := _archive_earlier_comparison(cfg.run_dir, record, cfg.max_seeds):
        launcher.observer.on_message(
            f"This replaces another comparison named {cfg.name}. Its report is kept in {archive}."
        )
    write_csv(cfg.run_dir / TUNING_FILENAME, _build_tuning_table(record))
    for look in plan.looks:
        seeds = range(cfg.seed + len(record.methods[0].runs), cfg.seed + look.seed_count)
        launcher.observer.on_message(f"Confirming on seeds {seeds[0]} to {seeds[-1]}.")
        winners = [(method.label, method.winner.values) for method in record.methods]
        outcomes = _run_seeds(
            plan, launcher, winners, seeds, plan.confirmation_settings, record.metric
        )
        for method, method_outcomes in zip(record.methods, outcomes, strict=True):
            method.runs += _to_seed_runs(method_outcomes, record.metric)
        record.looks.append(look)
        if all(item.stop_reason for item in decide_comparisons(record, read_jobs(cfg.run_dir)[0])):
            break
    record.save(cfg.run_dir)
    report = write_report(cfg.run_dir, replace(cfg.comparison, baseline=None, metric_names=()))
    summary = [*report.build_summary(), *describe_offline_runs(cfg.run_dir)]
    return Result(cfg.run_dir, report.results, summary)


def _archive_earlier_comparison(
    run_directory: Path, record: TunedComparison, max_seeds: int
) -> Path | None:
    """Copy the report of an earlier comparison that `record` does not continue up to `max_seeds`.

    Returns the directory of the copy, or None if `run_directory` has no such comparison.
    """
    try:
        earlier = read_tuned_comparison(run_directory)
    except CorruptFileError:
        return None
    if not earlier or (
        earlier.has_same_tuning(record) and earlier.looks[-1].seed_count <= max_seeds
    ):
        return None
    archive = run_directory / "replaced" / compute_digest(earlier.model_dump(mode="json"))[:10]
    if not (archive / COMPARISON_FILENAME).exists():  # It is copied last.
        archive.mkdir(parents=True, exist_ok=True)
        for name in (*REPORT_OUTPUT_NAMES, TUNING_FILENAME, COMPARISON_FILENAME):
            if (path := run_directory / name).is_dir():
                shutil.copytree(path, archive / name, dirs_exist_ok=True)
            elif path.exists():
                shutil.copy2(path, archive)
    return archive


def _tune(plan: ComparisonPlan, launcher: BatchLauncher) -> list[TunedMethod]:
    """Run the tuning trials of `plan`, and return each method with its trials and its winner."""
    trials_by_method: dict[str, list[TuningTrial]] = {label: [] for label in plan.methods}
    metric = TRAINING.get_metric(plan.tuning_metric_key)

    def run_trials(trials: list[Trial]) -> list[list[TrialScore]]:
        is_extension = any(trials_by_method.values())
        launcher.observer.on_message(
            "Extending the learning rate range." if is_extension else "Tuning."
        )
        candidates = [(label, values) for label in plan.methods for values in trials]
        outcomes = _run_seeds(
            plan, launcher, candidates, plan.tuning_seeds, plan.tuning_settings, metric
        )
        scores = []
        for (label, values), by_seed in zip(candidates, outcomes, strict=True):
            trial = TuningTrial(values=values, runs=_to_seed_runs(by_seed, metric))
            trials_by_method[label].append(trial)
            loss = fmean(map(_read_loss, by_seed.values()))
            scores.append(TrialScore(metric.spec.to_cost(trial.score), loss))
        return list(map(list, batched(scores, len(trials), strict=True)))

    winner_indices = tune_methods(plan.space, plan.cfg.tuning.max_extensions, run_trials)
    return [
        TunedMethod(
            label=label, trials=trials, winner_index=index, unused_keys=plan.unused_keys[label]
        )
        for (label, trials), index in zip(trials_by_method.items(), winner_indices, strict=True)
    ]


def _run_seeds(
    plan: ComparisonPlan,
    launcher: BatchLauncher,
    candidates: list[tuple[str, Trial]],
    seeds: range,
    settings: dict[str, Any],
    metric: Metric,
) -> list[dict[int, JobOutcome]]:
    """Train each (method label, tuned values) on each seed, and return its outcomes by seed.

    Every job gets the further `settings`, and its outcome has the value of `metric`.
    Only divergence counts against a method. Any other failure, such as a lack of memory, raises.
    """
    jobs = [
        JobSettings(plan.methods[label], settings | values | {"seed": seed})
        for label, values in candidates
        for seed in seeds
    ]
    outcomes = launcher.launch(jobs, list(plan.space.values), metric)
    clear_crashes(plan.cfg.run_dir)
    errors = [item.error for item in outcomes if item.error and not item.has_diverged]
    require(
        not errors,
        f"{len(errors)} of {len(jobs)} jobs failed, such as with: {errors and errors[0]}\n"
        f"To continue, remove the cause and repeat the command with name={plan.cfg.name}",
    )
    return [
        dict(zip(seeds, items, strict=True)) for items in batched(outcomes, len(seeds), strict=True)
    ]


def _to_seed_runs(outcomes: Mapping[int, JobOutcome], metric: Metric) -> list[SeedRun]:
    _, worst_score = metric.extreme_scores
    return [
        SeedRun(seed=seed, directory=item.result.folder.name, score=item.value)
        if item.result and item.value is not None
        else SeedRun(seed=seed, directory=None, score=worst_score)
        for seed, item in outcomes.items()
    ]


def _read_loss(outcome: JobOutcome) -> float:
    return TRAINING.compute_objective(outcome.result.results, "val_loss") if outcome.result else inf


def _build_tuning_table(record: TunedComparison) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "method": method.label,
            **trial.values,
            record.tuning_metric_key: trial.score,
            "seeds": len(trial.runs),
            "diverged": sum(run.directory is None for run in trial.runs),
            "chosen": trial is method.winner,
            "jobs": " ".join(run.directory for run in trial.runs if run.directory),
        }
        for method in record.methods
        for trial in method.trials
    )
