"""`faceprobe.run` and `faceprobe.load`."""

import logging
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import faceprobe
from faceprobe.matching.metrics import score_retrieval
from faceprobe.runs.results import read_csv
from tests.helpers import TRAIN_ARGUMENTS, make_image_directory, read_mean_score, read_run_results


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_equals_the_command_and_preserves_the_process_state(run_cli, capsys):
    def get_process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return torch.get_rng_state().tolist(), list(logging.root.handlers), list(sys.argv), handlers

    before = get_process_state()
    result = faceprobe.run("train", [*TRAIN_ARGUMENTS[1:], "name=a"])
    assert get_process_state() == before
    assert capsys.readouterr().out == ""
    run_cli(*TRAIN_ARGUMENTS, "name=b")
    assert result.results.equals(read_run_results("b"))
    assert (result.folder / "last.ckpt").exists()
    assert "validation error" in str(result)


def test_run_accepts_sweeps_dictionaries_and_paths_and_raises_user_errors(tmp_path):
    root = make_image_directory(tmp_path / "mes photos (été)")
    overrides = {"dataset": "folder", "dataset.root": root, "crop": "none", "logger": "csv"}
    sweep = overrides | {"descriptors": ["pixels"], "illumination": "none,tan_triggs"}
    result = faceprobe.run("retrieve", sweep, multirun=True)
    assert set(result.results.illumination) == {"none", "tan_triggs"}
    assert faceprobe.run("report", {"runs": result.folder}).results.shape == result.results.shape
    with pytest.raises(faceprobe.UserError, match="Did you mean seed"):
        faceprobe.run("train", ["sed=1"])
    with pytest.raises(faceprobe.UserError, match="1 failed"):
        faceprobe.run("inspect", ["-m", "dataset=synthetic,feret"])


def test_embed_takes_paths_images_and_arrays_and_equals_retrieve(run_cli):
    paths = sorted(make_image_directory(Path("photos"), images_per_identity=5).glob("*/*"))
    data = "dataset=folder", "dataset.root=photos", "logger=csv"
    preprocessing = "crop=none", "illumination=tan_triggs"
    run_cli("train", *data, *preprocessing, "backbone=vgg_mini", "trainer.max_epochs=1", "name=a")
    run_cli("retrieve", *data, "checkpoint=outputs/a", "include_trained=true", "name=b")
    model = faceprobe.load("outputs/a")
    vectors = model.embed(paths)
    assert (vectors.shape, vectors.dtype) == ((15, 128), np.float32)
    actual_map = score_retrieval(vectors, np.arange(15) // 5, [1], "cosine").compute_means()["map"]
    assert actual_map == pytest.approx(read_mean_score("b", "map"))
    images = [Image.open(path) for path in paths]
    for inputs in (map(str, paths), images, np.stack(images)):
        assert np.array_equal(model.embed(inputs), vectors)
    assert model.embed(np.asarray(images[0])) == pytest.approx(vectors[:1], abs=1e-6)
    assert model.embed([]).shape == (0, 128)
    for invalid_inputs, message in (
        (["no.png"], "no.png: cannot be read"),
        ([np.zeros((9, 9, 3))], "uint8"),
    ):
        with pytest.raises(faceprobe.UserError, match=message):
            model.embed(invalid_inputs)


@pytest.mark.charts
def test_a_backbone_by_name_aligns_faces_as_verify_does(run_cli, shared_directory):
    identities = sorted((shared_directory / "data/lfw_sample/lfw").iterdir())[2:4]
    (a, b, c), (d, e, _) = (sorted(path.iterdir())[:3] for path in identities)
    rows = [f"{a},{b},1,7", f"{a},{d},0,7", f"{a},{c},1,3", f"{a},{e},0,3"]
    Path("mine.csv").write_text("\n".join(["path1,path2,same,fold", *rows]))
    result = faceprobe.run("verify", ["pairs=mine.csv", "logger=csv"])
    model = faceprobe.load("mobilefacenet")
    vectors = model.embed([a, b, d, c, e])
    pairs = read_csv(result.folder / "pairs.csv")
    assert 1 - vectors[1:] @ vectors[0] == pytest.approx(pairs.embedding, abs=1e-5)
    with pytest.warns(UserWarning, match="No face was found in 1 of 2"):
        model.embed([a, Image.new("RGB", (99, 99))])

    assert pairs.fold.tolist() == [7, 7, 3, 3]
    assert "lfw" not in (result.folder / "job.json").read_text().replace("lfw_sample", "")
    assert "name: mine" in (result.folder / "config.yaml").read_text()
    counts = result.results.set_index("metric").value
    assert (counts["pairs"], counts["images"], counts["images_without_face"]) == (4, 5, 0)


def test_a_class_from_a_notebook_cell_trains_and_loads_again(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    exec("from torch import nn\nclass Custom(nn.PReLU): pass", vars(notebook))
    overrides = dict(override.split("=") for override in TRAIN_ARGUMENTS[1:])
    overrides["activation._target_"] = notebook.Custom
    module = faceprobe.FaceModule.load_from_checkpoint(faceprobe.run("train", overrides).folder)
    assert module.backbone.layers.relu6.activation.weight.item() != 0.25
