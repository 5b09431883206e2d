"""Identifies the seed and the data split of each score, and averages scores by seed or split."""

import pandas as pd

from faceprobe.reporting.finished_jobs import FinishedJob
from faceprobe.storage.digests import compute_digest

SEED_COLUMNS = ("trained_seed", "model_seed")


def add_pairing_columns(job: FinishedJob) -> pd.DataFrame:
    """Return the results of `job`, with added columns for pairing its runs with other jobs' runs.

    - `trained_seed`, `trained_split`: the seed and data split that trained the loaded checkpoint.
    - `model_seed`: the seed with which the job itself initialized or trained its model.
    - `test_set`: a hash that identifies the test images.
    - `pairing`: the seeds and splits concatenated into one string, which identifies a run.
    - `model`, `job`: a hash of the model, and the job's directory.
    - `test_to_train`: the test set size divided by the training set size.
    """
    results, record = job.results, job.record
    training = record.facts.get("training") or {}
    # Outside training, the seed affects only the split and the initialization of the model.
    seed = record.settings["seed"] if job.has_epochs else record.facts.get("model_seed")
    model_origin = {
        "trained_seed": training.get("seed", ""),
        "trained_split": training.get("split", ""),
        "model_seed": "" if seed is None else str(seed),
    }
    split = results["split"].astype(object).fillna("").astype(str) if "split" in results else ""
    # Equal seeds give equal splits only if the split settings are equal too, so use the digest.
    split_digest = compute_digest(record.inputs.get("split"))[:12]
    ratio_keys = results.get("subset", results.get("training_images", pd.Series("", results.index)))
    ratios = ratio_keys.astype(str).map(record.facts.get("test_to_train", {}))
    return results.assign(
        **model_origin,
        test_set=split_digest + (split if job.result_spec.outcomes_filename else ""),
        pairing=" ".join([*model_origin.values(), split_digest]) + split,
        model=record.inputs.get("model", ""),
        job=str(job.directory),
        test_to_train=ratios.astype(float),
    )


def get_repeat_column(rows: pd.DataFrame) -> str:
    """Return the name of the column of the score table `rows` that distinguishes repeated runs.

    This is the first of `SEED_COLUMNS` that has several values. If no seed varies, it is `pairing`,
    which then distinguishes the data splits.
    """
    return next((column for column in SEED_COLUMNS if rows[column].nunique() > 1), "pairing")


def get_repeat_unit(rows: pd.DataFrame, has_epochs: bool) -> str:
    """Return `seed` if the runs in the score table `rows` differ in their seed, or else `split`.

    `has_epochs` states that the scores are from training. In that case a single run also gives
    `seed`.
    """
    is_single_run = has_epochs and rows.pairing.nunique() == 1
    return "seed" if get_repeat_column(rows) in SEED_COLUMNS or is_single_run else "split"


def compute_repeat_means(rows: pd.DataFrame) -> pd.Series:
    """Return the mean of `rows.value` for each seed or, if no seed varies, for each data split."""
    return rows.groupby(get_repeat_column(rows), sort=False).value.mean()


def compute_seed_means(rows: pd.DataFrame) -> pd.Series:
    """Return the mean of `rows.value` for each seed, over its data splits and folds.

    A model that depends on no seed, such as a published one, gives a single value.
    """
    return rows.groupby(list(SEED_COLUMNS)).value.mean()
