import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch

import faceprobe
from faceprobe import RetrievalMetrics
from faceprobe.data.sources.synthetic import SyntheticConfig
from faceprobe.errors import DivergenceError
from faceprobe.models.checkpoints import read_checkpoint
from faceprobe.models.heads.base import SoftmaxHead
from faceprobe.models.heads.rbf import RBFHead
from tests.helpers import (
    TRAIN_ARGUMENTS,
    compute_mean_heights,
    list_job_directories,
    load_test_dataset,
    read_run_results,
    read_wandb_records,
    write_files,
)

pytestmark = pytest.mark.slow

# 5 identities with 3 validation images each, which two processes cannot divide evenly.
COMMAND = *TRAIN_ARGUMENTS, "split.train=4"
RECORDING_HEAD = """
import torch
from faceprobe import RBFHead

class Recording(RBFHead):
    def loss(self, logits, labels):
        torch.save(self.state_dict(), f"head{torch.distributed.get_rank()}.pt")
        return super().loss(logits, labels)
"""


def test_a_sweep_on_two_processes_scores_its_checkpoints_as_one_process_does(
    run_cli, run_cli_subprocess, tmp_path
):
    (tmp_path / "mine" / "head").mkdir(parents=True)
    (tmp_path / "mine" / "recording.py").write_text(RECORDING_HEAD)
    (tmp_path / "mine" / "head" / "recording.yaml").write_text("_target_: recording.Recording")
    output = run_cli_subprocess(
        *COMMAND,
        "-m",
        "head=softmax,recording",
        "trainer.devices=2",
        "trainer.accelerator=cpu",
        "logger=wandb",
        "--config-dir",
        "mine",
        "name=two",
    )
    assert "site-packages" not in output  # as in a warning
    torch.testing.assert_close(*(torch.load(f"head{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)

    faces = load_test_dataset(synthetic=SyntheticConfig(5, 7))
    for job, head in zip(
        list_job_directories("two"), (RBFHead(128, 5), SoftmaxHead(128, 5)), strict=True
    ):
        trained, state = read_checkpoint(job).metadata, torch.load(job / "last.ckpt")["state_dict"]
        head.load_state_dict(
            {key[5:]: value for key, value in state.items() if key.startswith("head.")}
        )
        rows = [
            row
            for row, sample in enumerate(faces.samples)
            if sample.pixel_digest not in trained.trained_on.digests
        ]
        features = trained.model.build()(
            torch.stack([torch.from_numpy(faces.load_input(row, 64)) for row in rows])
        )
        labels = torch.from_numpy(faces.labels[rows])
        epochs = pd.read_csv(job / "epochs.csv")
        expected = RetrievalMetrics()(features, labels) | {
            "val_error_area": compute_mean_heights(epochs)[-1],
            "val_error": 100 * (head(features).argmax(1) != labels).float().mean(),
            "val_loss": torch.nn.functional.cross_entropy(head(features), labels),
        }
        logged = epochs.iloc[-1].filter(regex="^(?!epoch|train_|active/)")
        assert len(rows) == 15
        assert dict(logged) == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-4)
        assert [row["epoch"] for row in read_wandb_records(job)[1] if "val_error" in row] == [
            0,
            1,
            2,
        ]


@pytest.mark.charts  # The stub of the other tests cannot be pickled.
def test_divergence_in_a_spawned_process_keeps_its_exception_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = "trainer.devices=2", "trainer.accelerator=cpu", "optimizer.lr=1e20"
    with pytest.raises(DivergenceError, match=r"^Training diverged"):
        faceprobe.run("train", [*COMMAND[1:], *overrides])


def test_stopping_the_command_stops_its_processes(run_cli_subprocess, tmp_path):
    job = run_cli_subprocess(
        *COMMAND,
        "trainer.devices=2",
        "trainer.accelerator=cpu",
        "trainer.max_epochs=3000",
        wait=False,
    )
    while job.poll() is None and not list(tmp_path.glob("outputs/*/*/epochs.csv")):
        time.sleep(0.05)
    job.terminate()
    assert "Stopped" in job.communicate(timeout=30)[0]  # the pipe closes once all have ended
    assert job.returncode != 0


def test_torchrun_processes_write_one_job_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [*COMMAND, "head=rbf", "trainer.devices=2", "trainer.accelerator=cpu", "name=a"]
    outcome = subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "faceprobe", *command],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert outcome.returncode == 0, outcome.stderr
    assert len(list_job_directories("a")) == 1
    assert read_run_results("a").epoch.max() == 2


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_launchers_agree_with_the_basic_one(run_cli, run_cli_subprocess, launcher):
    # Only joblib's processes are special in how they start a loader's workers.
    sweep = ["seed=0,1", "workers=1"] if launcher == "joblib" else ["seed=1"]
    command = *COMMAND, "-m", "augment=flip", *sweep
    run_cli(*command, "name=basic")
    extra = ["hydra.launcher.n_jobs=2"] if launcher == "joblib" else []
    assert "Report:" in run_cli_subprocess(
        *command, f"hydra/launcher={launcher}", *extra, "name=other"
    )
    assert read_run_results("other").equals(read_run_results("basic"))


UNUSED_LAYER_NETWORK = """
from torch import nn

class Embedder(nn.Module):
    size = 32

    def __init__(self):
        super().__init__()
        self.stem, self.logits = nn.Conv2d(3, 4, 8, stride=8), nn.Linear(64, 10)

    def forward(self, x):
        return self.stem(x).flatten(1)
"""
SWA_CALLBACK = """
swa: {_target_: pytorch_lightning.callbacks.StochasticWeightAveraging, swa_lrs: 0.1}
"""


def test_a_sweep_over_strategies_trains_a_network_with_an_unused_layer(
    run_cli_subprocess, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    files = {
        "unused_layer.py": UNUSED_LAYER_NETWORK,
        "backbone/embedder.yaml": "_target_: unused_layer.Embedder",
        "callbacks/swa.yaml": SWA_CALLBACK,  # It makes every process validate once more.
    }
    write_files("parts", files)
    run_cli_subprocess(
        *COMMAND,
        *("--config-dir=parts", "backbone=embedder", "callbacks=swa", "trainer.devices=2"),
        *("-m", "trainer.strategy=auto,ddp_find_unused_parameters_true", "name=a"),
    )
    first, second = (pd.read_csv(job / "epochs.csv") for job in list_job_directories("a"))
    assert first.epoch.tolist() == [0, 1, 2]
    assert first.equals(second)


@pytest.mark.parametrize("strategy", ["fsdp", "ddp_misspelt"])
def test_an_unsupported_strategy_is_refused(run_cli, strategy):
    overrides = "trainer.devices=2", f"trainer.strategy={strategy}"
    assert "trainer.strategy" in run_cli(*COMMAND, *overrides, expect_failure=True).err
