"""`faceprobe list` shows each run's date, command, state and main score."""

import json
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

import faceprobe
from faceprobe.evaluation.result_specs import find_result_spec
from faceprobe.reporting.main_scores import read_main_scores
from faceprobe.runs.jobs import read_record
from faceprobe.runs.results import read_csv
from tests.helpers import REPOSITORY_ROOT, SMALL_DATASET_OVERRIDES, list_job_directories
from tests.reporting.helpers import write_training_job

STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored"
CLASSIFY_ARGUMENTS = (
    *("classify", *SMALL_DATASET_OVERRIDES, "repeats=1", "logger=null"),
    *("pipelines=[pca_nn]", "dimensions=[4]", "name=a"),
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_listing(output_dir="outputs"):
    return faceprobe.run("list", {"output_dir": output_dir}).results.set_index("run")


def read_status():
    listing = read_listing()
    assert list(listing.index) == ["a"]
    return tuple(listing.loc["a", ["command", "state", "jobs"]])


def raise_error(error):
    def fail(*_):
        raise error

    return fail


def test_the_score_is_the_best_methods_mean_over_seeds(run_cli):
    for head, error_counts in {"softmax": (5, 30), "arcface": (10, 15)}.items():
        for seed, error_count in enumerate(error_counts):
            write_training_job({"head.name": head}, seed=seed, error_count=error_count)
    row = " ".join(run_cli("list").out.splitlines()[-1].split())
    assert row.startswith(f"a {datetime.now():%Y-%m-%d}")
    assert row.endswith("train finished 4 synthetic validation error 12.50 2")


def test_an_empty_or_missing_directory_has_no_runs_and_is_not_created(run_cli):
    assert "no runs under output_dir=outputs" in run_cli("list").out
    assert not Path("outputs").exists()


def test_every_run_is_printed_with_the_newest_last(run_cli):
    for index in range(65, 0, -1):
        write_training_job()
        Path("outputs/a").rename(f"outputs/run{index}")
    names = [line.split()[0] for line in run_cli("list").out.splitlines()[-65:]]
    assert names == [f"run{index}" for index in range(65, 0, -1)]


@pytest.mark.slow
def test_a_job_is_running_then_interrupted_then_failed_then_finished(run_cli, monkeypatch):
    def interrupt(job):
        assert read_status() == ("classify", "running", "0 of 1")
        raise KeyboardInterrupt

    for finish, expected in ((interrupt, "interrupted"), (raise_error(ValueError()), "failed")) * 2:
        with monkeypatch.context() as patch:
            patch.setattr("faceprobe.runs.jobs.Job.finish", finish)
            run_cli(*CLASSIFY_ARGUMENTS, expect_failure=True)
        assert read_status() == ("classify", expected, "0 of 1")
    run_cli(*CLASSIFY_ARGUMENTS)
    assert read_status() == ("classify", "finished", "1")


@pytest.mark.slow
def test_a_sweep_that_stops_between_two_jobs_is_not_finished(run_cli, monkeypatch):
    def interrupt(*_):
        assert read_status() == ("classify", "running", "1")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("faceprobe.cli.sweep_progress.ProgressPrinter.on_job_end", interrupt)
        run_cli(*CLASSIFY_ARGUMENTS, "-m", "seed=0,1", expect_failure=True)
    assert read_status() == ("classify", "interrupted", "1")
    run_cli(*CLASSIFY_ARGUMENTS, "-m", "seed=0,1")
    assert read_status() == ("classify", "finished", "2")
    run_cli(*CLASSIFY_ARGUMENTS, "-m", "seed=-1", expect_failure=True)
    assert read_status() == ("classify", "failed", "2 of 3")


@pytest.mark.slow
def test_a_comparison_is_one_run_with_its_score_on_the_test_data(run_cli):
    run_cli(
        *("compare", "dataset=synthetic", "dataset.synthetic.people=4", "backbone=vgg_mini"),
        *("backbone.freeze_until=pool5", "trainer.max_epochs=1", "trainer.precision=32-true"),
        *(
            "head=softmax,cosface",
            "tuning.trial_count=2",
            "tuning.seed_count=1",
            "tuning.max_extensions=0",
        ),
        *("max_seeds=4", "logger=null", "name=a"),
    )
    methods = json.loads(Path("outputs/a/comparison.json").read_text())["methods"]
    errors = [[run["score"] for run in method["runs"]] for method in methods]
    assert read_status() == ("compare", "finished", str(len(list_job_directories("a"))))
    row = read_listing().loc["a"]
    assert row.metric == "test error"
    assert row.score == pytest.approx(min(sum(items) / len(items) for items in errors))
    Path("outputs/a/comparison.json").write_text("{")
    assert read_status()[:2] == ("compare", "unreadable")


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        *(("job.json", content) for content in (None, "", "[]", '{"format_version": 99}')),
        ("job.json", '{"format_version": 2, "command": 1, "settings": 1, "inputs": 1}'),
        *(("results.csv", content) for content in (None, "", "metric,value\nval_error,0\n")),
    ],
)
def test_a_damaged_job_does_not_hide_the_others(filename, content):
    for seed in range(2):
        write_training_job(seed=seed, error_count=20)
    job = list_job_directories("a")[0]
    (job / "config.yaml").touch()
    (job / filename).unlink() if content is None else (job / filename).write_text(content)
    assert read_status() == ("train", "unreadable", "1 of 2")
    assert read_listing().score["a"] == 20


def test_stored_runs_are_listed_unchanged_with_the_scores_that_sweepers_use():
    for name in ("format1", "format2"):
        shutil.copytree(STORED_DIRECTORY / name / "runs", Path("outputs", name))
    paths = sorted(Path("outputs").rglob("*"))
    states = read_listing().state
    assert states.pop("format2/interrupted") == "interrupted"
    assert set(states) == {"finished"}
    assert sorted(Path("outputs").rglob("*")) == paths
    for job in (path.parent for path in paths if path.name == "results.csv"):
        spec = find_result_spec(read_record(job))
        metric, values = read_main_scores(job, spec)
        best = (min if metric.spec.direction == "minimize" else max)(values.values())
        expected = spec.compute_objective(read_csv(job / "results.csv"), metric.key)
        assert best == pytest.approx(expected)


@pytest.mark.slow
def test_listing_imports_no_torch():
    write_training_job()
    code = "import faceprobe, sys; print(faceprobe.run('list')); assert 'torch' not in sys.modules"
    assert b"finished" in subprocess.check_output([sys.executable, "-c", code])
