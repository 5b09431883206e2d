"""Layer decay, the moving average, head initialization, `split.train=all` and the best epoch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from faceprobe import FaceModule
from faceprobe.data.adaface_augmentations import LowResolution, MaskOutsideCrop
from faceprobe.data.batches import Augmentation
from faceprobe.data.sampling import BatchKey
from faceprobe.data.sources.synthetic import SyntheticConfig
from faceprobe.models.backbones.module_backbone import ModuleBackbone
from faceprobe.models.components import ComponentSpec
from faceprobe.runs.results import read_csv
from faceprobe.training.optimization import compute_layer_depths
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    load_test_dataset,
    make_model_spec,
    read_epoch_metrics,
    save_synthetic_face,
    write_files,
)

ONE_EPOCH = *TRAIN_ARGUMENTS, "trainer.max_epochs=1", "name=a"


def load_images(is_trained):
    """Return the images and labels that the run `a` was, or was not, trained on."""
    faces = load_test_dataset(synthetic=SyntheticConfig(5, 7))
    trained = load_run_checkpoint("a")["faceprobe"]["trained_on"]
    indices = np.flatnonzero([(s.pixel_digest in trained) == is_trained for s in faces.samples])
    images = np.stack([faces.load_input(index, 64) for index in indices])
    return torch.from_numpy(images), torch.from_numpy(faces.labels[indices])


def test_each_earlier_layer_has_a_lower_rate_and_parameters_are_named(run_cli):
    run_cli(*ONE_EPOCH, "optimizer.layer_decay=0.5", "optimizer.lr=0.001", "optimizer.head_lr=0.1")
    groups = load_run_checkpoint("a")["optimizer_states"][0]["param_groups"]
    rates = {name: group["lr"] for group in groups for name in group["param_names"]}
    layers = [name for name in make_model_spec().build().layer_names if name[:2] in ("co", "fc")]
    expected = {f"head.linear.{kind}": 0.1 for kind in ("weight", "bias")} | {
        f"backbone.layers.{layer}.{kind}": 0.001 * 0.5**depth
        for depth, layer in enumerate(reversed(layers))
        for kind in ("weight", "bias")
    }
    assert rates == pytest.approx(expected)


def test_layers_follow_the_order_of_execution_and_a_block_is_one_layer():
    class Network(nn.Module):
        size = 4

        def __init__(self):
            super().__init__()
            self.last, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
            self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 1, 4) for _ in range(2))
            self.position = nn.Parameter(torch.zeros(4))

        def forward(self, x):
            return self.last(self.norm(self.blocks[1](self.blocks[0](x[:, 0] + self.position))))

    backbone = ModuleBackbone(network := Network())
    depths = compute_layer_depths(backbone)
    modules = network.blocks[0], network.blocks[1], network.norm, network.last
    assert [{depths[p] for p in item.parameters()} for item in modules] == [{2}, {1}, {1}, {0}]
    assert depths[network.position] == 2


RECORDER_SOURCE = """
    import torch
    from pytorch_lightning import Callback

    class Recorder(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            torch.save(module.backbone.layers.fc7.weight, f"step{trainer.global_step}.pt")
"""


@pytest.mark.parametrize("head", ["softmax", "rbf"])
def test_the_moving_average_follows_its_formula_and_is_what_is_scored_and_saved(run_cli, head):
    write_files(".", {"weight_recorder.py": RECORDER_SOURCE})
    recorder = "callbacks.recorder._target_=weight_recorder.Recorder"
    run_cli(
        *TRAIN_ARGUMENTS,
        "callbacks=ema",
        "callbacks.ema.decay=0.3",
        recorder,
        f"head={head}",
        "name=a",
    )
    average = make_model_spec().build().layers.fc7.weight
    for step in range(1, 9):
        decay = min(0.3, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * torch.load(f"step{step}.pt")
    (job,), epochs = list_job_directories("a"), read_epoch_metrics("a")
    last, best = (FaceModule.load_from_checkpoint(job / n) for n in ("last.ckpt", "best.ckpt"))
    torch.testing.assert_close(last.backbone.layers.fc7.weight, average, rtol=0, atol=1e-7)
    assert not torch.allclose(average, torch.load("step8.pt"), rtol=0, atol=1e-6)
    images, labels = load_images(is_trained=False)
    for module, epoch in ((last, 2), (best, epochs.val_error.idxmin())):
        loss = F.cross_entropy(module(images), labels).item()
        assert loss == pytest.approx(epochs.val_loss[epoch], rel=1e-4)


@pytest.mark.parametrize(
    ("head", "init", "key"),
    [
        ("softmax", "class_means", "head.linear.weight"),
        ("arcface", "null", "head.centres"),
        ("arcface", "random", "head.centres"),
    ],
)
def test_the_centers_start_as_requested(run_cli, head, init, key):
    run_cli(*ONE_EPOCH, f"head={head}", f"head.init={init}", "optimizer.lr=1e-30")
    images, labels = load_images(is_trained=True)
    features = F.normalize(FaceModule.load_from_checkpoint("outputs/a").features(images))
    means = torch.stack([features[labels == label].mean(0) for label in range(5)])
    similarities = F.cosine_similarity(load_run_checkpoint("a")["state_dict"][key], means)
    assert similarities.max() < 0.5 if init == "random" else similarities.min() > 0.9999


def test_training_on_all_the_images_selects_the_best_epoch_on_pairs(run_cli):
    for identity in range(2):
        for index in range(3):
            save_synthetic_face(Path(f"{identity}{index}.png"), 20 + identity, index)
    rows = [f"00.png,{i}{fold}.png,{1 - i},{fold}" for fold in (1, 2) for i in (0, 1)]
    Path("list.csv").write_text("\n".join(["path1,path2,same,fold", *rows]))
    arguments = *TRAIN_ARGUMENTS, "split.train=all"
    output = run_cli(*arguments, "pairs=list.csv", "-m", "name=a").out
    assert "list/accuracy" in output
    assert "error at best epoch" not in output
    epochs = read_epoch_metrics("a")
    assert len(load_run_checkpoint("a")["faceprobe"]["trained_on"]) == 35
    assert "val_error" not in epochs
    assert load_run_checkpoint("a", "best.ckpt")["epoch"] == epochs["list/accuracy"].idxmax()
    assert len(read_csv(list_job_directories("a")[0] / "outcomes.csv")) == 2 * len(rows)

    assert "training error" in run_cli(*arguments, "-m", "head=softmax,arcface", "name=b").out
    assert [path.name for path in Path("outputs/b").glob("*/*.ckpt")] == ["last.ckpt"] * 2


def test_the_monitored_metric_selects_the_best_checkpoint(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "checkpoints.monitor=val_loss", "name=a")
    overrides = "checkpoints.monitor=val_loss", "checkpoints.mode=max"
    run_cli(*TRAIN_ARGUMENTS, *overrides, "-m", "name=b")
    errors, table = read_epoch_metrics("b").val_error, read_csv(Path("outputs/b/tables/train.csv"))
    assert table["error at best epoch"].item() == pytest.approx(errors[0]) != errors.min()
    losses = read_epoch_metrics("a").val_loss
    selected = [load_run_checkpoint(run, "best.ckpt")["epoch"] for run in "ab"]
    assert selected == [losses.idxmin(), losses.idxmax()] == [2, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["head=rbf", "head.init=random"], "does not apply to head=rbf"),
        (["head.init=zeros"], "Choose from: class_means, random"),
        (["checkpoints.monitor=mine"], "add checkpoints.mode=min or max"),
        (["checkpoints.monitor=held_out/map"], "not held_out/map"),
        (["optimizer.layer_decay=2"], "optimizer.layer_decay"),
        (["split.train=all", "optimized_metric=val_error"], "split.train=all"),
    ],
)
def test_a_setting_that_cannot_apply_is_rejected(run_cli, overrides, message):
    assert message in run_cli(*ONE_EPOCH, *overrides, expect_failure=True).err


class ChannelBias(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x):
        return (x + self.bias.view(-1, *[1] * (x.ndim - 2))).relu()


def test_an_activation_is_told_its_channel_count():
    spec = ComponentSpec("activation", "bias", target=f"{__name__}.ChannelBias")
    backbone = make_model_spec().with_activation(spec, ["relu1_1", "relu2_1", "relu6"]).build()
    sizes = [len(m.bias) for m in backbone.modules() if isinstance(m, ChannelBias)]
    assert sizes == [8, 16, 128]


def augment_copies(transform, image, count=200):
    images = np.repeat(image[None], count, axis=0)
    Augmentation([transform], seed=0)(images, BatchKey(np.arange(count), np.arange(count), 0))
    return images


def test_adafaces_crop_blackens_all_but_one_rectangle_and_moves_nothing():
    image = np.random.default_rng(0).integers(1, 256, (112, 112, 3), np.uint8)
    areas = []
    for result in augment_copies(MaskOutsideCrop(p=1), image):
        is_kept = result.any(2)
        height, width = is_kept.any(1).sum(), is_kept.any(0).sum()
        assert is_kept.sum() == height * width
        assert (result[is_kept] == image[is_kept]).all()
        assert 0.73 < width / height < 1.37
        areas.append(is_kept.mean())
    assert 0.19 < min(areas) < 0.25 < 0.85 < max(areas)


def test_adafaces_low_resolution_applies_to_a_fifth_of_the_images(run_cli):
    image = np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)
    results = augment_copies(LowResolution(), image)
    changed = results[(results != image).any((1, 2, 3))].astype(float)
    assert len(changed) == pytest.approx(40, abs=15)
    assert (
        np.abs(np.diff(changed, axis=2)).mean() < 0.7 * np.abs(np.diff(image * 1.0, axis=1)).mean()
    )
    run_cli(*ONE_EPOCH, "augment=adaface")
