"""Lightning as its users know it: callbacks, loggers, optimizers, schedules and intervals."""

import math
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from pytorch_lightning.plugins.io import TorchCheckpointIO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from faceprobe import FaceModule
from faceprobe.data.sources.synthetic import SyntheticConfig
from faceprobe.training.checkpointing import AtomicCheckpointIO
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    load_test_dataset,
    read_epoch_metrics,
    read_run_results,
    read_wandb_records,
    write_files,
)

CALLBACKS_SOURCE = """
    import os
    from pytorch_lightning import Callback

    class Crash(Callback):
        def on_train_batch_end(self, trainer, *_):
            assert str(trainer.global_step) != os.environ.get("CRASH_AT")
        def on_train_end(self, *_):
            assert os.environ.get("CRASH_AT") != "end"
        def on_train_epoch_end(self, trainer, module):
            module.log("ended", float(trainer.global_step))
        def on_validation_epoch_end(self, trainer, module):
            module.log("steps", float(trainer.global_step))
"""
CRASH_OVERRIDES = "callbacks.crash._target_=own_callbacks.Crash", "checkpoints.every_seconds=0"


def read_logged_metrics(run):
    return pd.read_csv(list_job_directories(run)[0] / "csv/metrics.csv")


def read_tensorboard_curve(run, name):
    events = EventAccumulator(str(list_job_directories(run)[0] / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


@pytest.mark.parametrize(
    ("scheduler", "decay"),
    [
        ("constant", lambda t: 1),
        ("cosine", lambda t: (1 + math.cos(math.pi * t)) / 2),
        ("polynomial", lambda t: 1 - t),
        ("step", lambda t: 1 if t < 0.5 else 0.1 if t < 0.75 else 0.01),
    ],
)
def test_schedules_follow_their_formulas_and_every_step_is_logged(run_cli, scheduler, decay):
    schedule = f"scheduler={scheduler}", "scheduler.warmup=0.25", "optimizer.lr=0.001"
    run_cli(*TRAIN_ARGUMENTS, *schedule, "trainer.log_every_n_steps=1", "name=a")
    expected = [0.5, 1, *(decay(step / 6) for step in range(6))]
    assert (1000 * read_logged_metrics("a").lr.dropna()).tolist() == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "crash_at"),
    [
        (["scheduler=cosine", "scheduler.warmup=0.2", "head=rbf"], "10"),
        (["trainer.check_val_every_n_epoch=2", "head=rbf"], "6"),
        (["trainer.val_check_interval=0.5", "head=arcface"], "11"),
        (["scheduler._target_=torch.optim.lr_scheduler.StepLR", "scheduler.step_size=1"], "6"),
        (
            [
                "scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau",
                "scheduler.patience=0",
                "scheduler.threshold=0.9",
            ],
            "10",
        ),
        (
            [
                "callbacks=early_stopping",
                "callbacks.early_stopping.min_delta=99",
                "callbacks.early_stopping.patience=3",
            ],
            "10",
        ),
        (
            [
                "callbacks=early_stopping",
                "callbacks.early_stopping.min_delta=99",
                "callbacks.early_stopping.patience=1",
            ],
            "end",
        ),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(run_cli, monkeypatch, overrides, crash_at):
    write_files(".", {"own_callbacks.py": CALLBACKS_SOURCE})
    command = (
        *TRAIN_ARGUMENTS,
        *CRASH_OVERRIDES,
        *overrides,
        "trainer.max_epochs=5",
        "trainer.log_every_n_steps=1",
    )
    command += ("logger=[csv,tensorboard]",)
    run_cli(*command, "name=unbroken")
    with monkeypatch.context() as patch:
        patch.setenv("CRASH_AT", crash_at)
        run_cli(*command, "name=resumed", expect_failure=True)
    assert load_run_checkpoint("resumed")["global_step"] > 0
    run_cli(*command, "name=resumed")
    assert read_run_results("resumed").equals(read_run_results("unbroken"))
    for name in ("last.ckpt", "best.ckpt"):
        states = [load_run_checkpoint(run, name)["state_dict"] for run in ("unbroken", "resumed")]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    untimed = (
        read_logged_metrics(run).drop(columns="images_per_second")
        for run in ("resumed", "unbroken")
    )
    pd.testing.assert_frame_equal(*untimed, rtol=1e-6)
    steps, values = zip(*read_tensorboard_curve("resumed", "val_loss"), strict=True)
    assert steps == tuple(step for step, _ in read_tensorboard_curve("unbroken", "val_loss"))
    assert values == pytest.approx(read_epoch_metrics("unbroken").val_loss)
    if "callbacks=early_stopping" in overrides:
        assert read_epoch_metrics("unbroken").epoch.max() == int(overrides[-1][-1]) + 1


@pytest.mark.parametrize(
    ("overrides", "epochs", "steps"),
    [
        (["trainer.check_val_every_n_epoch=2", "trainer.max_epochs=3"], [0, 2, 3], [0, 8, 12]),
        (["trainer.val_check_interval=3"], [0, 0.75, 1.75, 2], [0, 3, 7, 8]),
        (["trainer.max_steps=5", "trainer.max_epochs=-1"], [0, 1, 1.25], [0, 4, 5]),
        (["trainer.num_sanity_val_steps=0", "head=rbf"], [1, 2], [4, 8]),
        (["trainer.fast_dev_run=true"], [1], [1]),
        (["trainer.max_time=00:00:00:00", "trainer.min_steps=6"], [0, 1, 1.5], [0, 4, 6]),
        (
            [
                *("trainer.max_time=00:00:00:00", "trainer.min_epochs=1"),
                "trainer.check_val_every_n_epoch=2",
            ],
            [0, 1],
            [0, 4],
        ),
    ],
)
def test_validation_follows_the_trainer_and_always_sees_the_final_model(
    run_cli, overrides, epochs, steps
):
    write_files(".", {"own_callbacks.py": CALLBACKS_SOURCE})
    run_cli(*TRAIN_ARGUMENTS, *CRASH_OVERRIDES, *overrides, "name=a")
    assert (read_epoch_metrics("a").epoch.tolist(), read_epoch_metrics("a").steps.tolist()) == (
        epochs,
        steps,
    )


def test_a_schedule_by_epoch_spans_the_run(run_cli):
    schedule = "scheduler=polynomial", "scheduler.interval=epoch", "optimizer.lr=0.001"
    run_cli(*TRAIN_ARGUMENTS, *schedule, "name=a")
    assert load_run_checkpoint("a")["optimizer_states"][0]["param_groups"][0]["lr"] == 0


@pytest.mark.parametrize("overrides", [["scheduler=cosine"], ["scheduler.warmup=0.5"]])
def test_a_schedule_that_depends_on_the_length_is_never_extended(run_cli, overrides):
    run_cli(*TRAIN_ARGUMENTS, *overrides, "trainer.max_epochs=1", "name=a")
    run_cli(*TRAIN_ARGUMENTS, *overrides, "name=a")
    run_cli(*TRAIN_ARGUMENTS, *overrides, "name=b")
    curves = sorted((pd.read_csv(job / "epochs.csv") for job in list_job_directories("a")), key=len)
    assert [len(item) for item in curves] == [2, 3]
    assert curves[1].equals(read_epoch_metrics("b"))


def test_head_lr_and_no_decay_define_the_parameter_groups(run_cli):
    prelu = "activation._target_=torch.nn.PReLU", "activation.sites=[relu6,relu7]"
    groups = "optimizer.head_lr=0.1", "optimizer.no_decay=[bias,activation]", "optimizer.lr=0.001"
    run_cli(*TRAIN_ARGUMENTS, *prelu, *groups, "trainer.max_epochs=1", "name=a")
    saved_groups = load_run_checkpoint("a")["optimizer_states"][0]["param_groups"]
    assert {(g["lr"], g["weight_decay"]): len(g["params"]) for g in saved_groups} == {
        (0.001, 1e-4): 15,
        (0.001, 0): 15 + 2,
        (0.1, 1e-4): 1,
        (0.1, 0): 1,
    }


def test_a_users_checkpoint_callback_runs_beside_ours_and_both_load(run_cli):
    override = "callbacks.each._target_=pytorch_lightning.callbacks.ModelCheckpoint"
    run_cli(*TRAIN_ARGUMENTS, override, "callbacks.each.dirpath=custom", "head=rbf", "name=a")
    faces = load_test_dataset(synthetic=SyntheticConfig(5, 7))
    images = torch.stack(
        [torch.from_numpy(faces.load_input(index, 64)) for index in range(len(faces))]
    )
    modules = [
        FaceModule.load_from_checkpoint(path) for path in ("outputs/a", *Path("custom").iterdir())
    ]
    assert torch.equal(*(module(images) for module in modules))
    trained_digests = load_run_checkpoint("a")["faceprobe"]["trained_on"]
    is_unseen = [sample.pixel_digest not in trained_digests for sample in faces.samples]
    is_wrong = (modules[0](images).argmax(1).numpy() != faces.labels)[is_unseen]
    assert 100 * is_wrong.mean() == pytest.approx(read_epoch_metrics("a").val_error.iloc[-1])
    assert modules[0].identities == faces.identities


def test_faces_are_logged_on_request(run_cli):
    run_cli(
        *TRAIN_ARGUMENTS,
        "logger=[wandb,tensorboard]",
        "logger.images=true",
        "logger.tags=a,b",
        "name=a",
    )
    (job,) = list_job_directories("a")
    assert list(job.glob("wandb/**/*.png"))
    assert list(read_wandb_records(job)[0].tags) == ["a", "b"]
    assert EventAccumulator(str(job / "tensorboard")).Reload().Tags()["images"] == [
        "crops",
        "errors",
    ]


# Each test below shows what Lightning's own piece loses, and so why ours is there.


class ImprovingModule(BoringModel):
    def validation_step(self, batch, batch_idx):
        self.log("val_error", -float(self.global_step))


def build_boring_trainer(**arguments):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return Trainer(limit_train_batches=1, limit_val_batches=1, **quiet, **arguments)


def test_modelcheckpoint_writes_at_every_improvement_and_ours_once(run_cli, tmp_path, monkeypatch):
    written = []
    for io in (TorchCheckpointIO, AtomicCheckpointIO):
        monkeypatch.setattr(
            io, "save_checkpoint", lambda _, __, path, **___: written.append(Path(path).name)
        )
    callback = ModelCheckpoint(tmp_path, monitor="val_error", save_last=True)
    build_boring_trainer(max_epochs=4, callbacks=[callback], logger=False).fit(ImprovingModule())
    assert len(written) == 8
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=4")
    assert written[8:] == ["best.ckpt", "last.ckpt"]


def test_lightnings_loggers_lose_epoch_0_and_the_past_of_a_resumed_run(tmp_path):
    for epochs, start in ((1, None), (2, tmp_path / "a.ckpt")):
        logger = CSVLogger(tmp_path, version="")
        trainer = build_boring_trainer(
            max_epochs=epochs, logger=logger, enable_checkpointing=False, num_sanity_val_steps=-1
        )
        trainer.fit(ImprovingModule(), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        assert pd.read_csv(Path(logger.log_dir, "metrics.csv")).val_error.tolist() == [-epochs]


def test_lightnings_wandb_logger_merges_the_jobs_of_a_sweep(tmp_path):
    runs = []
    for _ in range(2):
        logger = WandbLogger(save_dir=tmp_path, mode="offline")
        runs.append(logger.experiment)
        logger.finalize("success")
    runs[0].finish()
    assert runs[0] is runs[1]


def test_a_run_resumes_from_within_an_epoch(run_cli, monkeypatch):
    for module in ("module", "checkpointing"):
        monkeypatch.setattr(f"faceprobe.training.{module}.RESEED_INTERVAL", 3)
    write_files(".", {"own_callbacks.py": CALLBACKS_SOURCE})
    command = (
        *TRAIN_ARGUMENTS,
        *CRASH_OVERRIDES,
        "batch_size=2",
        "scheduler=cosine",
        "augment=light",
    )
    command += "trainer.log_every_n_steps=2", "workers=1"
    run_cli(*command, "name=unbroken")
    for crash_at, saved_at in ((5, 3), (15, 14)):  # an epoch has eight steps
        with monkeypatch.context() as patch:
            patch.setenv("CRASH_AT", str(crash_at))
            run_cli(*command, "name=resumed", expect_failure=True)
        assert load_run_checkpoint("resumed")["global_step"] == saved_at
    run_cli(*command, "name=resumed")
    assert read_run_results("resumed").equals(read_run_results("unbroken"))
    states = (load_run_checkpoint(run)["state_dict"] for run in ("unbroken", "resumed"))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert read_logged_metrics("resumed").train_loss_step.dropna().tolist() == pytest.approx(
        read_logged_metrics("unbroken").train_loss_step.dropna().tolist()
    )
