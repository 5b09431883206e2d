"""A user's components, from training to a gallery search."""

from pathlib import Path

import pytest

from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    make_image_directory,
    read_mean_score,
    write_files,
)

COMPONENTS_SOURCE = """
from torch import nn
from faceprobe import Backbone, Head, Site

class Tiny(Backbone):
    size = 16
    def __init__(self, weights, width):
        super().__init__({"f": nn.Flatten(), "fc": nn.Linear(768, width), "act": Site(nn.ReLU())})

class LinearHead(Head):
    def __init__(self, features, classes):
        super().__init__()
        self.linear = nn.Linear(features, classes)
    def forward(self, features):
        return self.linear(features)

class Learned(nn.PReLU):
    pass
"""
FILES = {
    "custom_components.py": COMPONENTS_SOURCE,
    "backbone/tiny.yaml": "_target_: custom_components.Tiny\nwidth: 12",
    "head/linear.yaml": "_target_: custom_components.LinearHead",
    "activation/learned.yaml": "_target_: custom_components.Learned\ninit: 0.3",
    "descriptor/custom.yaml": "layer: act\nactivations: {act: {name: ab_relu, alpha: 3}}",
    "pipeline/custom_nn.yaml": "source: custom\nsteps: [pca]\nclassifier: nn",
}


def test_a_custom_component_needs_one_class_and_one_yaml_file(run_cli):
    write_files("conf", FILES)
    config_dir = "--config-dir=conf"
    components = "backbone=tiny", "head=linear", "activation=learned"
    train = *TRAIN_ARGUMENTS, "--config-dir", "conf", *components, "name=a"
    run_cli(*train)
    scoring = *SMALL_DATASET_OVERRIDES, "checkpoint=outputs/a", "logger=csv"
    run_cli("retrieve", *scoring, config_dir, "name=b")
    expected_map = read_mean_score("a", "map", epoch=2)
    assert read_mean_score("b", "map") == pytest.approx(expected_map, abs=1e-3)
    run_cli("classify", *scoring, config_dir, "pipelines=custom_nn", "repeats=2")
    make_image_directory(Path("photos"))
    gallery = "gallery=g.db", config_dir
    run_cli("index", *gallery, "dataset.root=photos", "checkpoint=outputs/a", "crop=none")

    error = run_cli("retrieve", *scoring, expect_failure=True).err
    assert "the custom backbone tiny. Pass --config-dir" in error

    write_files("conf", {"custom_components.py": COMPONENTS_SOURCE + "# edited"})
    search = "search", *gallery, "query=photos"
    for filename in ("backbone/tiny.yaml", "activation/learned.yaml"):
        assert "has changed" in run_cli("retrieve", *scoring, config_dir, expect_failure=True).err
        error = run_cli(*search, expect_failure=True).err
        same_as_line = error.partition(f"add to {filename}: ")[2]
        write_files("conf", {filename: f"{FILES[filename]}\n{same_as_line}"})
    run_cli(*search)
    run_cli("retrieve", *scoring, config_dir)
    assert "Already finished" not in run_cli(*train).out


def test_a_custom_backbone_can_be_swept_beside_one_that_takes_weights(run_cli):
    network = "from torch import nn\nclass Flat(nn.Flatten):\n    size = 16\n"
    write_files(
        "parts", {"flat_parts.py": network, "backbone/flat.yaml": "_target_: flat_parts.Flat"}
    )
    overrides = "--config-dir=parts", "backbone=flat,vgg_mini", "descriptors=embedding", "name=a"
    run_cli("retrieve", "-m", *SMALL_DATASET_OVERRIDES, *overrides)
    assert len(list_job_directories("a")) == 2
