"""Records the score and the directory of each trial of one hyperparameter search.

The trials can run in other processes, and a run directory can hold the jobs of several searches.
"""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from faceprobe.storage.atomic import write_json

_TRIALS_DIRECTORY_NAME = ".trials"


@dataclass(frozen=True)
class SearchTrial:
    """One finished job of an optimizing sweeper, such as Optuna.

    Attributes:
        number: The job's 1-based index in the search.
        settings: The job's swept overrides, separated by spaces.
        value: The job's `optimized_metric`.
        directory_name: The name of the job's directory in the run directory.
    """

    number: int
    settings: str
    value: float
    directory_name: str


def record_trial(run_directory: Path, invocation_id: str, trial: SearchTrial) -> None:
    """Write `trial` under `run_directory`, for the search that `invocation_id` identifies."""
    directory = run_directory / _TRIALS_DIRECTORY_NAME / invocation_id
    write_json(directory / f"{trial.number}.json", asdict(trial))


def pop_trials(run_directory: Path, invocation_id: str) -> list[SearchTrial]:
    """Return the trials of the search `invocation_id` in order, and delete their records."""
    directory = run_directory / _TRIALS_DIRECTORY_NAME / invocation_id
    trials = [SearchTrial(**json.loads(path.read_bytes())) for path in directory.glob("*.json")]
    shutil.rmtree(directory, ignore_errors=True)
    return sorted(trials, key=lambda trial: trial.number)
