"""Creates the charts and the printed score table for a single evaluation job."""

from collections.abc import Sequence

import pandas as pd

from faceprobe.commands.result import Result
from faceprobe.reporting.best_epochs import describe_initial_best_checkpoints
from faceprobe.reporting.figures import build_study_charts
from faceprobe.reporting.finished_jobs import FinishedJob
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.studies import Study, group_studies
from faceprobe.reporting.subgroup_tables import build_subgroup_tables
from faceprobe.reporting.summaries import build_job_table
from faceprobe.reporting.tables import Table
from faceprobe.runs.jobs import Job
from faceprobe.runs.results import RESULTS_FILENAME, read_csv


def save_charts(job: Job, results: pd.DataFrame) -> None:
    """Plot the scores in `results`, and save the charts in `job.directory`."""
    for chart in build_study_charts([_build_study(job, results)], DisplayNames()):
        chart.save(job.directory)


def load_result(job: Job, notes: Sequence[str] = ()) -> Result:
    """Read the `results.csv` of `job`, and return it as a `Result` with a printable summary.

    `notes` are caveats about the scores, which are printed before the score table.
    """
    results, was_finished = read_csv(job.directory / RESULTS_FILENAME), job.record.finished
    location = f"{'Already finished' if was_finished else 'Files'}: {job.directory}"
    study = _build_study(job, results)
    notes = [*notes, *describe_initial_best_checkpoints([study])]
    tables = [build_job_table(study), *build_subgroup_tables([study], DisplayNames())]
    summary: list[Table | str] = [*notes, *tables, location]
    return Result(job.directory, results, summary, notes=notes, was_finished=was_finished)


def _build_study(job: Job, results: pd.DataFrame) -> Study:
    return group_studies([FinishedJob(job.directory, job.record, results)])[0]
