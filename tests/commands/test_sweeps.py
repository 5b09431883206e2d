"""Repeating, interrupting and resuming runs and sweeps."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from faceprobe.training.module import FaceModule
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    make_image_directory,
    read_run_results,
    read_wandb_records,
)

ONE_EPOCH_ARGUMENTS = *TRAIN_ARGUMENTS, "trainer.max_epochs=1"


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def count_epoch_lines(run):
    paths = Path("outputs", run).glob("*/epochs.csv")
    return sum(len(path.read_text().splitlines()) for path in paths)


def test_a_repeat_skips_finished_jobs_and_new_settings_add_jobs(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "name=a")
    (first_job,) = list_job_directories("a")
    modified_ns = (first_job / "results.csv").stat().st_mtime_ns
    unhashed_overrides = "workers=1", "logger=wandb", "cache_dir=elsewhere", "activation=ab_relu"
    output = run_cli(*TRAIN_ARGUMENTS, "-m", *unhashed_overrides, "seed=0,1", "name=a").out
    assert output.count("Already finished") == 1
    run_cli(*TRAIN_ARGUMENTS, "optimizer.lr=0.001", "name=a")
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", "name=a")
    assert len(list_job_directories("a")) == 4
    assert (first_job / "results.csv").stat().st_mtime_ns == modified_ns


def test_moved_data_is_the_same_job_and_changed_data_is_not(run_cli, tmp_path):
    arguments = [argument for argument in ONE_EPOCH_ARGUMENTS if "dataset" not in argument]
    command = *arguments, "dataset=folder", "crop=none", "name=a"
    run_cli(*command, f"dataset.root={make_image_directory(tmp_path / 'here')}")
    shutil.move("here", "there")
    assert "Already finished" in run_cli(*command, "dataset.root=there").out
    Path("there/ann/0.png").unlink()
    run_cli(*command, "dataset.root=there")
    assert len(list_job_directories("a")) == 2
    assert "saw 2 different sets of images" in run_cli("report", "runs=outputs").out


def test_a_failed_job_stops_no_other_and_is_cleared_once_it_succeeds(run_cli, tmp_path):
    overrides = "crop=none", "descriptors=pixels", "data_dir=data", "logger=csv", "name=a"
    command = "retrieve", "-m", "dataset=folder,synthetic", *overrides
    error = run_cli(*command, expect_failure=True).err
    assert "1 failed; repeat with name=a to retry:\n  dataset=folder" in error
    assert len(list_job_directories("a")) == 1
    assert "There is no directory or file at data" in Path("outputs/a/report.html").read_text()
    make_image_directory(tmp_path / "data" / "folder")
    run_cli(*command)
    assert "There is no directory or file at data" not in Path("outputs/a/report.html").read_text()


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_to_identical_results(run_cli, run_cli_subprocess):
    """Set KILLS=10 in the environment for a longer test."""
    kill_count = int(os.environ.get("KILLS", 1))
    signals = [signal.SIGINT, signal.SIGTERM] + [signal.SIGKILL] * kill_count
    epochs = 3 * len(signals)
    command = (
        *TRAIN_ARGUMENTS,
        "-m",
        "head=softmax,rbf",
        "augment=flip",
        f"trainer.max_epochs={epochs}",
        "checkpoints.every_seconds=0",
        "logger=wandb",
    )
    run_cli(*command, "logger=csv", "name=reference")
    rng = random.Random(0)
    for index, signal_number in enumerate(signals):
        process = run_cli_subprocess(*command, "name=resumed", wait=False)
        wait_until(lambda minimum=2 + 6 * index: count_epoch_lines("resumed") >= minimum, process)
        time.sleep(rng.uniform(0, 0.15))
        is_kill = signal_number == signal.SIGKILL
        (os.killpg if is_kill else os.kill)(process.pid, signal_number)
        output = process.communicate()[0]
        assert process.returncode != 0
        assert is_kill or ("name=resumed" in output and "Traceback" not in output), output
    run_cli(*command, "name=resumed")
    assert read_run_results("resumed").equals(read_run_results("reference"))
    for jobs in zip(*map(list_job_directories, ("resumed", "reference")), strict=True):
        for name in ("last.ckpt", "best.ckpt"):
            states = [torch.load(job / name, weights_only=True)["state_dict"] for job in jobs]
            torch.testing.assert_close(*states, rtol=0, atol=0)
        validations = [row for row in read_wandb_records(jobs[0])[1] if "val_error" in row]
        assert [row["epoch"] for row in validations] == list(range(epochs + 1))
        assert not list(jobs[0].glob("*.partial"))


def test_an_interrupted_extension_leaves_the_shorter_run_in_reports(run_cli, monkeypatch):
    run_cli(*TRAIN_ARGUMENTS, "name=a")
    run_cli("report", "runs=outputs")
    table_path = Path("outputs/tables/train.csv")
    before = table_path.read_text()
    monkeypatch.setattr(FaceModule, "training_step", lambda *_: signal.raise_signal(signal.SIGINT))
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=5", "name=a", expect_failure=True)
    assert "epochs=5 failed or was stopped" in run_cli("report", "runs=outputs").out
    assert table_path.read_text() == before
    assert "did not finish" in Path("outputs/report.html").read_text()


def test_two_sweeps_in_one_second_do_not_collide(run_cli, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "same-second")
    for _ in range(2):
        run_cli("inspect", "-m", *TRAIN_ARGUMENTS[1:4])
    assert len(list(Path("outputs").iterdir())) == 2


def test_a_recipe_may_keep_only_results(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "checkpoints.keep=false", "checkpoints.every_seconds=0", "name=a")
    assert not list(list_job_directories("a")[0].glob("*.ckpt"))
    assert "Already finished" in run_cli(*TRAIN_ARGUMENTS, "name=a", "checkpoints.keep=false").out


@pytest.mark.parametrize("kind", ["job", "checkpoint"])
def test_a_newer_format_is_rejected(run_cli, kind):
    run_cli(*ONE_EPOCH_ARGUMENTS, "name=a")
    (job,) = list_job_directories("a")
    if kind == "job":
        (job / "job.json").write_text(json.dumps({"format_version": 99}))
        command = "report", "runs=outputs"
    else:
        torch.save({"faceprobe": {"format_version": 99}}, job / "last.ckpt")
        command = "export", f"checkpoint={job}"
    assert "newer faceprobe" in run_cli(*command, expect_failure=True).err


def test_a_later_success_on_another_path_does_not_hide_a_failure(run_cli, tmp_path):
    make_image_directory(tmp_path / "good")
    Path("empty").mkdir()
    command = "inspect", "-m", "dataset=folder", "crop=none", "dataset.root=empty,good"
    assert "1 failed" in run_cli(*command, expect_failure=True).err
