import io
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import faceprobe
from faceprobe.runs.results import read_csv
from tests.helpers import list_job_directories

SIZE = 8


def save_identity_model(path):
    """Save a model whose embedding is its flattened input."""
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, SIZE, SIZE])]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)]
    graph = helper.make_graph([helper.make_node("Flatten", ["x"], ["y"])], "g", inputs, outputs)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), path)


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_verifying_a_bin_file_adds_the_flipped_images_embedding(run_cli):
    images = np.random.default_rng(0).integers(256, size=(20, 2, 112, 112, 3), dtype=np.uint8)
    images[::2, 1] = images[::2, 0, :, ::-1]  # A genuine pair is an image and its flip.
    encoded = [encode_png(image) for pair in images for image in pair]
    Path("pairs.bin").write_bytes(pickle.dumps((encoded, [True, False] * 10)))
    save_identity_model("m.onnx")

    def compute_genuine_distances(name, *overrides):
        model = "backbone=onnx", "backbone.weights=m.onnx"
        run_cli("verify", "pairs=pairs.bin", *model, "logger=csv", f"name={name}", *overrides)
        return read_csv(list_job_directories(name)[0] / "pairs.csv").iloc[::2, -1]

    assert compute_genuine_distances("flipped").max() < 0.01
    assert compute_genuine_distances("plain", "mirror=false").min() > 0.3


@pytest.mark.parametrize("setting", ["backbone.channels", "backbone.preprocessing.channels"])
def test_bgr_reverses_the_channels_after_the_rgb_mean_is_subtracted(setting, tmp_path):
    save_identity_model(tmp_path / "m.onnx")
    overrides = ["crop=none", "descriptor.scaling=none", "mirror=false", f"{setting}=bgr"]
    overrides += ["backbone.preprocessing.mean=[1,2,3]", "backbone.preprocessing.deviation=1"]
    image = np.full((SIZE, SIZE, 3), (10, 20, 30), np.uint8)
    embedding = faceprobe.load(tmp_path / "m.onnx", overrides).embed(image)
    assert embedding.reshape(3, -1)[:, 0].tolist() == [27, 18, 9]
