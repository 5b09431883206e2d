"""On a real SLURM, as `scripts/start-slurm` gives one."""

import os
import shlex
import subprocess
import sys

import pytest
import torch

from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    read_epoch_metrics,
    write_files,
)

pytestmark = pytest.mark.skipif(
    "FACEPROBE_TEST_SLURM" not in os.environ, reason="needs the SLURM of scripts/start-slurm"
)

RANKS = """
    import os, signal, subprocess, time
    from pathlib import Path
    from pytorch_lightning import Callback

    class Ranks(Callback):
        def on_train_start(self, trainer, module):
            Path(f"rank{trainer.global_rank}of{trainer.world_size}-from{trainer.global_step}").touch()

        def on_train_epoch_start(self, trainer, module):
            is_up = os.environ.get("TIME_IS_UP") and "SLURM_RESTART_COUNT" not in os.environ
            if is_up and trainer.current_epoch == 1:
                if trainer.is_global_zero:  # SLURM sends this shortly before a job's time limit
                    subprocess.run(["scancel", "--signal=USR2", os.environ["SLURM_JOB_ID"]])
                time.sleep(60)
            if os.environ.get("ENDS_EARLY") and "SLURM_RESTART_COUNT" not in os.environ:
                if trainer.current_epoch == 1:
                    if trainer.is_global_zero:
                        job = f"JobId={os.environ['SLURM_JOB_ID']}"
                        subprocess.run(["scontrol", "update", job, "EndTime=now+20"], check=True)
                    time.sleep(60)
"""
COMMAND = [
    *TRAIN_ARGUMENTS,
    "trainer.accelerator=cpu",
    "callbacks.ranks._target_=ranks.Ranks",
    "name=a",
]
PROGRAM = [sys.executable, "-m", "faceprobe", *COMMAND]
TORCHRUN_PROGRAM = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--master-addr=127.0.0.1", "--master-port=29617", *PROGRAM[1:], "trainer.devices=2"),
]
RESUMED_RANK_FILES = ["rank0of2-from0", "rank0of2-from4", "rank1of2-from0", "rank1of2-from4"]


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(".", {"ranks.py": RANKS})
    monkeypatch.setenv("SLURM_CONF", os.environ["FACEPROBE_TEST_SLURM"])
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def submit(*command):
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


def list_rank_files(directory):
    assert len(list_job_directories("a")) == 1
    assert read_epoch_metrics("a").epoch.tolist() == [0, 1, 2]
    return sorted(path.name for path in directory.glob("rank*of*"))


def test_submitit_trains_on_two_devices_and_resumes_after_its_time_limit(
    run_cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("TIME_IS_UP", "1")
    run_cli(
        *COMMAND,
        "-m",
        "-cd",
        ".",
        "hydra/launcher=submitit_slurm",
        "trainer.devices=2",
        "checkpoints.every_seconds=0",
    )
    assert list_rank_files(tmp_path) == RESUMED_RANK_FILES
    assert load_run_checkpoint("a")["global_step"] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resources", "program"),
    [("--nodes=2", ["srun", *PROGRAM, "trainer.num_nodes=2"]), ("--ntasks=1", TORCHRUN_PROGRAM)],
    ids=["srun", "torchrun"],
)
def test_a_batch_job_is_requeued_at_its_time_limit_and_resumes(
    resources, program, tmp_path, monkeypatch
):
    monkeypatch.setenv("ENDS_EARLY", "1")
    # A requeued job keeps the limit that the callback has shortened.
    script = "scontrol update JobId=$SLURM_JOB_ID TimeLimit=4; "
    script += shlex.join([*program, "checkpoints.every_seconds=0"])
    options = "--wait", "--time=4", "--output=job.log", "--open-mode=append"
    submit("sbatch", resources, *options, f"--wrap={script}")
    assert (tmp_path / "job.log").read_text().count("Requeueing") == 1
    assert list_rank_files(tmp_path) == RESUMED_RANK_FILES
    assert load_run_checkpoint("a")["global_step"] == 8


def test_srun_trains_on_two_nodes(tmp_path):
    submit("srun", "--nodes=2", *PROGRAM, "trainer.num_nodes=2")
    assert list_rank_files(tmp_path) == ["rank0of2-from0", "rank1of2-from0"]


def test_srun_shards_a_head_over_two_nodes_without_changing_the_result(tmp_path):
    head = "head=cosface", "head.scale=16", "dropout=false", "trainer.num_nodes=2"
    submit("srun", "--nodes=2", *PROGRAM, *head, "head.sample_rate=1")
    assert list_rank_files(tmp_path) == ["rank0of2-from0", "rank1of2-from0"]
    submit("srun", "--nodes=2", *PROGRAM, *head, "name=unsharded")
    sharded, unsharded = (load_run_checkpoint(run)["state_dict"] for run in ("a", "unsharded"))
    torch.testing.assert_close(sharded, unsharded, rtol=0, atol=1e-3)
    losses = (read_epoch_metrics(run).val_loss.tolist() for run in ("a", "unsharded"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-2)


def test_torchrun_trains_inside_a_job_of_several_tasks(tmp_path):
    submit("salloc", "--ntasks=4", "sh", "-c", shlex.join(TORCHRUN_PROGRAM))
    assert list_rank_files(tmp_path) == ["rank0of2-from0", "rank1of2-from0"]


def test_one_device_trains_in_a_job_of_several_tasks_unless_srun_starts_them_all(
    run_cli, monkeypatch
):
    for name, value in {"SLURM_NTASKS": "8", "SLURM_JOB_NAME": "a", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    run_cli(*COMMAND)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert "Set trainer.devices" in run_cli(*COMMAND, "name=b", expect_failure=True).err
