"""A sweep continues past a crash, a search finds its own best trial, and no checkpoint is lost."""

import signal
import threading
import zipfile

import pytest

import faceprobe
from faceprobe.runs.jobs import JobRecord, claim_job, find_job, read_record, wait_until_claimed
from faceprobe.runs.results import read_csv
from tests.helpers import SMALL_DATASET_OVERRIDES, TINY_OVERRIDES, list_job_directories, write_files

ABORTING_SOURCE = """
    import os, resource
    from torch import nn

    class Aborting(nn.ReLU):
        def forward(self, x):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
"""


@pytest.mark.slow
def test_a_repeated_sweep_continues_past_the_job_that_aborted(run_cli, run_cli_subprocess):
    files = {
        "aborting.py": ABORTING_SOURCE,
        "activation/aborting.yaml": "_target_: aborting.Aborting",
    }
    write_files("conf", files)
    command = "retrieve", "-m", "-cd", "conf", *TINY_OVERRIDES, "activation=aborting,relu", "name=a"
    process = run_cli_subprocess(*command, wait=False)
    process.communicate()
    assert process.returncode == -signal.SIGABRT
    error = run_cli(*command, expect_failure=True).err
    assert "1 failed" in error
    assert "crashed the process" in error
    assert "aborting.py" in error
    records = map(read_record, list_job_directories("a"))
    assert [item.settings["activation.name"] for item in records if item.finished] == ["relu"]
    write_files("conf", {"aborting.py": "from torch.nn import GELU as Aborting"})
    run_cli(*command)


@pytest.mark.slow
def test_each_search_in_a_shared_run_directory_returns_its_best_trial(tmp_path):
    search = [
        *(*SMALL_DATASET_OVERRIDES, "pipelines=[pca_nn]", "repeats=1", "logger=null"),
        *("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"),
        *("dimensions=1,8", f"output_dir={tmp_path}", "name=a"),
    ]
    for seed in (0, 1, 0):
        result = faceprobe.run("classify", [*search, f"seed={seed}"], multirun=True)
        errors = result.results.query(f"metric == 'error' and seed == {seed}").value
        assert read_record(result.best).settings["seed"] == seed
        best_errors = read_csv(result.best / "results.csv").query("metric == 'error'").value
        assert best_errors.tolist() == [errors.min()]
        assert errors.min() < errors.max()


@pytest.fixture
def damaged_job(tmp_path):
    """Return the arguments of `claim_job` for a job whose `last.ckpt` is no archive."""
    arguments = tmp_path, "train", JobRecord("train", {}, {})
    with claim_job(*arguments) as job:
        (job.directory / "last.ckpt").write_text("damaged")
        with zipfile.ZipFile(job.directory / "best.ckpt", "w") as archive:
            archive.writestr("weights", "intact")
    return arguments


def test_an_intact_checkpoint_beside_a_damaged_one_is_kept(damaged_job):
    intact = (find_job(*damaged_job).directory / "best.ckpt").read_bytes()
    with claim_job(*damaged_job) as job:
        assert not list(job.directory.glob("*.ckpt"))
        assert (job.directory / "best.ckpt.bak").read_bytes() == intact


def test_another_rank_waits_until_the_damaged_checkpoint_is_removed(damaged_job):
    waiter = threading.Thread(target=wait_until_claimed, args=[find_job(*damaged_job)], daemon=True)
    waiter.start()
    waiter.join(0.2)
    assert waiter.is_alive()
    with claim_job(*damaged_job):
        waiter.join(30)
    assert not waiter.is_alive()
