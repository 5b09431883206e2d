"""Compares `backbone=iresnet` with plain implementations of the networks whose files it reads."""

import argparse
import json
from functools import cache

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import faceprobe
from faceprobe import UserError
from faceprobe.models.backbones.iresnet import IResNet
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.catalog import Catalog
from tests.helpers import make_model_spec

RGB_IMAGES = torch.randint(256, (1, 112, 112, 3), generator=torch.manual_seed(0)).byte()
BGR_IMAGES = RGB_IMAGES.flip(3)
STAGE_WIDTHS = 64, 128, 256, 512


class RandomLayers:
    """Applies layers with new random tensors, and collects those in the state dict `state`."""

    def __init__(self, epsilon=1e-5):
        torch.manual_seed(0)
        self.state, self.epsilon = {}, epsilon

    def create_tensor(self, key, *shape, mean=0.0, std=0.1):
        self.state[key] = mean + std * torch.randn(shape)
        return self.state[key]

    def apply_conv(self, name, x, width, kernel_size, stride):
        shape = width, x.shape[1], kernel_size, kernel_size
        std = 0.7 / kernel_size / x.shape[1] ** 0.5
        weight = self.create_tensor(f"{name}.weight", *shape, std=std)
        return F.conv2d(x, weight, None, stride, kernel_size // 2)

    def apply_norm(self, name, x, is_affine=True):
        self.state[f"{name}.num_batches_tracked"] = torch.tensor(0)
        means = {"running_mean": 0, "running_var": 1} | (
            {"weight": 1, "bias": 0} if is_affine else {}
        )
        tensors = [self.create_tensor(f"{name}.{k}", x.shape[1], mean=means[k]) for k in means]
        if is_affine:  # With a small variance in one channel, the epsilon matters.
            tensors[1][0], tensors[2][0] = 1e-5, 5e-3
        return F.batch_norm(x, *tensors, eps=self.epsilon)

    def apply_prelu(self, name, x):
        return F.prelu(x, self.create_tensor(f"{name}.weight", x.shape[1], mean=0.25))

    def apply_linear(self, name, x, size):
        weight = self.create_tensor(f"{name}.weight", size, x[0].numel(), std=0.01)
        return F.linear(x.flatten(1), weight, self.create_tensor(f"{name}.bias", size))


@cache
def run_iresnet(embedding_size, mean=127.5, deviation=127.5, epsilon=1e-5):
    """Return a random IResNet-18 state dict with arcface_torch's keys, and its embedding."""
    layers = RandomLayers(epsilon)
    x = (RGB_IMAGES.permute(0, 3, 1, 2).float() - mean) / deviation
    x = layers.apply_prelu(
        "prelu", layers.apply_norm("bn1", layers.apply_conv("conv1", x, 64, 3, 1))
    )
    for stage, width in enumerate(STAGE_WIDTHS, 1):
        for name, stride in ((f"layer{stage}.0", 2), (f"layer{stage}.1", 1)):
            y = layers.apply_conv(f"{name}.conv1", layers.apply_norm(f"{name}.bn1", x), width, 3, 1)
            y = layers.apply_prelu(f"{name}.prelu", layers.apply_norm(f"{name}.bn2", y))
            y = layers.apply_conv(f"{name}.conv2", y, width, 3, stride)
            if stride == 2:
                x = layers.apply_conv(f"{name}.downsample.0", x, width, 1, 2)
                x = layers.apply_norm(f"{name}.downsample.1", x)
            x = x + layers.apply_norm(f"{name}.bn3", y)
    x = layers.apply_linear("fc", layers.apply_norm("bn2", x), embedding_size)
    return layers.state, layers.apply_norm("features", x)


@cache
def run_adaface_network(embedding_size):
    """Return a random state dict of AdaFace's `ir_18`, and its unnormalized embedding."""
    layers = RandomLayers()
    x = layers.apply_conv("input_layer.0", RGB_IMAGES.permute(0, 3, 1, 2) / 127.5 - 1, 64, 3, 1)
    x = layers.apply_prelu("input_layer.2", layers.apply_norm("input_layer.1", x))
    for index in range(8):
        name, width, stride = f"body.{index}", STAGE_WIDTHS[index // 2], 2 - index % 2
        y = layers.apply_norm(f"{name}.res_layer.0", x)
        y = layers.apply_conv(f"{name}.res_layer.1", y, width, 3, 1)
        y = layers.apply_prelu(f"{name}.res_layer.3", layers.apply_norm(f"{name}.res_layer.2", y))
        y = layers.apply_conv(f"{name}.res_layer.4", y, width, 3, stride)
        if x.shape[1] == width:
            x = x[:, :, ::stride, ::stride]
        else:
            x = layers.apply_conv(f"{name}.shortcut_layer.0", x, width, 1, stride)
            x = layers.apply_norm(f"{name}.shortcut_layer.1", x)
        x = x + layers.apply_norm(f"{name}.res_layer.5", y)
    x = layers.apply_linear(
        "output_layer.3", layers.apply_norm("output_layer.0", x), embedding_size
    )
    return layers.state, layers.apply_norm("output_layer.4", x, is_affine=False)


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@torch.no_grad()
def assert_embedding(path, images, expected):
    """Check the file's embedding of `images`, which must reach the network as `RGB_IMAGES`."""
    backbone = make_model_spec("iresnet", weights=path).build()
    torch.testing.assert_close(backbone(images), expected, atol=2e-3, rtol=1e-3)
    return backbone


@pytest.mark.slow
def test_an_arcface_torch_file_matches_the_reference_network(tmp_path):
    state, expected = run_iresnet(32)
    torch.save(state, path := tmp_path / "backbone.pth")
    backbone = assert_embedding(path, RGB_IMAGES, expected)
    assert backbone.layers.state_dict().keys() == state.keys()
    assert len(backbone.sites) == 9
    assert not backbone.layers.features.weight.requires_grad


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["features.module.", "module.features."])
def test_a_magface_file_matches_the_reference_network(prefix, tmp_path):
    state, expected = run_iresnet(32, mean=0, deviation=255, epsilon=2e-5)
    head = {prefix.replace("features", "fc") + "weight": torch.ones(32, 9)}
    content = {"epoch": 25, "arch": "iresnet18", "state_dict": add_prefix(prefix, state) | head}
    torch.save(content, path := tmp_path / "magface.pth", _use_new_zipfile_serialization=False)
    assert_embedding(path, BGR_IMAGES, expected)


@pytest.mark.slow
def test_an_adaface_file_matches_the_reference_network(tmp_path):
    state, expected = run_adaface_network(24)
    head = {"head.kernel": torch.ones(24, 9), "head.batch_mean": torch.ones(1)}
    content = {"state_dict": add_prefix("model.", state) | head, "args": argparse.Namespace(m=0.4)}
    torch.save(content, path := tmp_path / "adaface.ckpt")
    assert_embedding(path, BGR_IMAGES, expected)


@pytest.mark.slow
def test_a_cvlface_model_takes_its_channel_order_from_its_config(tmp_path):
    state, expected = run_adaface_network(24)
    save_file(add_prefix("model.net.", state), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"conf": {"color_space": "RGB"}}))
    assert_embedding(tmp_path, RGB_IMAGES, expected)

    state, expected = run_iresnet(32)
    torch.save(add_prefix("net.", state), tmp_path / "model.pt")
    (tmp_path / "model.yaml").write_text("color_space: 'BGR'\n")
    assert_embedding(tmp_path / "model.pt", BGR_IMAGES, expected)


@pytest.mark.slow
def test_a_cvlface_file_without_its_config_needs_the_channel_order(tmp_path):
    state, expected = run_adaface_network(24)
    save_file(add_prefix("model.net.", state), path := tmp_path / "model.safetensors")
    overrides = [f"backbone.weights={path}", "crop=none", "mirror=false"]
    with pytest.raises(UserError, match=r"Set backbone\.preprocessing\.channels"):
        faceprobe.load("iresnet", overrides)
    model = faceprobe.load("iresnet", [*overrides, "backbone.preprocessing.channels=bgr"])
    actual = torch.as_tensor(model.embed(list(BGR_IMAGES.numpy())))
    torch.testing.assert_close(actual, F.normalize(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("stored_depth", "options", "message"),
    [
        (200, {}, r"Set backbone\.depth=200"),
        (18, {"depth": 34}, r"Set backbone\.depth=18"),
        (18, {"embedding_size": 128}, r"fc\.weight should be \(128, 25088\)"),
    ],
)
def test_a_file_of_another_architecture_is_refused(stored_depth, options, message, tmp_path):
    with torch.device("meta"):
        state = IResNet(None, stored_depth).layers.state_dict()
    path = tmp_path / "backbone.pth"
    torch.save({key: torch.zeros(()).expand(tensor.shape) for key, tensor in state.items()}, path)
    with pytest.raises(UserError, match=message), torch.device("meta"):
        IResNet(path, **options)


@pytest.mark.slow
@torch.no_grad()
def test_a_saved_model_opens_with_the_deeper_file_that_it_was_saved_with(tmp_path):
    state, expected = run_iresnet(32)
    with torch.device("meta"):
        deeper_state = IResNet(None, 200).layers.state_dict()
    surplus = {key: torch.zeros(()).expand(tensor.shape) for key, tensor in deeper_state.items()}
    torch.save(state, path := tmp_path / "backbone.pth")
    stored = make_model_spec("iresnet", weights=path).to_stored()
    torch.save({"features.prelu.weight": torch.ones(64)} | surplus | state, path)
    backbone = ModelSpec.from_stored(stored, {}, Catalog(), 2).build()
    torch.testing.assert_close(backbone(RGB_IMAGES), expected, atol=2e-3, rtol=1e-3)
    with pytest.raises(UserError, match=r"Set backbone\.depth=200"):
        make_model_spec("iresnet", weights=path).build()


@pytest.mark.parametrize(("depth", "block_count"), [(34, 16), (50, 24), (100, 49)])
def test_depth_is_the_number_of_weight_layers(depth, block_count):
    with torch.device("meta"):
        sites = [name for name in IResNet(None, depth).module_paths if name.endswith(".prelu")]
    assert len(sites) == block_count == (depth - 2) // 2
