"""Writes job directories without training, and reads the tables of a report."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from faceprobe.runs.jobs import Job, JobRecord
from faceprobe.runs.results import read_csv, write_csv
from faceprobe.storage.atomic import write_json
from tests.helpers import TRAIN_ARGUMENTS, save_synthetic_face

ONE_EPOCH_ARGUMENTS = *TRAIN_ARGUMENTS, "trainer.max_epochs=1"
SPECIAL_CHARACTER_NAMES = ["<script>", "=1+1", "a_b&c", "$x^{$ [50%] #|\\"]
DEFAULT_SETTINGS = {
    "dataset.name": "synthetic",
    "backbone.name": "vgg_mini",
    "head.name": "softmax",
    "batch_size": 4,
}


def write_training_job(
    settings=None,
    *,
    seed=0,
    split=None,
    error_count=None,
    metrics=None,
    is_finished=True,
    derived_settings=None,
    is_tuned=False,
):
    """Write a finished one-epoch job with random scores under outputs/a.

    Args:
        settings: Overrides of `DEFAULT_SETTINGS`, by dotted key.
        seed: The job's seed.
        split: The fingerprint of its split. Default: one for each seed.
        error_count: How many of its 100 validation images, of 5 identities, are misclassified.
        metrics: The values of other logged metrics, by name.
        is_finished: If False, the job has only its `job.json`, as after an error in training.
        derived_settings: Further settings, which the user did not set.
        is_tuned: Whether `faceprobe compare` launched it.
    """
    derived_settings = derived_settings or {}
    record = JobRecord(
        "train",
        settings=DEFAULT_SETTINGS | (settings or {}) | derived_settings | {"seed": seed},
        inputs={"images": "images", "model": f"model{seed}", "split": split or f"split{seed}"},
        epochs=1,
        facts={"images": 200, "test_to_train": {"val": 1.0}, "derived": list(derived_settings)}
        | {"is_tuned": is_tuned},
        provenance={
            "started": datetime.now(UTC).isoformat(),
            "hardware": "CPU",
            "versions": {"faceprobe": "0", "torch": "0"},
        },
    )
    directory = Path("outputs/a", record.job_hash)
    if not is_finished:
        write_json(directory / "job.json", asdict(record))
        return
    rng = np.random.default_rng(int(record.job_hash, 16))
    if error_count is None:
        error_count = rng.integers(10, 30)
    image_scores = {
        "val_error": 100.0 * (rng.permutation(100) < error_count),
        "val_loss": rng.uniform(0, 2, 100),
        "map": rng.uniform(50, 100, 100),
    }
    images = {"path": range(100), "identity": list("abcde") * 20}
    outcomes = pd.DataFrame({"epoch": 1, "subset": "val", **images, **image_scores})
    rows = [
        *(("val", metric, scores.mean()) for metric, scores in image_scores.items()),
        ("val", "active/relu1", rng.uniform(40, 60)),
        *(("val", metric, value) for metric, value in (metrics or {}).items()),
        ("train", "train_error", rng.uniform(0, 10)),
    ]
    results = pd.DataFrame(rows, columns=["subset", "metric", "value"])

    write_csv(directory / "results.csv", results.assign(dataset="synthetic", method="m", epoch=1))
    write_csv(directory / "outcomes.csv", outcomes)
    Job(directory, record).finish()


def write_pair_list(filename, image_directory):
    """Write a list of 8 pairs in 2 folds, of faces that no synthetic training set of 5 has."""
    rows = []
    for index in range(4):
        paths = [
            save_synthetic_face(image_directory / f"{identity}_{image}.png", identity, image)
            for identity, image in ((10 + index, 0), (10 + index, 1), (20 + index, 0))
        ]
        rows += [(paths[0], paths[1], 1, index % 2), (paths[0], paths[2], 0, index % 2)]
    pd.DataFrame(rows, columns=["path1", "path2", "same", "fold"]).to_csv(filename, index=False)


def read_report_table(run_name, table_name="comparisons"):
    return read_csv(Path("outputs", run_name, "tables", f"{table_name}.csv"))
