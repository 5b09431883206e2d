import numpy as np
import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from faceprobe import RetrievalCallback, RetrievalMetrics
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.checkpoints import read_checkpoint
from faceprobe.models.components import ComponentSpec
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    make_model_spec,
    read_epoch_metrics,
    read_mean_score,
    read_run_results,
)


@pytest.mark.slow
def test_the_backbone_learns_through_the_rbf_head(run_cli):
    run_cli("train", "experiment=smoke", "head=rbf", "trainer.max_epochs=8", "logger=csv", "name=a")
    before, after = read_epoch_metrics("a").iloc[0], read_epoch_metrics("a").iloc[-1]
    assert after.val_error < before.val_error - 10
    assert after["map"] > before["map"] + 15  # which the head has no part in
    initial = make_model_spec().build().layers.conv1_1.weight
    assert (
        load_run_checkpoint("a")["state_dict"]["backbone.layers.conv1_1.weight"] - initial
    ).abs().max() > 0.01


def test_the_loss_curve_has_not_moved(run_cli):
    """Recorded from 0.2.0. A refactoring must not change it; a deliberate change records it anew.

    Alpha and the weight decay are raised so that their terms exceed the tolerance: without weight
    decay the losses move by 3e-3, and without the mean term of AB-ReLU's gradient by 4e-4.
    """
    run_cli(*TRAIN_ARGUMENTS, "activation.alpha=0.5", "optimizer.weight_decay=0.05", "name=a")
    epochs = read_epoch_metrics("a")
    assert epochs.val_loss.tolist() == pytest.approx([1.605954, 1.578913, 1.526233], rel=2e-5)
    assert epochs.train_loss[1:].tolist() == pytest.approx([1.638228, 1.539495], rel=2e-5)


@pytest.mark.parametrize(("head", "workers"), [("softmax", 2), ("rbf", 0), ("arcface", 0)])
def test_two_and_two_epochs_equal_four_bit_for_bit(run_cli, head, workers):
    command = *TRAIN_ARGUMENTS, f"head={head}", "augment=strong"
    run_cli(*command, "trainer.max_epochs=4", "name=whole")
    run_cli(*command, f"workers={workers}", "name=parts")
    run_cli(*command, f"workers={workers}", "trainer.max_epochs=4", "name=parts")
    assert len(list_job_directories("parts")) == 1
    for name in ("last.ckpt", "best.ckpt"):
        states = [load_run_checkpoint(run, name)["state_dict"] for run in ("whole", "parts")]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    assert read_epoch_metrics("parts").equals(read_epoch_metrics("whole"))
    assert (
        load_run_checkpoint("whole", "best.ckpt")["epoch"]
        == read_epoch_metrics("whole").val_error.idxmin()
    )


def test_frozen_layers_run_once_an_image_and_train_as_they_would_uncached(run_cli, monkeypatch):
    image_counts, run = [], Backbone.run_stages

    def run_and_count(self, x, names):
        image_counts.append(len(x) * ("conv1_1" in names and bool(x.any())))
        return run(self, x, names)

    monkeypatch.setattr(Backbone, "run_stages", run_and_count)
    command = *TRAIN_ARGUMENTS, "backbone.freeze_until=pool3", "cache_dir=cache"
    run_cli(*command, "name=cached")
    assert sum(image_counts) == 35
    run_cli(*command, "augment=flip", "augment.transforms.flip.p=0", "name=direct")
    assert read_epoch_metrics("cached").val_loss.tolist() == pytest.approx(
        read_epoch_metrics("direct").val_loss, rel=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ([], 15),
        (["backbone.freeze_until=pool5"], 2),
        (["backbone.freeze_until=pool5", "activation.sites=relu1_1"], 1),
    ],
)
def test_the_activation_goes_to_the_trained_or_the_named_sites(run_cli, overrides, count):
    run_cli(*TRAIN_ARGUMENTS, *overrides, "trainer.max_epochs=1", "name=a")
    activations = read_checkpoint(list_job_directories("a")[0]).metadata.model.activations
    assert (
        list(activations.values())
        == [ComponentSpec("activation", "ab_relu", {"alpha": 0.1})] * count
    )


def test_every_activation_and_optimizer_trains_in_mixed_precision(run_cli):
    activations = "activation=relu,leaky_relu,frelu,sigmoid,native"
    run_cli(
        *TRAIN_ARGUMENTS,
        "-m",
        activations,
        "optimizer=adamw",
        "trainer.max_epochs=1",
        "trainer.precision=bf16-mixed",
        "trainer.gradient_clip_val=5",
        "name=a",
    )
    losses = read_run_results("a").query("metric == 'train_loss'").set_index("activation").value
    assert losses["native"] == losses["relu"]
    assert losses.nunique() == 4


def test_frozen_weights_are_named_and_not_stored(run_cli, shared_directory, tmp_path):
    weights = tmp_path / "mine.pt"
    weights.write_bytes((shared_directory / "models/mobilefacenet.pt").read_bytes())
    command = (
        *TRAIN_ARGUMENTS,
        "backbone=mobilefacenet",
        "crop=none",
        "backbone.freeze_until=block14",
        "head=arcface",
        "sampler=balanced",
        "split.held_out=0.4",
        "name=a",
    )
    run_cli(*command, f"backbone.weights={weights}", "trainer.max_epochs=1")
    weights.unlink()  # found again, by its hash, in the model directory
    run_cli(*command)
    assert {
        key.split(".")[2] for key in load_run_checkpoint("a")["state_dict"] if "layers" in key
    } == {
        "block15",
        "conv2",
        "gdconv",
        "conv3",
    }
    assert np.isfinite(read_mean_score("a", "map", subset="held_out", epoch=2))
    run_cli("retrieve", *TRAIN_ARGUMENTS[1:4], "checkpoint=outputs/a", "logger=csv")
    weights.write_bytes(b"others")
    error = run_cli(
        "retrieve",
        *TRAIN_ARGUMENTS[1:4],
        "checkpoint=outputs/a",
        f"backbone.weights={weights}",
        expect_failure=True,
    ).err
    assert "requires other weights" in error


@pytest.mark.parametrize("head", ["softmax", "rbf"])
def test_divergence_is_an_error(run_cli, head):
    assert (
        "Lower optimizer.lr"
        in run_cli(*TRAIN_ARGUMENTS, f"head={head}", "optimizer.lr=1e20", expect_failure=True).err
    )


def test_a_user_error_in_a_loaders_worker_has_no_traceback(run_cli):
    to_float = "+augment.transforms.float._target_=albumentations.ToFloat"
    error = run_cli(*TRAIN_ARGUMENTS, to_float, "workers=1", expect_failure=True).err
    assert error.startswith("error: An augmentation must keep")


def test_a_failed_checkpoint_write_keeps_the_previous_one_and_says_so(run_cli, monkeypatch):
    run_cli(*TRAIN_ARGUMENTS, "name=a")
    before = (list_job_directories("a")[0] / "last.ckpt").read_bytes()

    def fail_with_full_disk(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fail_with_full_disk)
        error = run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=3", "name=a", expect_failure=True).err
    assert "No space left on device).\nThe previous checkpoint is intact" in error
    assert (list_job_directories("a")[0] / "last.ckpt").read_bytes() == before
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=3", "name=a")
    assert read_epoch_metrics("a").epoch.tolist() == [0, 1, 2, 3]


class ForeignModule(LightningModule):
    def validation_step(self, batch, batch_idx):
        return {"features": batch[0], "labels": batch[1]}


def test_the_callback_works_in_any_lightning_module():
    features, labels = torch.randn(21, 4, generator=torch.manual_seed(0)), torch.arange(21) % 3
    trainer = Trainer(callbacks=[RetrievalCallback(ks=[2])], logger=False, accelerator="cpu")
    (logged,) = trainer.validate(
        ForeignModule(), DataLoader(TensorDataset(features, labels), 4), verbose=False
    )
    assert logged == pytest.approx(
        {k: float(v) for k, v in RetrievalMetrics([2])(features, labels).items()}
    )


def test_workers_last_through_the_run_and_serve_only_work_by_image(run_cli, monkeypatch):
    started, start = [], DataLoader._get_iterator
    monkeypatch.setattr(
        DataLoader, "_get_iterator", lambda self: started.append(self.num_workers) or start(self)
    )
    run_cli(*TRAIN_ARGUMENTS, "workers=2", "augment=flip")
    assert not any(started)
    run_cli(*TRAIN_ARGUMENTS, "workers=2", "augment=light", "trainer.max_epochs=3")
    assert started.count(2) == 1


@pytest.mark.parametrize(("has_amx", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bfloat16_is_the_default_only_with_amx(run_cli, monkeypatch, has_amx, expected):
    capabilities = {"avx512_bf16": True, "amx_bf16": has_amx}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert f"precision: {expected}" in run_cli("train", "--cfg", "job").out


def test_only_a_run_that_recorded_its_first_epoch_is_said_to_have_had_little_to_learn(
    run_cli, monkeypatch
):
    monkeypatch.setattr("faceprobe.commands.train._CONVERGED_LOSS_THRESHOLD", 100)
    assert "little to learn" in "".join(run_cli(*TRAIN_ARGUMENTS))
    assert "little to learn" not in "".join(
        run_cli(*TRAIN_ARGUMENTS, "trainer.check_val_every_n_epoch=2")
    )
