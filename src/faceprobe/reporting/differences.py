"""Estimates the score difference between two methods from runs paired by seed and data split."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from faceprobe.reporting.repeats import SEED_COLUMNS, get_repeat_column, get_repeat_unit
from faceprobe.reporting.statistics import (
    Estimate,
    compute_corrected_t_interval,
    compute_sign_flip_interval,
)
from faceprobe.reporting.studies import Study
from faceprobe.reporting.variance import VarianceComponents, estimate_random_effects_mean
from faceprobe.runs.metric_specs import Metric
from faceprobe.runs.results import PSEUDOVALUE_SUFFIX, read_csv

_RUN_KEYS = (*SEED_COLUMNS, "trained_split", "test_set")
# The columns that link a row of a job's results to the per-image scores that it averages.
_OUTCOME_JOIN_KEYS = ("subset", "epoch", "method", "distance", "training_images", "split")


@dataclass(frozen=True)
class PairedDifference:
    """The score of one method (the challenger) minus that of a baseline, over paired runs.

    Two runs are paired if they have the same seed and data split. A repeat is one seed or, if the
    seed does not vary, one data split.

    Attributes:
        estimate: The mean difference, with its confidence interval and p-value.
        repeat_differences: The (R,) mean difference in each of the R repeats.
        repeat_unit: What varies between repeats: `seed` or `split`.
        has_single_seed: Whether either model depends on a random seed, and the paired runs cover
            only one value of that seed.
        unpaired_run_count: The number of runs that are ignored, because the other method has no run
            with the same seed and data split.
        has_overlapping_splits: Whether the repeats are different train/test splits of the same
            images, and therefore are not independent.
        identity_count: The number of tested identities or, for a verification pair list, of folds.
            None if the estimate was computed without per-image or per-fold scores.
        variance: The variance of the mean difference, split into seed and identity components. None
            if `identity_count` is None or less than 2.
        has_random_splits: Whether the train/test splits are sampled at random, so that the user can
            add repeats by requesting more splits.
    """

    estimate: Estimate
    repeat_differences: np.ndarray
    repeat_unit: str
    has_single_seed: bool
    unpaired_run_count: int
    has_overlapping_splits: bool = False
    identity_count: int | None = None
    variance: VarianceComponents | None = None
    has_random_splits: bool = False


class DifferenceEstimator:
    """Estimates score differences between methods that were evaluated on the same data set.

    It caches each job's CSV file of per-image scores, so that all comparisons read it only once.
    """

    def __init__(self, study: Study) -> None:
        self.outcomes_filename = study.result_spec.outcomes_filename
        self.has_epochs = study.has_epochs
        self.jobs_by_directory = {
            str(job.directory): job for variant in study.variants for job in variant.jobs
        }
        self.outcome_cache: dict[str, pd.DataFrame] = {}

    def estimate_difference(
        self, challenger: pd.DataFrame, baseline: pd.DataFrame, metric: Metric
    ) -> PairedDifference | None:
        """Pair the runs of two methods by seed and data split, and estimate their score difference.

        Args:
            challenger: The scores of the method under test, with a row for each seed and split, as
                returned by `Variant.select_scores`.
            baseline: The scores of the method that it is compared with, in the same format.
            metric: The metric that both tables contain.

        Returns:
            The challenger's mean score minus the baseline's, with its confidence interval. None if
            the methods have no seed and split in common.
        """
        difference = self._estimate_unbounded_difference(challenger, baseline, metric)
        if difference is None:
            return None
        return replace(difference, estimate=difference.estimate.clip(metric.max_difference))

    def _estimate_unbounded_difference(
        self, challenger: pd.DataFrame, baseline: pd.DataFrame, metric: Metric
    ) -> PairedDifference | None:
        sides = challenger, baseline
        # A model that depends on no seed, such as a pretrained one, pairs with every seed.
        keys = [key for key in _RUN_KEYS if all((side[key] != "").any() for side in sides)]
        paired = _merge_paired_rows(_average_by_run(challenger), _average_by_run(baseline), keys)
        if paired.empty:
            return None
        repeat_column = get_repeat_column(paired)
        run_differences = paired.value - paired.value_baseline
        repeat_differences = run_differences.groupby(paired[repeat_column]).mean().to_numpy()
        test_to_train = np.nan_to_num(paired.test_to_train.mean())
        has_seed = (paired[list(SEED_COLUMNS)] != "").to_numpy().any()
        challenger_runs, baseline_runs = (set(side[keys].itertuples(index=False)) for side in sides)
        difference = PairedDifference(
            compute_corrected_t_interval(repeat_differences, test_to_train),
            repeat_differences,
            repeat_unit=get_repeat_unit(paired, self.has_epochs),
            has_single_seed=has_seed and repeat_column not in SEED_COLUMNS,
            unpaired_run_count=len(challenger_runs ^ baseline_runs),
            has_overlapping_splits=test_to_train > 0,
            has_random_splits="split" in challenger and metric.spec.resampling_unit == "identity",
        )
        if self.has_epochs and len(repeat_differences) == 1:
            # One training run gives no estimate of the variance between runs.
            return difference

        challenger_scores, baseline_scores = (self._load_image_scores(s, metric) for s in sides)
        if challenger_scores is None or baseline_scores is None:
            return difference
        identity_means = _merge_paired_rows(
            _average_by_identity(challenger_scores),
            _average_by_identity(baseline_scores),
            [*keys, "identity"],
        )
        image_count = None
        if metric.spec.is_binary:
            paired_scores = challenger_scores.merge(paired[keys].drop_duplicates())
            image_count = self._count_images(paired_scores)
        return _estimate_over_identities(
            difference, identity_means, repeat_column, metric, image_count
        )

    def _count_images(self, scores: pd.DataFrame) -> int:
        """Return the number of distinct test images (in verification, image pairs) in `scores`."""
        if self.outcomes_filename:
            return round(_get_weights(scores.drop_duplicates(["path", "identity"])).sum())
        facts = self.jobs_by_directory[scores.job.iloc[0]].record.facts
        return facts.get("pairs", facts["images"])

    def _load_image_scores(self, rows: pd.DataFrame, metric: Metric) -> pd.DataFrame | None:
        """Load the per-image values of `metric` for the runs whose mean scores are in `rows`.

        Verification has per-fold scores instead, so its fold number is used as the `identity`
        column.

        Returns:
            A row for each run and test image (or fold), or None if any job lacks such scores.
        """
        if not self.outcomes_filename:
            return rows.assign(identity=rows["split"]) if rows["split"].notna().all() else None
        tables = []
        for directory, job_rows in rows.groupby("job"):
            outcomes = self._read_outcome_table(str(directory), self.outcomes_filename)
            column = metric.name
            if "trial" in job_rows:
                column += f"_{job_rows.trial.iloc[0]:.0f}"
            if column not in outcomes:
                return None
            if column + PSEUDOVALUE_SUFFIX in outcomes:
                column += PSEUDOVALUE_SUFFIX
            join_keys = [key for key in _OUTCOME_JOIN_KEYS if key in outcomes]
            scores = outcomes.filter([*join_keys, "path", "identity", "weight", column])
            scores = scores.dropna(subset=column)
            scores = job_rows[[*_RUN_KEYS, *join_keys]].merge(scores)
            if scores.empty:
                return None
            tables.append(scores.rename(columns={column: "value"}))
        return pd.concat(tables)

    def _read_outcome_table(self, directory: str, filename: str) -> pd.DataFrame:
        if directory not in self.outcome_cache:
            path = Path(directory) / filename
            self.outcome_cache[directory] = read_csv(path) if path.exists() else pd.DataFrame()
        return self.outcome_cache[directory]


def average_outcomes(outcomes: pd.DataFrame, column: str, keys: list[str]) -> pd.DataFrame:
    """Return the weighted mean (`value`) and the total weight (`image_count`) of each group.

    Args:
        outcomes: Per-image scores. Similar images share one unit of the optional column `weight`.
        column: The column of the scores.
        keys: The columns that define the groups, which index the result.
    """
    weights = _get_weights(outcomes)
    weighted = outcomes.assign(total=outcomes[column] * weights, image_count=weights)
    sums = weighted.groupby(keys)[["total", "image_count"]].sum()
    return pd.DataFrame({"value": sums.total / sums.image_count, "image_count": sums.image_count})


def _get_weights(outcomes: pd.DataFrame) -> np.ndarray:
    return outcomes.reindex(columns=["weight"]).weight.fillna(1).to_numpy()


def _estimate_over_identities(
    difference: PairedDifference,
    means: pd.DataFrame,
    repeat_column: str,
    metric: Metric,
    image_count: int | None,
) -> PairedDifference:
    """Return `difference` with a confidence interval that includes the variance across identities.

    Args:
        difference: The difference as estimated from only the mean score of each run.
        means: The mean score of both methods, with a row for each pair of runs and each identity.
        repeat_column: The column of `means` that identifies the seed or the data split.
        metric: The compared metric.
        image_count: The number of distinct test images if each scores either 0 or 100, else None.
    """
    if metric.spec.is_macro_averaged:
        means["image_count"] = 1
    means["weight"] = means.image_count / means.groupby("pairing").image_count.transform("sum")
    means["total"] = means.weight * (means.value - means.value_baseline)
    sums = means.groupby([repeat_column, "identity"])[["total", "weight"]].sum()
    sums = sums.unstack(fill_value=0)
    totals, weights = sums["total"].to_numpy(), sums["weight"].to_numpy()
    repeat_count, identity_count = totals.shape
    difference = replace(difference, identity_count=identity_count)
    if identity_count < 2:
        return replace(difference, estimate=Estimate(difference.estimate.mean))
    estimate, variance = estimate_random_effects_mean(totals, weights, image_count)
    if variance.is_zero and abs(estimate.mean) < 1e-9:
        estimate = Estimate(0, p_value=1.0)
    elif repeat_count == 1 and metric.spec.is_macro_averaged:
        estimate = compute_sign_flip_interval(totals[0] / weights[0])
    return replace(difference, estimate=estimate, variance=variance)


def _average_by_run(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.groupby(list(_RUN_KEYS), as_index=False)[["value", "test_to_train"]].mean()


def _average_by_identity(scores: pd.DataFrame) -> pd.DataFrame:
    return average_outcomes(scores, "value", [*_RUN_KEYS, "identity"]).reset_index()


def _merge_paired_rows(
    challenger: pd.DataFrame, baseline: pd.DataFrame, keys: list[str]
) -> pd.DataFrame:
    """Inner-join the score tables of two methods on `keys`, their common seed and split columns.

    The baseline's other columns get the suffix `_baseline`. A seed or split column that is not in
    `keys` is filled from whichever table has a value. A new `pairing` column identifies each pair
    of runs.
    """
    paired = challenger.merge(baseline, on=keys, suffixes=("", "_baseline"))
    paired["pairing"] = ""
    for key in _RUN_KEYS:
        if key not in keys:
            paired[key] += paired[f"{key}_baseline"]
        paired["pairing"] += paired[key] + " "
    return paired
