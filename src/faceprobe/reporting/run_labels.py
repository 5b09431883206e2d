"""Labels the training jobs of a combined report by their run, in place of many settings.

Two runs often differ in a whole recipe. The settings that all jobs of a run share are then replaced
by one, `run.name`, which also makes the runs differ in exactly one setting, as a verdict requires.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from faceprobe.reporting.finished_jobs import RecordedJob
from faceprobe.reporting.report_jobs import ReportJobs
from faceprobe.reporting.settings import (
    Settings,
    describe_settings,
    format_setting_value,
    select_varying_settings,
)

_RUN_KEY = "run.name"


def label_jobs_by_run(jobs: ReportJobs) -> ReportJobs:
    """Return `jobs` with `run.name` in their methods, and a note on what each name stands for.

    Runs on a data set are left as they are if they differ in at most one setting.
    """
    runs_by_dataset: dict[str, dict[Path, list[RecordedJob]]] = defaultdict(dict)
    for job in (*jobs.finished, *jobs.failed):
        if job.record.command == "train":
            runs_by_dataset[job.dataset_name].setdefault(job.directory.parent, []).append(job)
    labels: dict[Path, tuple[str, Settings]] = {}
    notes = []
    for runs in runs_by_dataset.values():
        recipes = _select_recipes(runs)
        if len({key for recipe in recipes.values() for key in recipe}) > 1:
            for directory, recipe in recipes.items():
                name = _join_names([path for path in runs if recipes[path] == recipe], list(runs))
                labels |= {job.directory: (name, recipe) for job in runs[directory]}
                notes.append(f"{name} stands for: {describe_settings(recipe) or 'the defaults'}.")

    def add_label[T: RecordedJob](job: T) -> T:
        if job.directory not in labels:
            return job
        (name, recipe), facts = labels[job.directory], job.record.facts
        # A method's label omits the derived settings that it does not need.
        facts = facts | {
            "labels": facts.get("labels", {}) | {_RUN_KEY: name},
            "derived": [*facts.get("derived", ()), *recipe],
        }
        return replace(job, record=replace(job.record, facts=facts))

    return replace(
        jobs,
        finished=list(map(add_label, jobs.finished)),
        failed=list(map(add_label, jobs.failed)),
        notes=[*dict.fromkeys(notes), *jobs.notes],
    )


def _select_recipes(runs: dict[Path, list[RecordedJob]]) -> dict[Path, Settings]:
    """Return each run's values of the explicit settings that vary only between `runs`."""
    all_settings = [[_format_settings(job) for job in jobs] for jobs in runs.values()]
    swept_keys = {
        key
        for first, *others in all_settings
        for other in others
        for key, _ in first.items() ^ other.items()
    }
    methods = [job.method for jobs in runs.values() for job in jobs]
    explicit_keys = {
        key for method in methods for key in method.settings.keys() - method.derived_keys
    }
    recipes = select_varying_settings([settings[0] for settings in all_settings])
    return {
        directory: {key: recipe[key] for key in recipe if key in explicit_keys - swept_keys}
        for directory, recipe in zip(runs, recipes, strict=True)
    }


def _format_settings(job: RecordedJob) -> Settings:
    return {key: format_setting_value(value) for key, value in job.method.settings.items()}


def _join_names(directories: list[Path], all_directories: list[Path]) -> str:
    """Return one name for the runs in `directories`: their names, or paths if those repeat."""
    are_unique = len({path.name for path in all_directories}) == len(all_directories)
    return "+".join(path.name if are_unique else str(path) for path in directories)
