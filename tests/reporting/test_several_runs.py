"""A report combines several runs, and remembers the settings that earlier reports were given."""

from pathlib import Path

import pytest

from tests.helpers import SMALL_DATASET_OVERRIDES
from tests.reporting.helpers import read_report_table, write_training_job

FAST_RECIPE = {"batch_size": 64, "head.name": "arcface", "optimizer.lr": 0.1}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(path, settings=None, activations=("relu",), seeds=(0, 1)):
    for activation in activations:
        for seed in seeds:
            defaults = {"activation.name": activation, "optimizer.lr": 0.01}
            write_training_job(defaults | (settings or {}), seed=seed)
    Path("outputs", path).parent.mkdir(exist_ok=True)
    Path("outputs/a").rename(Path("outputs", path))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_baselines(run):
    return set(read_report_table(run).against)


def test_several_runs_get_a_separate_report_and_stay_unchanged(run_cli):
    write_run("x")
    write_run("y", activations=["sigmoid"])
    write_run("unlisted", activations=["frelu"])
    run_cli("report", "runs=x")
    files = read_files("outputs/x") | read_files("outputs/y")
    for runs in ("[x,y]", "outputs/y,outputs/x", "[x,y,outputs/x]"):
        output = run_cli("report", f"runs={runs}", "display_names.relu=Plain").out
        assert "outputs/report-x+y/report.html" in output
    assert set(read_report_table("report-x+y", "train").method) == {"relu", "sigmoid"}
    assert "outputs/paper/report.html" in run_cli("report", "runs=[x,y]", "name=paper").out
    assert "outputs/copy/report.html" in run_cli("report", "runs=x", "name=copy").out
    assert "would replace" in run_cli("report", "runs=[x,y]", "name=x", expect_failure=True).err
    assert "runs=z is not a directory" in run_cli("report", "runs=[x,z]", expect_failure=True).err
    assert read_files("outputs/x") | read_files("outputs/y") == files


def test_runs_with_equal_names_and_different_parents_get_separate_reports(run_cli):
    for parent, batch_size in (("p", 1), ("q", 2), ("r", 3)):
        write_run(f"{parent}/x", {"batch_size": batch_size})
    run_cli("report", "runs=[p/x,q/x]")
    run_cli("report", "runs=[p/x,r/x]")
    assert len(list(Path("outputs").glob("report-x+x-*/report.html"))) == 2


def test_runs_that_differ_in_several_settings_are_named_after_their_directories(run_cli):
    write_run("slow", activations=["relu", "sigmoid"])
    write_run("fast", FAST_RECIPE, activations=["relu", "sigmoid"])
    write_run("more", FAST_RECIPE, activations=["relu", "sigmoid"], seeds=[2])
    output = run_cli("report", "runs=[slow,fast]", "baseline=slow", "name=both").out
    assert "fast stands for: arcface, batch_size=64, optimizer.lr=0.1." in output
    expected = {f"{name}, {run}" for name in ("relu", "sigmoid") for run in ("slow", "fast")}
    assert set(read_report_table("both", "train").method) == expected
    assert read_baselines("both") == {"slow"}
    run_cli("report", "runs=[slow,fast,more]", "name=all")
    assert set(read_report_table("all", "train").method) == {
        label.replace("fast", "fast+more") for label in expected
    }


def test_a_report_keeps_its_settings_until_they_are_replaced_or_reset(run_cli):
    write_run("x", activations=["relu", "sigmoid"])
    run_cli("report", "runs=x", "baseline=sigmoid", "metric=map")
    run_cli("report", "runs=x", "baseline=tanh", expect_failure=True)
    assert "earlier report: baseline=sigmoid metric=map." in run_cli("report", "runs=x").out
    assert read_baselines("x") == {"sigmoid"}
    run_cli("report", "runs=x", "baseline=null")
    run_cli("report", "runs=x")
    assert read_baselines("x") == {"relu"}
    assert set(read_report_table("x").metric) == {"mAP"}


def test_a_combined_report_inherits_from_its_runs_and_ignores_what_no_longer_matches(run_cli):
    write_run("x", activations=["relu", "sigmoid"])
    write_run("y", activations=["frelu"])
    run_cli("report", "runs=x", "baseline=sigmoid", "display_names.sigmoid=Ours")
    assert "Ours" in run_cli("report", "runs=[y,x]").out
    assert read_baselines("report-x+y") == {"sigmoid"}
    run_cli("report", "runs=[x,y]", "baseline=frelu")
    run_cli("report", "runs=x")
    assert read_baselines("x") == {"sigmoid"}
    Path("outputs/x/report_settings.yaml").write_text("baseline: removed")
    assert "baseline=removed matches none" in run_cli("report", "runs=x").out
    assert read_baselines("x") == {"relu"}


@pytest.mark.slow
def test_a_report_keeps_the_settings_of_the_sweep(run_cli):
    run_cli(
        *("retrieve", "-m", *SMALL_DATASET_OVERRIDES, "backbone=vgg_mini", "logger=null"),
        *("activation=relu,sigmoid", "descriptors=[embedding]", "name=a"),
        *("baseline=sigmoid", "rows=sigmoid,relu", "columns=synthetic/map,synthetic/anmrr"),
    )
    expected = read_files("outputs/a/tables")
    run_cli("report", "runs=a")
    assert read_files("outputs/a/tables") == expected
    assert list(read_report_table("a", "main").method) == ["sigmoid", "relu"]
