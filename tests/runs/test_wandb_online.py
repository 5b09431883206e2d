"""What online wandb logging sends, as received by a mock server on loopback."""

import json
import socket
import sys
from pathlib import Path

import pandas as pd
import pytest

from faceprobe.runs.wandb_logger import shorten_paths
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    write_files,
)
from tests.wandb_server import WandbServer

COMMAND = *TRAIN_ARGUMENTS, "logger=wandb", "logger.mode=online", "trainer.log_every_n_steps=2"
CALLBACK = """
import os
from pytorch_lightning import Callback

class Custom(Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.logger.experiment.log({"custom": trainer.current_epoch})

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (2, 3) and os.environ.get("INTERRUPT"):
            raise KeyboardInterrupt
"""


@pytest.fixture
def server(monkeypatch):
    import wandb

    wandb.teardown()  # Its service process has read the environment of an earlier test.
    server = WandbServer()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def assert_run_equals_job(run, directory):
    """Assert that `run` has each validation and logged step of the job exactly once, in order."""
    history = pd.DataFrame(run.history)
    for filename, key in (("epochs.csv", "val_loss"), ("steps.csv", "train_loss_step")):
        expected = pd.read_csv(directory / filename)[["epoch", key]]
        received = history[["epoch", key]].dropna()
        assert received.to_numpy() == pytest.approx(expected.to_numpy())
    assert run.exit_codes[-1] == 0


@pytest.mark.slow
def test_a_sweep_and_its_extension_send_whole_curves_and_nothing_private(run_cli, server, tmp_path):
    sweep = *COMMAND, "-m", "head=softmax,rbf", "name=a", f"cache_dir={tmp_path}/cache"
    for epoch_count in (2, 4):
        output = run_cli(*sweep, f"trainer.max_epochs={epoch_count}")
        warnings = [line for line in output.err.splitlines() if "WARNING" in line]
        assert [
            line for line in warnings if "artifact" not in line.lower()
        ] == []  # The mock stores no artifacts.
        assert len(server.runs) == 2
        for directory in list_job_directories("a"):
            run = server.runs[(directory / ".wandb-id").read_text()]
            assert_run_equals_job(run, directory)
            assert run.attributes["groupName"] == "a"
            assert run.attributes["displayName"] == f"head={run.config['head']['name']}"
            assert run.config["trainer"]["max_epochs"] == epoch_count
            assert run.summary["results"]["nrows"] == epoch_count + 1
            assert run.summary["best_val_error"] == pytest.approx(
                pd.read_csv(directory / "epochs.csv").val_error.min()
            )

    run_cli("retrieve", *SMALL_DATASET_OVERRIDES, "backbone=vgg_mini", "logger.mode=online")
    assert "35R/map" in list(server.runs.values())[2].summary
    sent = b"\n".join(body for _, body in server.requests)
    assert b"val_error" in sent
    private = json.dumps(socket.gethostname()), str(tmp_path), sys.prefix, "albumentations=="
    for text in (*private, "PNG\r\n", "JFIF"):
        assert text.encode() not in sent, text
    uploads = {Path(path).suffix for path, _ in server.requests if path.startswith("/upload/")}
    assert uploads == {".json", ".yaml"}


@pytest.mark.slow
def test_a_resumed_job_continues_its_run_with_the_rows_that_a_callback_logs(
    run_cli, server, monkeypatch
):
    files = {
        "wandb_parts.py": CALLBACK,
        "callbacks/custom.yaml": "a: {_target_: wandb_parts.Custom}",
    }
    write_files("parts", files)
    command = (
        *(*COMMAND, "--config-dir=parts", "callbacks=custom", "name=a"),
        *("trainer.max_epochs=4", "checkpoints.every_seconds=0"),
    )
    monkeypatch.setenv("INTERRUPT", "1")
    run_cli(*command, expect_failure=True)
    monkeypatch.delenv("INTERRUPT")
    run_cli(*command)
    (run,) = server.runs.values()
    assert run.exit_codes == [1, 0]
    assert_run_equals_job(run, list_job_directories("a")[0])
    assert {row.get("custom") for row in run.history} == {None, 0, 1, 2, 3}


@pytest.mark.slow
def test_wandbs_environment_variables_apply_unless_a_setting_overrides_them(
    run_cli, server, monkeypatch
):
    command = *TRAIN_ARGUMENTS, "logger=wandb", "split.train=all"
    for name, value in {"PROJECT": "faces", "RUN_GROUP": "paper", "TAGS": "a,b"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run_cli(*command, "name=disabled")
    assert not server.requests
    assert not list(Path("outputs").rglob("*.wandb"))

    run_cli(*command, "logger.mode=online")
    (run,) = server.runs.values()
    assert [run.attributes[key] for key in ("project", "groupName", "tags")] == [
        "faces",
        "paper",
        ["a", "b"],
    ]
    assert run.summary["results"]["nrows"] == 3  # Although there is no validation error.


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"root": "/home/ann/My Faces/lfw"}, {"root": "~/My Faces/lfw"}),
        ("seed=1 pairs=[/mnt/lab/sets/a.bin,/b.bin]", "seed=1 pairs=[.../sets/a.bin,.../b.bin]"),
        (["outputs/a/last.ckpt", "https://example.org/a/b/c", 3],) * 2,
    ],
)
def test_only_absolute_paths_are_shortened(monkeypatch, value, expected):
    monkeypatch.setenv("HOME", "/home/ann")
    assert shorten_paths(value) == expected
