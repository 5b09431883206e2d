"""Writes the directories of `verify` and `identify` jobs with given scores, without any model."""

from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from faceprobe.runs.jobs import Job, JobRecord
from faceprobe.runs.results import write_csv

RUN_DIRECTORY = Path("outputs/a")


def write_scoring_job(
    model, dataset, scores, *, seed=None, settings=None, rows=(), tables=None, cost=None
):
    """Write a finished job under outputs/a: of `identify` if `scores` has rank_1, else of `verify`.

    Args:
        model: A published backbone's name or, with `seed`, the head of a trained IResNet, which
            `+ACTIVATION` may follow.
        dataset: The data set's name.
        scores: The value of each metric. A list holds one value for each fold.
        seed: The training seed of the checkpoint, or None for a published model.
        settings: Further settings. `crop.method` counts as a default, and any other as explicit.
        rows: Further rows of results.csv, such as those of subgroups.
        tables: Further CSV files, by name.
        cost: (parameters, FLOPs, latency, hardware).
    """
    facts = {"images": 100, "versions": {"embedding": ""}, "derived": ["crop.method"]}
    model_settings = {"backbone.name": model, "checkpoint": None, "crop.method": "yunet"}
    if seed is not None:
        head, _, activation = model.partition("+")
        training = {"backbone.name": "iresnet", "head.name": head, "crop.method": "yunet"}
        training["activation.name"] = activation or "native"
        facts["training"] = {"settings": training, "derived": ["crop.method", "activation.name"]}
        facts["training"] |= {"seed": f"/{seed}", "split": "", "stage": "last"}
        model_settings |= {"backbone.name": "iresnet", "checkpoint": f"{model}{seed}"}
    if cost:
        names = "parameter_count", "flop_count", "latency_ms", "hardware"
        facts["cost"] = {"embedding": dict(zip(names, cost, strict=True))}
    record = JobRecord(
        "identify" if "rank_1" in scores else "verify",
        settings={"dataset.name": dataset} | model_settings | (settings or {}),
        inputs={"images": dataset, "model": f"{model}{seed}"},
        facts=facts,
        provenance={
            "started": datetime.now(UTC).isoformat(),
            "hardware": "CPU",
            "versions": {"faceprobe": "0", "torch": "0"},
        },
    )
    score_rows = [
        {"metric": metric, "value": value, "split": fold if isinstance(values, list) else None}
        for metric, values in scores.items()
        for fold, value in enumerate(values if isinstance(values, list) else [values])
    ]
    results = pd.DataFrame([*score_rows, *rows]).assign(dataset=dataset, method="embedding")
    directory = RUN_DIRECTORY / record.job_hash
    for filename, table in {"results.csv": results, **(tables or {})}.items():
        write_csv(directory / filename, pd.DataFrame(table).assign(method="embedding"))
    Job(directory, record).finish()


def build_subgroup_rows(accuracies):
    """Return the rows of `subgroup=sex`, given each subgroup's accuracy. Intervals are 4 wide."""
    rows = [
        {"subset": f"sex={name}", "metric": "accuracy", "value": value, "count": 50}
        | {"lower_bound": value - 3, "upper_bound": value + 1}
        for name, value in accuracies.items()
    ]
    errors = [100 - value for value in accuracies.values()]
    rows.append(
        {"subset": "sex", "metric": "skewed_error_ratio", "value": max(errors) / min(errors)}
    )
    return [row | {"subgroup": "sex"} for row in rows]
