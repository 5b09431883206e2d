"""A result is never reused after its code, weights or data have changed."""

import shutil
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import faceprobe
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.report import write_report
from faceprobe.runs.results import read_csv
from faceprobe.runs.user_code import (
    compute_code_version,
    find_source_files,
    import_target,
    make_importable,
)
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TINY_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    make_image_directory,
    read_mean_score,
    read_run_results,
    write_files,
)

ACTIVATION_TEMPLATE = """
    from torch import nn
    class Custom(nn.Module):
        def forward(self, x):
            {}
            return shape(x)
"""
# The two versions have the same size, and are usually written in the same second.
HELPER_VERSIONS = "shape = lambda x: x.clamp(min=0)", "shape = lambda x: x.clamp(max=0)"
SELF_LOADING_BACKBONE_SOURCE = """
    import torch
    def build_network():
        layers = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 56, 56, bias=False))
        layers[0].weight.data = torch.load("custom.pt")
        layers.is_pretrained = True
        return layers
"""
CONFIG_DIR_FLAG = "--config-dir=custom"
ONE_EPOCH_ARGUMENTS = *TRAIN_ARGUMENTS, "trainer.max_epochs=1", CONFIG_DIR_FLAG, "name=a"


def count_distinct_map_scores(run_name):
    return read_run_results(run_name).query("metric == 'map'").value.nunique()


@pytest.mark.parametrize(
    ("helper_path", "import_statement"),
    [
        ("shapes.py", "from shapes import shape"),
        ("tools/deep/shapes.py", "from tools.deep.shapes import shape"),
        ("shapes.py", "shape = __import__('sha' + 'pes').shape"),
    ],
)
def test_edited_helper_module_is_reloaded_and_changes_the_code_version(
    tmp_path, monkeypatch, helper_path, import_statement
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_files(tmp_path, {"act.py": ACTIVATION_TEMPLATE.format(import_statement)})
    make_importable([tmp_path])
    versions, outputs = set(), []
    for source in HELPER_VERSIONS:
        write_files(tmp_path, {helper_path: source})
        versions.add(compute_code_version("act.Custom"))
        outputs.append(import_target("act.Custom")()(torch.tensor([-1, 1])).tolist())
    assert len(versions) == 2
    assert outputs == [[0, 1], [-1, 0]]


def test_edited_helper_module_invalidates_jobs_features_and_checkpoints(run_cli):
    files = {
        "act.py": ACTIVATION_TEMPLATE.format("from shapes import shape"),
        "activation/custom.yaml": "_target_: act.Custom",
        "shapes.py": HELPER_VERSIONS[0],
    }
    write_files("custom", files)
    retrieve_arguments = "retrieve", *TINY_OVERRIDES, CONFIG_DIR_FLAG, "activation=custom", "name=b"
    run_cli(*ONE_EPOCH_ARGUMENTS, "activation=custom")
    run_cli(*retrieve_arguments)
    write_files("custom", {"shapes.py": HELPER_VERSIONS[1]})
    error = run_cli("export", CONFIG_DIR_FLAG, "checkpoint=outputs/a", expect_failure=True).err
    assert "has changed" in error
    run_cli(*retrieve_arguments)
    assert count_distinct_map_scores("b") == 2


@pytest.mark.parametrize(
    ("setting", "import_statement"),
    [
        ("augment.transforms.custom._target_", "from albumentations import InvertImg as Base"),
        ("callbacks.custom._target_", "from pytorch_lightning import Callback as Base"),
        ("optimizer._target_", "from torch.optim import SGD as Base"),
    ],
)
def test_edited_custom_class_starts_a_new_job(run_cli, setting, import_statement):
    for version in (1, 2):
        source = f"{import_statement}\nclass Custom(Base):\n    version = {version}"
        write_files("custom", {"edited.py": source})
        output = run_cli(*ONE_EPOCH_ARGUMENTS, f"{setting}=edited.Custom").out
        assert "Already finished" not in output
    write_report(Path("outputs"), ComparisonConfig())
    assert len(read_csv(Path("outputs/tables/train.csv"))) == 2


def test_libraries_are_not_user_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {
        "pack/__init__.py": "",
        "pack/a.py": "import json, numpy, torch\nfrom . import b",
        "pack/b.py": "",
        "pack/c.py": "",
    }
    write_files(tmp_path, files)
    make_importable([tmp_path])
    assert set(find_source_files("pack.a.Name")) == {"pack", "pack.a", "pack.b"}
    assert not find_source_files("torch.nn.GELU") | find_source_files("albumentations.Blur")


def test_notebook_class_version_depends_on_the_globals_that_it_uses(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    exec("class Custom:\n    def forward(self, x): return shape(x)", vars(notebook))
    cells = "def shape(x): return x * K\nK = 1", "K = 2", "def shape(x): return x", "unused = 1"
    versions = []
    for cell in cells:
        exec(cell, vars(notebook))
        versions.append(compute_code_version("__main__.Custom"))
    assert len(set(versions)) == 3
    assert versions[-1] == versions[-2]


def test_weights_loaded_by_a_custom_backbone_are_fingerprinted(run_cli):
    files = {
        "loading.py": SELF_LOADING_BACKBONE_SOURCE,
        "backbone/custom.yaml": "_target_: loading.build_network",
    }
    write_files("custom", files)
    make_image_directory(Path("photos"))
    backbone_arguments = CONFIG_DIR_FLAG, "backbone=custom"
    for seed in (0, 1):
        torch.save(torch.randn(2, 3, 56, 56, generator=torch.manual_seed(seed)), "custom.pt")
        run_cli("retrieve", *TINY_OVERRIDES, *backbone_arguments, "name=a")
        if seed == 0:
            run_cli(
                "index", "gallery=g.db", "dataset.root=photos", "crop=none", *backbone_arguments
            )
    assert count_distinct_map_scores("a") == 2
    search_arguments = "search", "gallery=g.db", "query=photos", CONFIG_DIR_FLAG
    assert "now loads other weights" in run_cli(*search_arguments, expect_failure=True).err
    assert "batch_norm: frozen" in run_cli("train", *backbone_arguments, "-c", "job").out


def save_onnx(path, nodes, tensors, **options):
    graph = helper.make_graph(
        [helper.make_node(*node) for node in nodes],
        "graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, 8, 8])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.float32(value), name) for name, value in tensors.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path, **options)


def test_onnx_external_data_is_fingerprinted(run_cli):
    nodes = [("Flatten", ["x"], ["flat"]), ("MatMul", ["flat", "w"], ["y"])]
    overrides = "backbone=onnx", "backbone.weights=m.onnx", "crop=none", "name=a"
    for seed in (0, 1):
        Path("m.data").unlink(missing_ok=True)
        weights = {"w": np.random.default_rng(seed).normal(size=(192, 4))}
        save_onnx("m.onnx", nodes, weights, save_as_external_data=True, location="m.data")
        run_cli("retrieve", *TINY_OVERRIDES, *overrides)
    assert count_distinct_map_scores("a") == 2


def test_onnx_model_with_built_in_normalization_receives_raw_pixels(tmp_path):
    nodes = [
        ("Sub", ["x", "mean"], ["a"]),
        ("Mul", ["a", "scale"], ["b"]),
        ("Flatten", ["b"], ["y"]),
    ]
    save_onnx(tmp_path / "m.onnx", nodes, {"mean": 127.5, "scale": 1 / 128})
    model = faceprobe.load(
        tmp_path / "m.onnx", ["crop=none", "descriptor.scaling=none", "mirror=false"]
    )
    assert model.embed(np.full((8, 8, 3), 200, np.uint8)) == pytest.approx((200 - 127.5) / 128)


def write_split_manifest(train_indices):
    rows = [
        f"{path},{path.parent.name},{'train' if int(path.stem) in train_indices else 'val'}"
        for path in sorted(Path("faces").glob("*/*"))
    ]
    Path("list.csv").write_text("\n".join(["path,identity,split", *rows]))


def test_manifest_split_counts_once_across_seeds_and_is_separate_from_an_edited_one(run_cli):
    make_image_directory(Path("faces"), [f"p{index}" for index in range(6)], 6)
    overrides = "dataset=manifest", "dataset.root=list.csv", "crop=none", "logger=csv"
    arguments = "classify", "-m", "pipelines=[pca_nn,pca_rbf]", *overrides
    write_split_manifest([0, 1])
    output = run_cli(*arguments, "seed=0,1", "name=a").out
    assert "no clear difference in error between pca_rbf and pca_nn" in output
    run_cli(*arguments, "name=single_seed")
    expected = read_csv(Path("outputs/single_seed/tables/comparisons.csv"))
    assert read_csv(Path("outputs/a/tables/comparisons.csv")).equals(expected)

    write_split_manifest([2, 3, 4])
    output = run_cli(*arguments, "seed=0,1", "name=a").out
    assert "2 different sets of images or predefined splits" in output
    assert read_csv(Path("outputs/a/tables/classify.csv")).splits.tolist() == [1] * 4


def test_split_sampled_twice_counts_once(run_cli):
    size_overrides = "dataset.synthetic.people=2", "dataset.synthetic.images_per_person=2"
    overrides = "pipelines=pca_nn", "repeats=40", "logger=csv", "name=a"
    run_cli("classify", *SMALL_DATASET_OVERRIDES, *size_overrides, *overrides)
    assert len(read_run_results("a")) == 4


def test_each_swept_epoch_count_is_a_table_row(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "-m", "trainer.max_epochs=1,2", "name=a")
    assert read_csv(Path("outputs/a/tables/train.csv")).method.tolist() == ["epochs=1", "epochs=2"]


def test_export_sweep_to_one_file_is_rejected(run_cli):
    arguments = "export", "-m", "backbone=vgg_mini", "seed=0,1", "file=a.onnx"
    assert "would overwrite one file" in run_cli(*arguments, expect_failure=True).err


def test_report_follows_links_and_deletes_the_files_of_removed_jobs(run_cli):
    run_cli("retrieve", *TINY_OVERRIDES, "descriptors=[35R,35AR]", "name=a")
    run_cli("classify", *TINY_OVERRIDES, "repeats=2", "name=b", "output_dir=elsewhere")
    Path("outputs/link").symlink_to(Path("elsewhere").resolve())
    Path("outputs/loop").symlink_to(Path("outputs").resolve())
    write_report(Path("outputs"), ComparisonConfig())
    Path("outputs/tables/custom.tex").touch()
    assert Path("outputs/figures/arp_by_k.pdf").exists()
    shutil.rmtree("outputs/a")
    run_cli("report", "runs=outputs")
    table_names = {path.stem for path in Path("outputs/tables").iterdir()}
    assert table_names == {"classify", "comparisons", "custom", "settings"}
    assert {path.stem for path in Path("outputs/figures").iterdir()} == {"forest"}


def test_unfinished_job_directory_is_rejected_but_its_checkpoint_file_is_accepted(run_cli):
    source = """
        import pytorch_lightning as pl
        class Crash(pl.Callback):
            def on_fit_end(self, trainer, module):
                raise RuntimeError
    """
    write_files("custom", {"crashing.py": source})
    overrides = "callbacks.crash._target_=crashing.Crash", "checkpoints.every_seconds=0"
    run_cli(*ONE_EPOCH_ARGUMENTS, *overrides, expect_failure=True)
    error = run_cli("retrieve", *TINY_OVERRIDES, "checkpoint=outputs/a", expect_failure=True).err
    assert "has not finished" in error
    checkpoint = list_job_directories("a")[0] / "last.ckpt"
    output = run_cli("retrieve", *TINY_OVERRIDES, f"checkpoint={checkpoint}", "name=b").out
    assert f"Checkpoint: {checkpoint}" in output
    assert read_mean_score("b", "queries") == 20
