"""Runs the recipes in conf/experiment on small synthetic data."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest

from faceprobe.storage.catalog import Catalog, read_yaml
from tests.helpers import (
    MOBILEFACENET_RECIPES,
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    list_job_directories,
    read_mean_score,
    read_run_results,
    read_wandb_records,
)

COMMAND_OVERRIDES = {
    "train": ["trainer.max_epochs=1", "seed=0", "crop=none"],
    "classify": ["repeats=2", "dataset.synthetic.images_per_person=10"],
    "retrieve": [],
}
MOBILEFACENET_OVERRIDES = [
    "backbone=mobilefacenet",
    "crop=none",
    "dataset.synthetic.images_per_person=4",
]
INSIGHTFACE_OVERRIDES = [
    "backbone=iresnet",
    "backbone.depth=18",
    "activation=ab_relu",
    "checkpoints.keep=false",
    "dataset.synthetic.people=2",
    "dataset.synthetic.images_per_person=4",
]


def group_identical_recipes():
    """Return one parameter for each set of recipes that differ only in their comments."""
    names_by_content = {}
    for name, path in Catalog().list_files("experiment").items():
        names_by_content.setdefault(repr(read_yaml(path)), []).append(name)
    return [
        pytest.param(names, id="+".join(names), marks=[pytest.mark.charts] * ("figure" in names[0]))
        for names in names_by_content.values()
    ]


@pytest.mark.parametrize("names", group_identical_recipes())
@pytest.mark.slow
def test_every_recipe_composes_and_runs(run_cli, request, names):
    name, *duplicates = names
    command = Catalog().read_config("experiment", name)["command"]
    arguments = [command, *TINY_OVERRIDES, *COMMAND_OVERRIDES[command], "name=a"]
    if name in MOBILEFACENET_RECIPES:
        request.getfixturevalue("shared_directory")
        arguments += MOBILEFACENET_OVERRIDES
    elif name == "insightface":
        arguments += INSIGHTFACE_OVERRIDES
    run_cli(*arguments, f"experiment={name}")
    results = read_run_results("a")
    assert results.value.notna().all()
    assert len(results) > 1
    for duplicate in duplicates:
        config = run_cli(*arguments, f"experiment={duplicate}", "--cfg", "job").out
        assert config == (list_job_directories("a")[0] / "config.yaml").read_text()


@pytest.mark.slow
def test_the_smoke_recipe_learns_when_installed_from_a_wheel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ignore = shutil.ignore_patterns("*.egg-info", "__pycache__")
    for name in ("src", "conf"):
        shutil.copytree(REPOSITORY_ROOT / name, Path("source", name), ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, "source")
    source_files = {path.name for path in Path("source").glob("*/**/*.*")}
    for step in (
        "build --wheel --no-isolation --outdir=. source",
        "pip install --no-index --no-deps --find-links=. --target=site faceprobe",
    ):
        subprocess.run([sys.executable, "-m", *step.split()], check=True, capture_output=True)
    assert source_files <= {path.name for path in Path("site").rglob("*")}

    # -S disables the editable install's import hook, so only the wheel can supply faceprobe.
    paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "site/bin/faceprobe", "train", "experiment=smoke", "name=a"]
    environment = os.environ | {"PYTHONPATH": paths}
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, env=environment)
    assert b"leaked" not in output
    assert read_mean_score("a", "val_error", epoch=0) > 80
    assert 0 < read_mean_score("a", "val_error", epoch=12) < 50

    (job,) = list_job_directories("a")
    expected_files = {"config.yaml", "job.json", "curves.png", "last.ckpt", "best.ckpt"}
    assert expected_files <= {path.name for path in job.iterdir()}
    run, history = read_wandb_records(job)
    assert run.run_group == "a"
    expected_errors = read_run_results("a").query("metric == 'val_error'").value.tolist()
    assert [row["val_error"] for row in history if "val_error" in row] == expected_errors


@pytest.mark.slow
def test_the_paper_script_reports_every_figure_and_names_a_missing_data_set(tmp_path):
    script = REPOSITORY_ROOT / "scripts/reproduce-abrelu"
    overrides = "dataset=synthetic,ar", "backbone=vgg_mini", "logger=csv", f"data_dir={tmp_path}"
    command = [script, *overrides, "--", "trainer.max_epochs=1", "seed=0"]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "M-001-01.bmp" in process.stderr
    run_directory = tmp_path / "outputs/abrelu"
    assert len(list(run_directory.glob("retrieve-synthetic-*/results.csv"))) == 4
    assert len(list(run_directory.glob("train-synthetic-*/results.csv"))) == 2
    figures = {path.stem for path in run_directory.glob("figures/*.pdf")}
    assert {"arp_by_k", "validation_error"} <= figures
    recipe = Catalog().read_config("experiment", "abrelu_tables")
    methods = pd.read_csv(run_directory / "tables/retrieve.csv").query("distance == 'chi_square'")
    assert sorted(methods.method) == sorted(recipe["descriptors"])
