"""The figures and tables of curves, degradations and subgroups."""

import numpy as np

from faceprobe.reporting.figures import build_study_charts
from faceprobe.reporting.finished_jobs import read_jobs
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.studies import group_studies
from faceprobe.reporting.summaries import build_job_table
from tests.reporting.helpers import read_report_table
from tests.reporting.scoring_jobs import RUN_DIRECTORY, build_subgroup_rows, write_scoring_job


def build_charts():
    studies = group_studies(read_jobs(RUN_DIRECTORY)[0])
    return {chart.name: chart for chart in build_study_charts(studies, DisplayNames())}


def build_roc(points):
    return {
        "roc.csv": {"false_accept_rate": list(points), "true_accept_rate": list(points.values())}
    }


def test_one_roc_shows_all_methods_with_their_seeds_averaged(run_cli):
    scores = {"accuracy": [90]}
    write_scoring_job("edgeface", "lfw", scores, tables=build_roc({0.01: 70, 100: 100}))
    for seed, points in enumerate([{0.1: 40, 1: 60, 100: 100}, {0.5: 50, 10: 80, 100: 100}]):
        write_scoring_job("arcface", "lfw", scores, seed=seed, tables=build_roc(points))
    (panel,) = (chart := build_charts()["roc"]).panels
    published, trained = panel.lines
    assert published.band is None
    np.testing.assert_allclose(trained.x, [0.005, 0.01, 0.1, 1])
    np.testing.assert_allclose(trained.y, [45, 55, 70, 100])
    np.testing.assert_allclose(trained.band[1], [50, 60, 80, 100])

    (axes,) = chart._draw().axes
    assert axes.get_xscale() == "log"
    assert "10⁻⁴" in [label.get_text() for label in axes.get_xticklabels()]


def test_a_degradation_curve_runs_from_the_undegraded_score_to_the_worst_strength(run_cli):
    rows = [
        {"subset": f"jpeg={quality}", "degradation": "jpeg", "strength": quality}
        | {"metric": "accuracy", "value": value}
        for quality, value in {5: 70, 20: 85}.items()
    ]
    write_scoring_job("edgeface", "lfw", {"accuracy": [90, 100]}, rows=rows)
    (panel,) = build_charts()["degradations_verify_lfw"].panels
    assert panel.axes_options["xticklabels"] == ["none", "20", "5"]
    assert panel.lines[0].y.tolist() == [95, 85, 70]

    run_cli("report", "runs=outputs/a")
    assert read_report_table("a", "verify").accuracy.tolist() == [95]


def test_subgroups_have_intervals_and_do_not_split_a_method(run_cli):
    for seed, female in enumerate([80, 90]):
        rows = build_subgroup_rows({"female": female, "male": 95})
        options = {"seed": seed, "rows": rows, "settings": {"subgroup": "sex"}}
        write_scoring_job("arcface", "lfw", {"accuracy": [93]}, seed=seed)
        write_scoring_job("arcface", "lfw", {"accuracy": [93]}, **options)
    output = run_cli("report", "runs=outputs/a").out
    assert "85.00 [82.00, 86.00]" in output
    assert read_report_table("a", "verify").accuracy.tolist() == [93]
    assert read_report_table("a", "verify_subgroup_summary")["skewed error ratio"].tolist() == [3]


def test_subgroup_tables_use_display_names_and_hide_a_column_without_any_value(run_cli):
    rows = build_subgroup_rows({"female": 80, "male": 95})
    unmeasurable = {"metric": "true_accepts_at_1e-06", "value": np.nan}
    rows += [row | unmeasurable for row in rows[:2]]
    write_scoring_job("arcface", "lfw", {"accuracy": [93]}, rows=rows, settings={"subgroup": "sex"})
    run_cli("report", "runs=outputs/a", "display_names.female=Women")
    *lines, caption = (RUN_DIRECTORY / "tables/verify_subgroups.md").read_text().splitlines()
    assert "| sex=Women | 50 | 80.00 [77.00, 81.00] |" in lines[2].replace("\\", "")
    assert "TAR" not in lines[0]
    assert caption.endswith("Not measurable on these data: TAR@FAR=1e-6.")
    table = read_report_table("a", "verify_subgroups")
    assert table.subgroup.tolist() == ["sex=female", "sex=male"]
    assert table["TAR@FAR=1e-6"].isna().all()


def test_a_rate_that_is_not_measurable_gets_no_verdict(run_cli):
    for model in ("edgeface", "mobilefacenet"):
        write_scoring_job(model, "lfw", {"accuracy": [90], "true_accepts_at_1e-06": np.nan})
    output = run_cli("report", "runs=outputs/a", "metric=true_accepts_at_1e-06").out
    assert "n/a" in output
    assert "nan" not in output
    assert not (RUN_DIRECTORY / "tables/comparisons.csv").exists()


def test_a_single_job_shows_the_intervals_that_it_stored(run_cli):
    row = {"metric": "rank_5", "value": 80, "lower_bound": 70, "upper_bound": 85}
    write_scoring_job("edgeface", "lfw", {"rank_1": 60}, rows=[row])
    (study,) = group_studies(read_jobs(RUN_DIRECTORY)[0])
    assert "| 60.00 | 80.00 [70.00, 85.00] |" in build_job_table(study).to_markdown()
