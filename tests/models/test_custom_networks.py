"""Networks and heads that were not written for faceprobe."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import faceprobe
from faceprobe import Backbone, FaceModule, Site
from faceprobe.data.sources.synthetic import render_face
from faceprobe.models.activations import FReLU
from faceprobe.models.backbones.module_backbone import ModuleBackbone
from faceprobe.models.components import ComponentSpec, open_catalog
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    load_run_checkpoint,
    read_epoch_metrics,
    read_mean_score,
    write_files,
)

NETWORKS_SOURCE = """
    import torch
    from torch import nn
    from faceprobe import Head

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.norm = nn.ReLU(), nn.BatchNorm2d(8)
            self.conv = nn.Conv2d(8, 8, 3, padding=1)
        def forward(self, x):
            # An in-place activation would corrupt the skip connection.
            return x + self.norm(self.conv(self.act(x)))

    class Residual(nn.Module):
        size, mean, deviation = 16, 128, 64
        def __init__(self, width=12):
            super().__init__()
            self.classifier, self.unused = nn.Linear(width, 3), nn.ReLU()
            self.stem, self.blocks = nn.Conv2d(3, 8, 3, stride=2), nn.Sequential(Block(), Block())
            self.fc, self.norm = nn.Linear(8 * 49, width), nn.BatchNorm1d(width)
        def forward(self, x):
            x = self.blocks(self.stem(x))
            return self.classifier(self.norm(self.fc(x.view(len(x), -1))))

    def build_pretrained(weights=None):
        return nn.Sequential(nn.Conv2d(3, {"WIDE_V1": 5, None: 2}[weights], 56, 56))

    class ConstantLossHead(Head):
        def __init__(self, features, classes):
            super().__init__()
            self.linear = nn.Linear(features, classes)
        def forward(self, features):
            return self.linear(features)
        def training_loss(self, embeddings, labels):
            return 7 + 0 * embeddings.sum()
"""
CONFIG_FILES = {
    "networks.py": NETWORKS_SOURCE,
    "backbone/residual.yaml": "_target_: networks.Residual\noutput: norm",
    "backbone/function.yaml": "_target_: networks.build_pretrained\nweights: WIDE_V1",
}
TRAIN_CUSTOM = *TRAIN_ARGUMENTS, "--config-dir=custom"
DATASET_OVERRIDES = *SMALL_DATASET_OVERRIDES, "logger=csv"


@pytest.fixture(autouse=True)
def config_directory(tmp_path):
    write_files(tmp_path / "custom", CONFIG_FILES)


@pytest.mark.usefixtures("run_cli")  # It sets the working directory and restores sys.path.
def test_activation_and_layer_overrides_match_a_manually_edited_module():
    node = open_catalog("custom").read_config("backbone", "residual")
    network = ComponentSpec("backbone", "residual", target=node["_target_"]).build().eval()
    torch.save(network.state_dict(), "weights.pt")
    images = np.stack([render_face(0, identity, 0)[48:64, 48:64] for identity in range(3)])
    x = (torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() - 128.0) / 64
    for block in network.blocks:
        block.act = faceprobe.ABReLU(0.5)
    hidden = network.blocks(network.stem(x)).flatten(1)
    overrides = [
        "backbone.weights=weights.pt",
        "activation=ab_relu",
        "activation.alpha=0.5",
        "descriptor.scaling=none",
    ]
    for layer, expected in {"null": network.norm(network.fc(hidden)), "blocks.1": hidden}.items():
        layer_overrides = [*overrides, f"descriptor.layer={layer}"]
        model = faceprobe.load("residual", layer_overrides, config_dir="custom")
        assert list(model.spec.model.activations) == ["blocks.0.act", "blocks.1.act"]
        assert model.embed(images) == pytest.approx(expected.detach().numpy(), abs=1e-5)


def test_batch_norm_trains_from_scratch_and_a_checkpoint_continues_in_its_mode(run_cli):
    def load_running_mean(run):
        return load_run_checkpoint(run)["state_dict"]["backbone.layers.network.norm.running_mean"]

    # With 15 training images, the last batch of 7 has a single image.
    overrides = "backbone=residual", "batch_size=7", "head=rbf", "trainer.max_epochs=1"
    run_cli(*TRAIN_CUSTOM, *overrides, "name=a")
    assert load_running_mean("a").abs().min() > 0

    overrides = "--config-dir=custom", "checkpoint=outputs/a", "trainer.max_epochs=1"
    run_cli("train", *DATASET_OVERRIDES, *overrides, "name=b")
    run_cli("train", *DATASET_OVERRIDES, *overrides, "backbone.batch_norm=frozen", "name=c")
    run_cli("train", *DATASET_OVERRIDES, *overrides[::2], "checkpoint=outputs/c", "name=d")
    assert not torch.equal(load_running_mean("b"), load_running_mean("a"))
    assert torch.equal(load_running_mean("c"), load_running_mean("a"))
    assert torch.equal(load_running_mean("d"), load_running_mean("a"))


def test_freezing_follows_execution_order_and_the_model_exports(run_cli):
    overrides = "backbone.freeze_until=blocks.0", "activation=ab_relu", "optimizer.no_decay=norm"
    run_cli(*TRAIN_CUSTOM, "backbone=residual", *overrides, "name=a")
    initial = faceprobe.load("residual", config_dir="custom").spec.model.build().state_dict()
    trained = FaceModule.load_from_checkpoint("outputs/a", config_dir="custom").backbone
    changed_modules = {
        key.removeprefix("layers.network.").rpartition(".")[0]
        for key, tensor in trained.state_dict().items()
        if not torch.equal(initial[key], tensor)
    }
    assert changed_modules == {"blocks.1.conv", "blocks.1.norm", "fc", "norm"}
    assert list(load_run_checkpoint("a")["faceprobe"]["model"]["activations"]) == ["blocks.1.act"]

    run_cli("export", "-cd", "custom", "checkpoint=outputs/a", "file=a.onnx")
    run_cli("retrieve", *DATASET_OVERRIDES, "backbone=onnx", "backbone.weights=a.onnx", "name=b")
    expected = read_mean_score("a", "map", epoch=2)
    assert read_mean_score("b", "map") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("is_sequential", [False, True])
def test_a_module_under_two_names_runs_twice_and_has_two_sites(is_sequential):
    class SharedModuleBackbone(Backbone):
        size, mean, deviation = 1, 0, 1

    doubler, site = nn.Conv2d(3, 3, 1, bias=False, groups=3), Site(nn.ReLU())
    nn.init.constant_(doubler.weight, 2)
    layers = {"a": doubler, "first": site, "b": doubler, "second": site}
    if is_sequential:
        network = nn.Sequential(OrderedDict(layers))
        network.size, network.mean, network.deviation = 1, 0, 1
        backbone = ModuleBackbone(network)
    else:
        backbone = SharedModuleBackbone(layers)
    image = torch.ones(1, 1, 1, 3, dtype=torch.uint8)
    assert backbone(image).tolist() == [[4] * 3]
    backbone.replace_activation("first", FReLU(1))
    assert backbone.sites == ["first", "second"]
    assert backbone(image).tolist() == [[6] * 3]


def test_a_head_can_compute_its_loss_from_the_embeddings(run_cli):
    run_cli(*TRAIN_CUSTOM, "backbone=residual", "head._target_=networks.ConstantLossHead", "name=a")
    assert read_epoch_metrics("a").train_loss.tolist()[1:] == [7, 7]


def test_a_head_can_be_any_module(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "head._target_=torch.nn.Linear", "name=a")
    assert read_epoch_metrics("a").val_loss.is_monotonic_decreasing


def test_a_factory_function_can_take_its_weights_by_name(run_cli):
    run_cli(*TRAIN_CUSTOM, "backbone=function", "trainer.max_epochs=1", "name=a")
    for overrides in ([], ["backbone=function"]):
        model = faceprobe.load("outputs/a", overrides, config_dir="custom")
        assert model.embed(render_face(0, 0, 0)).shape == (1, 5 * 4 * 4)


def test_the_error_for_a_wrong_input_size_states_the_size(run_cli):
    overrides = "backbone=residual", "backbone.preprocessing.size=20"
    error = run_cli(*TRAIN_CUSTOM, *overrides, expect_failure=True).err
    assert "fails on images of 20 x 20 pixels" in error
