"""Each format is written as it is documented, and checked against a reference in its axis order."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from safetensors.torch import load_file
from scipy.io import savemat

from faceprobe import UserError
from faceprobe.data.images import to_network_input
from faceprobe.data.sources.synthetic import render_face
from faceprobe.models.backbones.vgg import VGG16ImageNet, VGGFace
from faceprobe.models.backbones.vgg_files import read_vgg_weights
from faceprobe.models.weight_assignment import allow_unused_tensors

BLOCKS = [
    [f"conv{block}_{i + 1}" for i in range(count)] for block, count in enumerate((2, 2, 3, 3, 3), 1)
]
MEAN_RGB = np.array([129.1863, 104.7624, 93.5940])


class NarrowVGGFace(VGGFace):
    size, widths, hidden_size = 64, (4, 5, 6, 7, 8), 12


def make_random_layers():
    """Return a (height, width, in, out) kernel and a bias for each layer name."""
    generator, shapes, channels = np.random.default_rng(0), {}, 3
    for names, width in zip(BLOCKS, NarrowVGGFace.widths, strict=True):
        for name in names:
            shapes[name], channels = (3, 3, channels, width), width
    shapes |= {"fc6": (2, 2, 8, 12), "fc7": (1, 1, 12, 12), "fc8": (1, 1, 12, 3)}
    return {
        name: (
            generator.normal(0, np.sqrt(2 / np.prod(shape[:3])), shape).astype(np.float32),
            generator.normal(1, 1, shape[3]).astype(np.float32),
        )
        for name, shape in shapes.items()
    }


def run_convolutional_blocks(x, layers):
    """Apply conv1_1 to pool5 to one (height, width, channel) image."""
    for names in BLOCKS:
        for kernel, bias in (layers[name] for name in names):
            patches = sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))
            x = np.maximum(np.einsum("yxcij,ijco->yxo", patches, kernel) + bias, 0)
        x = x.reshape(len(x) // 2, 2, len(x) // 2, 2, -1).max(axis=(1, 3))
    return x


def write_mat(path, layers, nested=False):
    cells = []
    for name, (kernel, bias) in layers.items():
        weights = np.empty((1, 2), object)
        weights[0, 0], weights[0, 1] = kernel, bias[:, None]
        cells += [
            {"name": name, "type": "conv", "weights": weights},
            {"name": "relu", "type": "relu"},
        ]
        cells += [{"name": "dropout", "type": "dropout", "rate": 0.5}] * (nested and "fc" in name)
    content = {
        "layers": np.array([cells], object),
        "meta": {"normalization": {"imageSize": [224, 224, 3]}},
    }
    savemat(path, {"net": content} if nested else content)


def write_keras(path, layers):
    with h5py.File(path, "w") as file:
        for name, (kernel, bias) in layers.items():
            flat = kernel.reshape(-1, kernel.shape[3]) if "fc" in name else kernel
            file[f"{name}/{name}/kernel:0"], file[f"{name}/{name}/bias:0"] = flat, bias
        file.create_group("fc6/relu")


def write_torch(path, layers):
    state = {}
    for name, (kernel, bias) in layers.items():
        weight = torch.tensor(kernel).permute(3, 2, 0, 1)
        state |= {
            f"{name}.weight": weight.flatten(1) if "fc" in name else weight,
            f"{name}.bias": torch.tensor(bias),
        }
    # The published file has the legacy format.
    torch.save(state, path, _use_new_zipfile_serialization=False)


WRITERS = {
    "vgg-face.mat": write_mat,
    "vgg_face.MAT": lambda path, layers: write_mat(path, layers, nested=True),
    "vgg_face_dag.pth": write_torch,
    "rcmalli.h5": write_keras,
}


@pytest.mark.parametrize("filename", WRITERS)
def test_each_reader_matches_a_reference_in_the_formats_axis_order(filename, tmp_path):
    layers, image = make_random_layers(), to_network_input(render_face(0, 0, 0), 64)
    WRITERS[filename](tmp_path / filename, layers)
    centered = image - MEAN_RGB
    volume = run_convolutional_blocks(
        centered[..., ::-1] if filename.endswith(".h5") else centered, layers
    )
    if filename.endswith(".pth"):
        fc6_weight = torch.load(tmp_path / filename, weights_only=False)["fc6.weight"].numpy()
        hidden = fc6_weight @ volume.transpose(2, 0, 1).ravel()
    elif filename.endswith(".h5"):
        with h5py.File(tmp_path / filename) as file:
            hidden = volume.ravel() @ file["fc6/fc6/kernel:0"][()]
    else:
        hidden = np.einsum("ijc,ijco->o", volume, layers["fc6"][0])
    relu6 = np.maximum(hidden + layers["fc6"][1], 0)
    fc7_kernel, fc7_bias = layers["fc7"]
    expected = np.maximum(relu6 @ fc7_kernel[0, 0] + fc7_bias, 0)
    assert expected.any()
    actual = NarrowVGGFace(tmp_path / filename).eval()(torch.from_numpy(image)[None])[0]
    assert actual.tolist() == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("filename", WRITERS)
def test_a_layer_that_vgg16_lacks_is_refused_in_every_format(filename, tmp_path):
    layers = make_random_layers()
    WRITERS[filename](tmp_path / filename, layers | {"conv3_4": layers["conv3_3"]})
    with pytest.raises(UserError, match=r"no use for 2 of 34 tensors \(conv3_4.weight"):
        NarrowVGGFace(tmp_path / filename)


@pytest.mark.parametrize("filename", WRITERS)
def test_a_saved_model_ignores_the_layers_that_vgg16_lacks(filename, tmp_path):
    layers, path = make_random_layers(), tmp_path / filename
    WRITERS[filename](path, layers)
    expected = NarrowVGGFace(path).state_dict()
    WRITERS[filename](path, layers | {"conv6": layers["conv1_1"]})
    if filename.endswith(".h5"):
        with h5py.File(path, "a") as file:
            for name in ("gamma", "beta", "moving_mean", "moving_variance"):
                file[f"bn_fc7/{name}:0"] = np.ones(12)
    elif filename.endswith(".pth"):
        torch.save(torch.load(path, weights_only=False) | {"bn_fc7.weight": torch.ones(12)}, path)
    with pytest.raises(UserError, match="no use for"):
        NarrowVGGFace(path)
    with allow_unused_tensors(True):
        torch.testing.assert_close(NarrowVGGFace(path).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_imagenet_weights_give_the_same_features_in_every_format(imagenet_weights, tmp_path):
    stored = load_file(imagenet_weights)
    keys = [f"features.{i}" for i in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)]
    names = [*(name for block in BLOCKS for name in block), "fc6", "fc7"]
    layers = {
        name: (stored[f"{key}.weight"].permute(2, 3, 1, 0).numpy(), stored[f"{key}.bias"].numpy())
        for name, key in zip(names, [*keys, "pre_logits.fc1", "pre_logits.fc2"], strict=True)
    }
    image = torch.from_numpy(to_network_input(render_face(0, 0, 0), 224))[None]
    expected = VGG16ImageNet(imagenet_weights).eval()(image)
    for filename, write in WRITERS.items():
        kernel, bias = layers["conv1_1"]
        bgr = {"conv1_1": (kernel[:, :, ::-1], bias)} if filename.endswith(".h5") else {}
        write(tmp_path / filename, layers | bgr)
        torch.testing.assert_close(VGG16ImageNet(tmp_path / filename).eval()(image), expected)
        (tmp_path / filename).unlink()


@pytest.mark.skipif(
    "VGGFACE_WEIGHTS" not in os.environ, reason="needs VGGFACE_WEIGHTS, a real VGGFace file"
)
def test_vggface_reproduces_the_published_probabilities(shared_directory):
    path = Path(os.environ["VGGFACE_WEIGHTS"])
    photo, identity, probability = (
        ("ajb.jpg", 0, 0.9790) if path.suffix == ".h5" else ("ak.png", 2, 0.944453)
    )
    image = Image.open(shared_directory / "reference/vggface" / photo).convert("RGB")
    pixels = np.asarray(image.resize((224, 224), Image.NEAREST))
    features = VGGFace(path).eval()(torch.tensor(pixels)[None])[0]
    weights = read_vgg_weights(path)
    outputs = (weights["fc8.weight"] @ features + weights["fc8.bias"]).softmax(0)
    assert outputs.argmax() == identity
    assert outputs[identity].item() == pytest.approx(probability, abs=0.005)


@pytest.mark.parametrize("filename", [*WRITERS, "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>not found</html>" * 20])
def test_the_error_for_a_corrupt_file_names_it(filename, content, tmp_path):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(UserError, match=filename):
        VGGFace(tmp_path / filename)


def test_weights_of_another_shape_are_rejected(tmp_path):
    write_torch(tmp_path / "narrow.pth", make_random_layers())
    with pytest.raises(UserError, match=r"conv1_1.weight should be \(64, 3, 3, 3\)"):
        VGGFace(tmp_path / "narrow.pth")


def test_loading_runs_no_code(tmp_path):
    class CreatesFileOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "created",)

    torch.save({"conv1_1.weight": CreatesFileOnLoad()}, tmp_path / "untrusted.pth")
    with pytest.raises(UserError, match="was not loaded"):
        VGGFace(tmp_path / "untrusted.pth")
    assert not (tmp_path / "created").exists()
