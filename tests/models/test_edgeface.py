import hashlib

import numpy as np
import pytest
import torch
from PIL import Image

import faceprobe
from faceprobe import UserError
from faceprobe.data.sources.synthetic import render_face
from faceprobe.inference.cost import count_flops, count_parameters, measure_cost
from faceprobe.models.backbone_spec import BackboneSpec
from faceprobe.models.backbones import edgeface
from faceprobe.models.components import ComponentSpec
from faceprobe.storage.cache import Cache
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    load_run_checkpoint,
    make_model_spec,
    read_epoch_metrics,
)

timm = pytest.importorskip("timm", reason="needs timm, the extra of that name")


def make_faces():
    images = (Image.fromarray(render_face(0, identity, 0)) for identity in range(3))
    return np.stack([image.convert("RGB").resize((112, 112)) for image in images])


@pytest.fixture
def xxs_state(shared_directory):
    stored = torch.load(shared_directory / "models" / "edgeface_xxs.pt", map_location="cpu")
    return {key.removeprefix("model."): tensor for key, tensor in stored.items()}


def test_the_embedding_is_that_of_timms_edgenext_with_the_published_weights(xxs_state):
    network = timm.create_model("edgenext_xx_small", num_classes=512).eval()
    network.load_state_dict(xxs_state)
    images = make_faces()
    x = torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1
    expected = torch.nn.functional.normalize(network(x) + network(x.flip(3)))
    actual = faceprobe.load("edgeface", ["crop=none"]).embed(list(images))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "published_parameter_count", "published_flop_count"),
    [
        ("xxs", 1.24e6, 94.72e6),
        ("xs_gamma_06", 1.77e6, 154.00e6),
        ("s_gamma_05", 3.65e6, 306.12e6),
        ("base", 18.23e6, 1398.83e6),
    ],
)
def test_each_model_has_the_published_cost(model, published_parameter_count, published_flop_count):
    backbone = make_model_spec("edgeface", model=model, pretrained=False).build()
    assert count_parameters(backbone) == pytest.approx(published_parameter_count, abs=5000)
    assert count_flops(backbone) == pytest.approx(published_flop_count, rel=0.002)


def test_the_file_of_another_model_is_refused(shared_directory):
    path = shared_directory / "models" / "edgeface_xxs.pt"
    with pytest.raises(UserError, match=r"model\.stem\.0\.weight should be \(32, 3, 4, 4\)"):
        make_model_spec("edgeface", weights=path, model="xs_gamma_06").build()
    with pytest.raises(UserError, match="Choose from: xxs, xs_gamma_06, s_gamma_05, base"):
        make_model_spec("edgeface", model="large")


def test_a_download_is_checked_against_its_checksum(http_server, monkeypatch, tmp_path):
    (directory, url), content, model_dir = http_server, b"weights", tmp_path / "models"
    (directory / "edgeface_base.pt").write_bytes(content)
    monkeypatch.setattr(edgeface, "_BASE_URL", url)
    spec = BackboneSpec(ComponentSpec("backbone", "edgeface", {"model": "base"}))
    arguments = None, model_dir, Cache(tmp_path / "cache")
    with pytest.raises(UserError, match="wrong checksum"):
        spec.with_weights(*arguments)

    variant = edgeface._VARIANTS["base"]._replace(sha256=hashlib.sha256(content).hexdigest())
    monkeypatch.setitem(edgeface._VARIANTS, "base", variant)
    assert spec.with_weights(*arguments).weights == str(model_dir / "edgeface_base.pt")
    (model_dir / "edgeface_base.pt").write_bytes(b"other weights")
    with pytest.raises(UserError, match="damaged or was replaced"):
        spec.with_weights(*arguments)


@pytest.mark.slow
def test_it_fine_tunes_with_ab_relu_and_exports(run_cli, xxs_state):
    run_cli(
        *("train", *SMALL_DATASET_OVERRIDES, "crop=none", "logger=csv", "name=a"),
        *("backbone=edgeface", "backbone.freeze_until=stage3", "activation=ab_relu"),
        *("head=arcface", "optimizer=adamw", "trainer.max_epochs=3", "trainer.precision=32-true"),
    )
    losses = read_epoch_metrics("a").train_loss.dropna()
    assert losses.iloc[-1] < losses.iloc[0]
    checkpoint = load_run_checkpoint("a")
    trained = checkpoint["state_dict"]["backbone.layers.stage4.blocks.0.mlp.fc1.weight"]
    assert not torch.equal(trained, xxs_state["stages.3.blocks.0.mlp.fc1.weight"])
    assert not any("stage3" in key for key in checkpoint["state_dict"])

    def embed_faces(source, *overrides):
        return faceprobe.load(source, overrides).embed(list(make_faces()))

    run_cli("export", "checkpoint=outputs/a", "file=a.onnx")
    expected = embed_faces("outputs/a")
    np.testing.assert_allclose(embed_faces("a.onnx"), expected, atol=1e-4)
    assert not np.allclose(embed_faces("outputs/a", "activation=native"), expected, atol=1e-2)
    exported_cost = measure_cost(make_model_spec("onnx", weights="a.onnx"), torch.device("cpu"))
    assert exported_cost.flop_count == pytest.approx(2 * 94.72e6, rel=0.02)  # It has the flip.
