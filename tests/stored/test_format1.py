"""The files in format1/ were written by faceprobe 0.1.0 from generated faces, and must open.

They are as it left them, less their pictures. The expected scores are the ones that it printed.
"""

import shutil
from pathlib import Path

import pytest
import torch

from faceprobe import FaceModule
from faceprobe.runs.results import read_csv
from tests.helpers import (
    list_job_directories,
    make_image_directory,
    read_epoch_metrics,
    read_mean_score,
)

FACES = "dataset=synthetic", "dataset.synthetic.people=6", "dataset.synthetic.images_per_person=6"
SCORING = *FACES, "--config-dir=parts", "logger=csv", "name=a"


@pytest.fixture(autouse=True)
def copies(tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)


def test_run_directories_report(run_cli):
    out = run_cli("report", "runs=runs").out
    assert "+0.56 points (here better with 35AR" in out
    errors = read_csv(Path("runs/tables/train.csv"))["validation error"]
    assert sorted(errors) == pytest.approx([11.11, 16.67, 61.11, 66.67, 75], abs=0.01)
    assert read_csv(Path("runs/tables/classify.csv")).error.round(2).tolist() == [27.78, 12.96]
    (verified,) = read_csv(Path("runs/tables/verify.csv")).round(2).to_dict("records")
    assert (verified["accuracy"], verified["equal error rate"]) == (83.33, 0)
    differences = read_csv(Path("runs/tables/comparisons.csv")).difference
    assert differences.round(2).tolist() == [-8.33, 0.56, -14.81]


@pytest.mark.parametrize(("run", "expected"), [("vgg", 82.78), ("own", 49.35), ("gelu", 94.17)])
def test_checkpoints_score_on_the_images_that_they_did_not_see(run_cli, run, expected):
    run_cli("retrieve", f"checkpoint=runs/{run}", *SCORING)
    assert read_mean_score("a", "queries") == 18
    assert read_mean_score("a", "map") == pytest.approx(expected, abs=0.5)


def test_a_best_checkpoint_scores(run_cli):
    (best,) = Path("runs/gelu").glob("*/best.ckpt")
    run_cli("retrieve", f"checkpoint={best}", *SCORING)
    epochs = read_csv(best.with_name("epochs.csv"))
    assert read_mean_score("a", "map") == pytest.approx(
        epochs["map"][epochs.val_error.idxmin()], abs=0.5
    )


@pytest.mark.parametrize("run", ["vgg", "own"])
def test_checkpoints_can_be_trained_on(run_cli, run):
    settings = "trainer.max_epochs=1", "trainer.precision=32-true"
    run_cli("train", f"checkpoint=runs/{run}", *settings, *SCORING)
    (before,) = (read_csv(path).iloc[-1] for path in Path("runs", run).glob("*/epochs.csv"))
    assert read_epoch_metrics("a").val_loss[0] == pytest.approx(before.val_loss, rel=0.01)
    module = FaceModule.load_from_checkpoint(f"runs/{run}", config_dir="parts")
    assert module(torch.zeros(1, *[module.backbone.size] * 2, 3, dtype=torch.uint8)).shape == (1, 6)


def test_new_runs_are_reported_beside_them(run_cli):
    run_cli("classify", *FACES, "pipelines=pca_nn", "repeats=3", "logger=csv", "output_dir=runs")
    assert "made by faceprobe 0.1.0" in run_cli("report", "runs=runs").out
    table = read_csv(Path("runs/tables/classify.csv")).query("method == 'pca_nn'")
    assert dict(zip(table.dataset, table.error.round(2), strict=True)) == {
        "synthetic [0.1.0]": 27.78,
        "synthetic": 27.78,
    }


def test_an_exported_file_scores(run_cli):
    run_cli("retrieve", "backbone=onnx", "backbone.weights=own.onnx", *SCORING)
    assert read_mean_score("a", "queries") == 18
    assert read_mean_score("a", "map") == pytest.approx(49.35, abs=0.5)


@pytest.mark.parametrize(("gallery", "second"), [("vgg.db", 0.0565), ("own.db", 0.2982)])
def test_galleries_search_and_index_on(run_cli, tmp_path, gallery, second):
    make_image_directory(tmp_path / "photos")
    arguments = f"gallery={gallery}", "--config-dir=parts"
    run_cli("search", *arguments, "query=photos/ann/0.png", "name=a")
    matches = read_csv(list_job_directories("a")[0] / "matches.csv")
    assert matches.identity[:2].tolist() == ["ann", "ann"]
    assert matches.distance[:2].tolist() == pytest.approx([0, second], abs=0.005)

    make_image_directory(tmp_path / "more", ["p0", "p1", "p2", "dee"], 1)
    run_cli("index", *arguments, "dataset.root=more")
    run_cli("search", *arguments, "query=more/dee/0.png", "k=99", "name=b")
    assert set(read_csv(list_job_directories("b")[0] / "matches.csv").identity) >= {
        "ann",
        "bob",
        "cy",
        "dee",
    }
