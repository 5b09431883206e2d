"""A user's own `compute_loss`: it trains, resumes exactly, and its checkpoint is a plain model."""

import pytest
import torch

from faceprobe import FaceModule
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    read_epoch_metrics,
    read_run_results,
    write_files,
)

METHODS_SOURCE = """
    import os

    import numpy as np
    import torch
    from pytorch_lightning import Callback
    from torch.nn import functional as F

    import faceprobe


    class Distillation(faceprobe.FaceModule):
        def __init__(self, teacher, **kwargs):
            super().__init__(**kwargs)
            self.teacher = faceprobe.load_backbone(teacher)
            self.projection = torch.nn.Linear(self.backbone.feature_count, 128)
            self.weight = torch.nn.Parameter(torch.tensor(1.0))

        def compute_loss(self, images, labels):
            assert images.dtype == torch.uint8 and not self.teacher.training
            features = self.backbone(images)
            similarity = F.cosine_similarity(self.projection(features), self.teacher(images))
            return self.head.training_loss(features, labels) - self.weight * similarity.mean()


    class Mixup(faceprobe.FaceModule):
        def compute_loss(self, images, labels):
            fraction, order = np.random.beta(1, 1), torch.randperm(len(labels))
            logits = self(fraction * images + (1 - fraction) * images[order])
            losses = self.head.loss(logits, labels), self.head.loss(logits, labels[order])
            return fraction * losses[0] + (1 - fraction) * losses[1]


    class Crash(Callback):
        def on_train_batch_end(self, trainer, *_):
            assert str(trainer.global_step) != os.environ.get("CRASH_AT")
"""
ARGUMENTS = (
    *TRAIN_ARGUMENTS,
    *("--config-dir=parts", "callbacks.crash._target_=own_methods.Crash"),
    *("checkpoints.every_seconds=0", "backbone.freeze_until=pool3"),
)


@pytest.fixture(autouse=True)
def module_files(tmp_path):
    write_files(
        tmp_path / "parts",
        {
            "own_methods.py": METHODS_SOURCE,
            "module/distillation.yaml": "_target_: own_methods.Distillation\nteacher: vgg_mini",
            "module/mixup.yaml": "_target_: own_methods.Mixup",
        },
    )


@pytest.mark.parametrize("overrides", [["module=distillation"], ["module=mixup", "callbacks=ema"]])
def test_a_resumed_run_equals_an_unbroken_one(run_cli, monkeypatch, overrides):
    run_cli(*ARGUMENTS, *overrides, "name=unbroken")
    with monkeypatch.context() as patch:
        patch.setenv("CRASH_AT", "6")
        run_cli(*ARGUMENTS, *overrides, "name=resumed", expect_failure=True)
    assert load_run_checkpoint("resumed")["global_step"] == 4
    run_cli(*ARGUMENTS, *overrides, "name=resumed")
    assert read_run_results("resumed").equals(read_run_results("unbroken"))
    states = [load_run_checkpoint(run)["state_dict"] for run in ("unbroken", "resumed")]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_its_parameters_train_and_its_teacher_is_hashed_but_not_saved(run_cli):
    arguments = *ARGUMENTS, "module=distillation", "module.teacher=outputs/teacher", "name=a"
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", "name=teacher")
    run_cli(*arguments)
    checkpoint = load_run_checkpoint("a")
    assert {key.partition(".")[0] for key in checkpoint["state_dict"]} == {
        *("backbone", "head", "projection", "weight"),
    }
    learned = read_epoch_metrics("a")["learned/weight"]
    assert learned.iloc[-1] == pytest.approx(checkpoint["state_dict"]["weight"].item())
    assert learned.iloc[-1] != learned.iloc[0] == 1
    # The checkpoint opens without the subclass's config directory.
    assert type(FaceModule.load_from_checkpoint("outputs/a")) is FaceModule

    assert "Already finished" in run_cli(*arguments).out
    run_cli(*TRAIN_ARGUMENTS, "name=teacher")  # The same path now holds other weights.
    run_cli(*arguments)
    assert len(list_job_directories("a")) == 2


def test_a_sweep_compares_it_with_the_default_module(run_cli):
    output = run_cli(*ARGUMENTS, "-m", "module=mixup,default", "trainer.max_epochs=1", "name=a").out
    assert "mixup against module=default" in output
    assert read_run_results("a").query("metric == 'train_loss'").value.nunique() == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("module._target_=torch.nn.ReLU", "subclass of faceprobe.FaceModule"),
        ("module.weight=1", "module=default takes no weight"),
    ],
)
def test_an_invalid_module_is_rejected(run_cli, override, message):
    assert message in run_cli(*TRAIN_ARGUMENTS, override, expect_failure=True).err
