"""A finished job's checkpoints give the job's scores, whatever its callbacks do to the weights."""

import pytest
import torch
from torch.nn import functional as F

from faceprobe import FaceModule
from faceprobe.data.sources.synthetic import SyntheticConfig
from tests.helpers import (
    TRAIN_ARGUMENTS,
    compute_mean_heights,
    list_job_directories,
    load_run_checkpoint,
    load_test_dataset,
    read_epoch_metrics,
    write_files,
)

PARTS = """
import os
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import WeightAveraging
from torch import nn


class Normalized(nn.Sequential):
    size = 32

    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 8, stride=8), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())


class Linear(nn.Sequential):
    size = 16

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(768, 16))


class EpochAveraging(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@torch.no_grad()
def scale_weights(module, factor):
    for parameter in module.parameters():
        parameter.mul_(factor)


class Swap(Callback):
    def on_validation_start(self, trainer, module):
        scale_weights(module, 0.5)

    def on_validation_end(self, trainer, module):
        scale_weights(module, 2)


class ShrinkAtEnd(Callback):
    def on_train_end(self, trainer, module):
        scale_weights(module, 0.01)


class StopUnvalidated(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 2


class Hook(Callback):
    def on_train_start(self, trainer, module):
        conv = next(m for m in module.modules() if isinstance(m, nn.Conv2d))
        conv.register_forward_hook(lambda _module, _inputs, output: -output)


class Unfreeze(Callback):
    def on_train_start(self, trainer, module):
        module.requires_grad_()


class Interrupt(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2 and os.environ.get("INTERRUPT"):
            raise KeyboardInterrupt

    def on_fit_end(self, trainer, module):
        if os.environ.get("INTERRUPT_AT_END"):
            raise KeyboardInterrupt
"""
LIGHTNING = "pytorch_lightning.callbacks"
CALLBACKS = {
    "lightning_ema": f"{{_target_: {LIGHTNING}.EMAWeightAveraging, decay: 0.9}}",
    "swa": f"{{_target_: {LIGHTNING}.StochasticWeightAveraging, swa_lrs: 0.1, swa_epoch_start: 2}}",
    "pruning": f"{{_target_: {LIGHTNING}.ModelPruning, pruning_fn: l1_unstructured, amount: 0.3}}",
    **{
        name: f"{{_target_: weight_parts.{name}}}"
        for name in (
            *("EpochAveraging", "Swap", "ShrinkAtEnd", "StopUnvalidated"),
            *("Hook", "Unfreeze", "Interrupt"),
        )
    },
}


@pytest.fixture
def train(run_cli):
    files = {f"callbacks/{name}.yaml": f"{name}: {node}" for name, node in CALLBACKS.items()}
    files["backbone/normalized.yaml"] = "_target_: weight_parts.Normalized"
    files["backbone/linear.yaml"] = "_target_: weight_parts.Linear"
    write_files("parts", files | {"weight_parts.py": PARTS})

    def run(*overrides, **options):
        arguments = *TRAIN_ARGUMENTS, "--config-dir=parts", "trainer.max_epochs=4", "name=a"
        return run_cli(*arguments, *overrides, **options)

    return run


@torch.no_grad()
def compute_validation_loss(filename):
    """Return the validation loss of a checkpoint of run `a`, computed outside training."""
    path = list_job_directories("a")[0] / filename
    module = FaceModule.load_from_checkpoint(path, config_dir="parts")
    faces = load_test_dataset(synthetic=SyntheticConfig(5, 7))
    indices = (~module.metadata.trained_on.compute_seen_mask(faces.samples)).nonzero()[0]
    images = [torch.from_numpy(faces.load_input(index, module.backbone.size)) for index in indices]
    logits = module(torch.stack(images))
    return F.cross_entropy(logits, torch.from_numpy(faces.labels[indices])).item()


@pytest.mark.parametrize(
    ("overrides", "expected_epochs"),
    [
        ("callbacks=lightning_ema", [0, 1, 2, 3, 4]),
        ("callbacks=EpochAveraging backbone=normalized", [0, 1, 2, 3, 4]),
        ("callbacks=swa", [0, 1, 2, 3, 4]),
        ("callbacks=swa backbone=normalized", [0, 1, 2, 3, 4, 5]),
        ("callbacks=pruning backbone=linear", [0, 1, 2, 3, 4]),
        ("callbacks=Swap backbone=normalized", [0, 1, 2, 3, 4]),
        ("callbacks=ShrinkAtEnd backbone=normalized", [0, 1, 2, 3, 4]),
        ("callbacks=ShrinkAtEnd backbone=normalized head=rbf", [0, 1, 2, 3, 4]),
        (
            "callbacks=StopUnvalidated backbone=normalized trainer.check_val_every_n_epoch=2",
            [0, 2, 3],
        ),
    ],
)
def test_both_checkpoints_reproduce_their_scores(train, overrides, expected_epochs):
    train(*overrides.split(), "checkpoints.monitor=val_loss")
    epochs = read_epoch_metrics("a")
    assert epochs.epoch.tolist() == expected_epochs
    assert compute_validation_loss("last.ckpt") == pytest.approx(epochs.val_loss.iloc[-1], rel=1e-4)
    assert compute_validation_loss("best.ckpt") == pytest.approx(epochs.val_loss.min(), rel=1e-4)
    assert load_run_checkpoint("a")["faceprobe"]["training"]["stage"] == "last"
    assert epochs.val_error_area.tolist() == pytest.approx(compute_mean_heights(epochs), abs=1e-4)


def test_stochastic_weight_averaging_ends_with_the_average(train):
    train("callbacks=swa")
    checkpoint = load_run_checkpoint("a")
    average = checkpoint["callbacks"]["StochasticWeightAveraging"]["average_model_state"]
    torch.testing.assert_close(checkpoint["state_dict"], dict(average), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("callback", "variable"),
    [
        ("lightning_ema", "INTERRUPT"),
        ("lightning_ema", "INTERRUPT_AT_END"),
        ("swa", "INTERRUPT_AT_END"),
    ],
)
def test_a_resumed_average_equals_an_uninterrupted_one(train, monkeypatch, callback, variable):
    overrides = (
        f"callbacks=[{callback},Interrupt]",
        "backbone=normalized",
        "checkpoints.every_seconds=0",
    )
    train(*overrides, "name=uninterrupted")
    monkeypatch.setenv(variable, "1")
    train(*overrides, expect_failure=True)
    monkeypatch.delenv(variable)
    assert "Resuming" in "".join(train(*overrides))
    assert read_epoch_metrics("a").equals(read_epoch_metrics("uninterrupted"))
    states = [load_run_checkpoint(run)["state_dict"] for run in ("a", "uninterrupted")]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("callbacks=Hook backbone=normalized", "would not reproduce"),
        ("callbacks=Unfreeze backbone.freeze_until=pool1", "unfroze the layer conv1"),
        ("callbacks=lightning_ema head=rbf", "callbacks.lightning_ema would average a head"),
        (
            "callbacks=swa backbone=normalized backbone.batch_norm=frozen",
            "callbacks.swa would reset",
        ),
    ],
)
def test_a_change_that_no_checkpoint_can_hold_is_refused(train, overrides, message):
    assert message in train(*overrides.split(), expect_failure=True).err
    assert not (list_job_directories("a")[0] / "results.csv").exists()
