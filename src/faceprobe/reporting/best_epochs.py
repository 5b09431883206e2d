"""Finds the epoch that each training run's `best.ckpt` holds."""

from collections.abc import Iterable

import pandas as pd

from faceprobe.formatting import format_count
from faceprobe.reporting.studies import Study
from faceprobe.reporting.variants import Variant
from faceprobe.runs.metric_specs import HELD_OUT_PREFIX, Metric


def select_best_epochs(variant: Variant, metric: Metric) -> pd.DataFrame:
    """Return each run's row of `metric` at the epoch that its `checkpoints.monitor` selects."""
    best_epochs = _select_monitored_rows(variant)[["pairing", "epoch"]]
    return _select_metric_rows(variant, metric.key).merge(best_epochs)


def describe_initial_best_checkpoints(studies: Iterable[Study]) -> list[str]:
    """Return a note if any training run's `best.ckpt` holds the weights from before training."""
    variants = [
        variant
        for study in studies
        for variant in study.variants
        if study.has_epochs and variant.jobs[0].record.inputs.get("keeps_checkpoints", True)
    ]
    best_rows = {variant: _select_monitored_rows(variant) for variant in variants}
    initial_counts = {variant: sum(rows.epoch == 0) for variant, rows in best_rows.items()}
    labels = dict.fromkeys(variant.label for variant in variants if initial_counts[variant])
    if not labels:
        return []
    scope = ""
    if (run_count := sum(map(len, best_rows.values()))) > 1:
        runs = format_count(run_count, "run")
        scope = f" in {sum(initial_counts.values())} of {runs} ({'; '.join(labels)})"
    return [
        f"The best epoch is epoch 0{scope}: training never improved checkpoints.monitor, so "
        "best.ckpt holds the weights from before training."
    ]


def _select_monitored_rows(variant: Variant) -> pd.DataFrame:
    """Return each run's best row of the monitored metric. A tie goes to the earliest epoch."""
    settings = variant.resolved_settings
    # A job records these two settings only if they are not the defaults.
    rows = _select_metric_rows(variant, settings.get("checkpoints.monitor", "val_error"))
    is_minimized = settings.get("checkpoints.mode") != "max"
    ranked = rows.sort_values(["value", "epoch"], ascending=[is_minimized, True])
    return ranked.drop_duplicates("pairing")


def _select_metric_rows(variant: Variant, key: str) -> pd.DataFrame:
    scores = variant.scores
    keys = scores.metric.mask(scores.subset == "held_out", HELD_OUT_PREFIX + scores.metric)
    return scores[keys == key]
