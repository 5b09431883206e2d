import numpy as np
import pandas as pd
import pytest
from scipy import stats

from faceprobe import MetricSpec, UserError
from faceprobe.evaluation.subgroups import estimate_mean, select_subgroups, summarize_subgroups
from faceprobe.runs.metric_specs import Metric

ACCURACY = Metric("score", "val", MetricSpec("score", "maximize", is_binary=True))


def test_the_summaries_equal_published_figures_on_rfw():
    """The figures are from the repository RafaelMMamede/Fairness_OCFR."""
    accuracies = np.array([92.4833, 92.6667, 95.1833, 93.6333])
    summaries = summarize_subgroups(accuracies, ACCURACY.spec)
    assert summaries == pytest.approx(
        {"group_mean": 93.49165, "group_deviation": 1.0699, "skewed_error_ratio": 1.5606}, abs=1e-4
    )
    error_summaries = summarize_subgroups(100 - accuracies, MetricSpec("error", "minimize"))
    assert error_summaries["skewed_error_ratio"] == pytest.approx(1.5606, abs=1e-4)


@pytest.mark.parametrize("accuracies", [[100, 90], [90], [90, np.nan]])
def test_an_undefined_error_ratio_is_missing(accuracies):
    assert np.isnan(summarize_subgroups(np.array(accuracies), ACCURACY.spec)["skewed_error_ratio"])


@pytest.mark.parametrize("correct_count", [0, 150, 199, 200])
def test_independent_samples_get_the_clopper_pearson_interval(correct_count):
    scores = 100.0 * (np.arange(200) < correct_count)
    row = estimate_mean(pd.DataFrame({"identity": range(200), "score": scores}), ACCURACY)
    expected = 100 * np.array(stats.binomtest(correct_count, 200).proportion_ci())
    assert [row["lower_bound"], row["upper_bound"]] == pytest.approx(expected, abs=0.03)


def test_a_unitless_metric_gets_the_t_interval_over_identities():
    scores = np.random.default_rng(0).normal(size=(8, 3))
    outcomes = pd.DataFrame({"identity": np.arange(8).repeat(3), "score": scores.ravel()})
    row = estimate_mean(
        outcomes, ACCURACY._replace(spec=MetricSpec("score", "minimize", unit=None))
    )
    expected = stats.ttest_1samp(scores.mean(1), 0).confidence_interval()
    assert (row["lower_bound"], row["upper_bound"]) == pytest.approx(expected)


def test_the_interval_covers_the_true_rate_when_errors_cluster():
    generator, identities, covered_count = np.random.default_rng(0), np.arange(10).repeat(100), 0
    for _ in range(400):
        scores = 100.0 * (generator.random(1000) < generator.beta(18, 2, 10)[identities])
        row = estimate_mean(pd.DataFrame({"identity": identities, "score": scores}), ACCURACY)
        covered_count += row["lower_bound"] <= 90 <= row["upper_bound"]
    assert covered_count / 400 > 0.92


def test_the_mean_uses_weights_and_omits_missing_scores():
    outcomes = pd.DataFrame(
        {"identity": list("aabc"), "score": [0, 0, 100, np.nan], "weight": [0.5, 0.5, 1, 1]}
    )
    row = estimate_mean(outcomes, ACCURACY)
    assert (row["value"], row["count"]) == (50, 3)
    assert np.isnan(estimate_mean(outcomes[3:], ACCURACY)["value"])


@pytest.mark.parametrize(
    ("column", "message"),
    [("age", "Available columns: sex, note"), ("Sex", "letter case: f, F"), ("note", "no value")],
)
def test_an_unusable_column_is_refused(column, message):
    with pytest.raises(UserError, match=message):
        select_subgroups(pd.DataFrame({"sex": ["f", "F", "m"], "note": ""}), column, "lfw")
