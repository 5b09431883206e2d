"""What a report leads with, which other differences it names, and what it leaves out."""

from itertools import product
from pathlib import Path

import pytest

from tests.helpers import write_files
from tests.reporting.helpers import ONE_EPOCH_ARGUMENTS, read_report_table, write_training_job

HEAD_SOURCE = """
    import torch
    import torch.nn.functional as F
    from faceprobe import Head


    class Cosine(Head):
        def __init__(self, features, classes):
            super().__init__()
            self.centers = torch.nn.Parameter(torch.randn(classes, features))

        def forward(self, features):
            return 64 * F.normalize(features) @ F.normalize(self.centers).T
"""


def write_grid(heads=("softmax", "cosface")):
    for head, rate, width, seed in product(heads, (0.01, 0.1), (8, 16), range(2)):
        settings = {"head.name": head, "optimizer.lr": rate, "backbone.width": width}
        derived_settings = {"optimizer.head_lr": rate, "backbone.sha256": f"hash{width}"}
        write_training_job(settings, seed=seed, derived_settings=derived_settings)


def test_a_grid_leads_with_the_comparisons_of_its_methods(run_cli):
    write_grid()
    output = run_cli("report", "runs=outputs/a").out
    findings = [line for line in output.splitlines() if line.startswith("On ")]
    assert len(findings) == 4
    assert all("CosFace" in line and "softmax" in line and "untuned" in line for line in findings)
    assert "8 more comparisons" in output
    assert output.count("faceprobe compare") == output.count("false positive") == 1
    table = read_report_table("a")
    assert len(table) == 12
    assert table["also differ"].isna().all()
    assert not Path("outputs/a/figures/active_by_site.png").exists()


def test_a_comparison_of_rates_is_not_called_untuned(run_cli):
    write_grid(heads=["softmax"])
    findings = run_cli("report", "runs=outputs/a").out.splitlines()
    untuned = [line for line in findings if line.startswith("On ") and "untuned" in line]
    assert len(untuned) == 2
    assert all("(optimizer.lr=" in line for line in untuned)


def test_backbones_also_differ_only_in_how_they_are_trained(run_cli):
    for name, size, rate, norm in (("wide", 32, 0.1, "train"), ("deep", 64, 0.2, "frozen")):
        derived_settings = {
            **{"backbone.preprocessing.size": size, f"backbone.{name}_option": 1},
            **{"activation.sites": [name], "backbone.batch_norm": norm},
            **{"optimizer.lr": rate, "optimizer.head_lr": rate},
        }
        write_training_job({"backbone.name": name}, derived_settings=derived_settings)
    run_cli("report", "runs=outputs/a")
    assert read_report_table("a")["also differ"].tolist() == [
        "backbone.batch_norm frozen against train, optimizer.lr 0.2 against 0.1"
    ]


def test_the_sites_of_an_activation_are_no_further_difference_from_the_native_one(run_cli):
    for name, sites, rate in (("native", [], 0.1), ("relu", ["first", "second"], 0.2)):
        derived_settings = {"activation.sites": sites, "optimizer.lr": rate}
        write_training_job({"activation.name": name}, derived_settings=derived_settings)
    run_cli("report", "runs=outputs/a")
    [differences] = read_report_table("a")["also differ"]
    assert "optimizer.lr" in differences
    assert "sites" not in differences


def test_only_a_pretrained_network_is_compared_with_its_starting_weights(run_cli):
    run_cli(*ONE_EPOCH_ARGUMENTS, "split.held_out=0.4", "name=start")
    run_cli(*ONE_EPOCH_ARGUMENTS, "split.held_out=0.4", "checkpoint=outputs/start", "name=a")
    for name, is_pretrained in (("start", False), ("a", True)):
        output = run_cli("report", f"runs=outputs/{name}").out
        assert ("its starting weights" in output) == is_pretrained
        assert ("mAP before training" in output) == is_pretrained
        assert "mAP before training" in read_report_table(name, "train")


@pytest.mark.slow
def test_the_default_initialization_of_a_head_is_named(run_cli):
    write_files(
        Path("parts"), {"cosine.py": HEAD_SOURCE, "head/own.yaml": "_target_: cosine.Cosine"}
    )
    command = *ONE_EPOCH_ARGUMENTS, "-m", "--config-dir=parts", "head=cosface,own"
    output = run_cli(*command, "name=a").out
    assert "also differ in: head.init random against class_means" in output

    scoring = "retrieve", "-m", "--config-dir=parts", "dataset=synthetic", "logger=csv"
    output = run_cli(*scoring, "dataset.synthetic.seed=1", "checkpoint=outputs/a").out
    assert "checkpoint.head.init" in output
    assert "untuned" in output

    assert "head.init" not in run_cli(*command, "head.init=random", "name=b").out
