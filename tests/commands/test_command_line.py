"""Help, defaults, error messages and path quoting on the command line."""

import subprocess
import sys

import pytest
import yaml

from faceprobe.commands.registry import list_commands
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TINY_OVERRIDES,
    TRAIN_ARGUMENTS,
    make_image_directory,
    read_mean_score,
)


def test_help_imports_no_heavy_library():
    code = "import sys; from faceprobe.cli.main import main; main(); print(list(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "usage: faceprobe" in output
    assert not any(f"'{name}'" in output for name in ("torch", "hydra", "numpy"))


@pytest.mark.parametrize("command", list_commands())
def test_every_command_shows_its_settings(run_cli, command):
    assert f"command: {command}" in run_cli(command, "--help").out


def test_help_lists_only_the_choices_for_its_command(run_cli):
    output = run_cli("classify", "--help").out
    assert all(name in output for name in ("rbf_table1", "pca_rbf", "exyaleb"))
    assert not any(name in output for name in ("quickstart", "arcface", "${"))


def test_help_accepts_sweep_overrides(run_cli):
    output = run_cli("train", "-m", "seed=0,1", "head=softmax,rbf", "batch_size=7", "--help").out
    assert "batch_size: 7" in output


def test_the_default_is_the_papers_recipe(run_cli):
    config = yaml.safe_load(run_cli("train", "--cfg", "job").out)
    names = [config[group]["name"] for group in ("dataset", "backbone", "activation", "head")]
    assert names == ["att", "vggface", "ab_relu", "softmax"]
    assert (config["activation"]["alpha"], len(config["activation"]["sites"])) == (0.1, 15)
    recipe = {"_target_": "torch.optim.SGD", "lr": 1e-6, "momentum": 0.95, "weight_decay": 1e-4}
    assert config["optimizer"].items() >= recipe.items()
    assert (config["scheduler"]["name"], config["scheduler"]["warmup"]) == ("constant", 0)
    assert (config["batch_size"], config["trainer"]["max_epochs"]) == (16, 100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Unknown command 'trian'"),
        (
            [*TRAIN_ARGUMENTS, "head=rfb"],
            "Unknown head 'rfb'. Choose from: adaface, arcface, arcface_torch, cosface, rbf,",
        ),
        ([*TRAIN_ARGUMENTS, "seed=range(3)"], "To sweep over seed=range(3), add -m."),
        ([*TRAIN_ARGUMENTS, "batchsize=3"], "no setting 'batchsize'"),
        ([*TRAIN_ARGUMENTS, "lr=0.1"], "Did you mean optimizer.lr?"),
        ([*TRAIN_ARGUMENTS, "epochs=1"], "Did you mean trainer.max_epochs?"),
        ([*TRAIN_ARGUMENTS, "--epochs", "1"], "There is no option --epochs"),
        ([*TRAIN_ARGUMENTS, "-m", "optimizer.lr=0,001"], "with a point: optimizer.lr=0.001"),
        ([*TRAIN_ARGUMENTS, "batch_size=many"], "batch_size: Input should be a valid integer"),
        (
            [*TRAIN_ARGUMENTS, "batch_size=0"],
            "batch_size: Input should be greater than or equal to 1",
        ),
        ([*TRAIN_ARGUMENTS, "activation.alpah=1"], "unexpected keyword argument 'alpah'"),
        ([*TRAIN_ARGUMENTS, "activation.alpha=big"], "alpha must be a number"),
        ([*TRAIN_ARGUMENTS, "activation.sites=relu9"], "Unknown activation site 'relu9'"),
        ([*TRAIN_ARGUMENTS, "backbone.freeze_until=pool6"], "Unknown layer 'pool6'"),
        (
            [*TRAIN_ARGUMENTS, "backbone.freeze_until=relu7", "activation=native", "head=rbf"],
            "Nothing is left to train",
        ),
        ([*TRAIN_ARGUMENTS, "trainer.max_epoch=3"], "Did you mean max_epochs?"),
        (
            [*TRAIN_ARGUMENTS, "augment=flip", "+augment.transforms.flip.prob=1"],
            "unexpected keyword argument 'prob'",
        ),
        ([*TRAIN_ARGUMENTS, "trainer.accelerator=cuda:1"], "trainer.devices=[N]"),
        (
            [*TRAIN_ARGUMENTS, "trainer.accelerator=cpu", "trainer.precision=16"],
            "16-mixed needs a GPU",
        ),
        (["retrieve", *TINY_OVERRIDES, "device=mps"], "Unknown device 'mps'"),
        ([*TRAIN_ARGUMENTS, "split.train=7"], "leaves no validation images"),
        ([*TRAIN_ARGUMENTS, "split.train=1.5"], "a positive integer or a fraction"),
        ([*TRAIN_ARGUMENTS, "seed=0,1"], "To sweep over seed=0,1, add -m"),
        ([*TRAIN_ARGUMENTS, "name=../up"], "single directory name"),
        ([*TRAIN_ARGUMENTS, "my", "photos"], "Expected key=value, not 'my'"),
        ([*TRAIN_ARGUMENTS, "ks=[1,"], "Cannot read 'ks=[1,'"),
        (
            [*TRAIN_ARGUMENTS, "backbone=vggface", "model_dir=none"],
            "save it as none/vgg-face.mat.\nOr give backbone.weights",
        ),
        (
            [*TRAIN_ARGUMENTS, "backbone=vggface", "backbone.weights=no.pth"],
            "Cannot read the weights no.pth",
        ),
        (["train", "experiment=rbf_table1"], "a recipe for `faceprobe classify`"),
        (
            ["train", "-m", "dataset=att,yale", "dataset.root=x"],
            "One dataset.root cannot serve att,yale",
        ),
        (
            ["classify", "experiment=rbf_table1", "dataset.root=x"],
            "One dataset.root cannot serve att,yale",
        ),
        (["inspect", "dataset=."], "write: dataset=folder dataset.root=."),
        (["inspect", "dataset=feret"], "by agreement with NIST"),
        (["inspect", "dataset=folder", "dataset.root=."], "Found no images for dataset=folder"),
        (["retrieve", *TINY_OVERRIDES, "descriptors=36R"], "Unknown descriptor '36R'"),
        (
            ["retrieve", *SMALL_DATASET_OVERRIDES, "checkpoint=no.ckpt"],
            "There is no file at no.ckpt",
        ),
        (["retrieve", *TINY_OVERRIDES, "backbone=onnx"], "backbone.weights=FILE.onnx"),
        (["classify", *SMALL_DATASET_OVERRIDES, "spreads=fixed"], "sigmas"),
        (
            ["classify", *SMALL_DATASET_OVERRIDES, "dataset.synthetic.images_per_person=1"],
            "no identity has more than 1 image",
        ),
        (["report", "runs=."], "There are no jobs with scores"),
        (["search", "gallery=no.db", "query=."], "There is no gallery at no.db"),
    ],
)
def test_a_user_error_prints_a_short_message(run_cli, arguments, message):
    error = run_cli(*arguments, expect_failure=True).err.strip()
    assert message in error
    assert len(error.splitlines()) <= 2


@pytest.mark.parametrize(
    "name", ["my photos", "été (1)", "a=b,c", "人脸", "it's", "${x}", "[1]", "007"]
)
def test_paths_need_no_quoting(run_cli, tmp_path, name):
    make_image_directory(tmp_path / name)
    overrides = "dataset=folder", "crop=none", "descriptors=pixels", "logger=csv"
    run_cli("retrieve", "-m", *overrides, f"dataset.root={name}", f"name={name}")
    assert read_mean_score(name, "queries") == 12
