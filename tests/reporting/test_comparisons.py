"""Which methods a report compares, on which metrics, and over which runs."""

import shutil
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest

from faceprobe.reporting.variance import estimate_random_effects_mean
from faceprobe.runs.results import read_csv
from tests.helpers import (
    REPOSITORY_ROOT,
    SMALL_DATASET_OVERRIDES,
    TINY_OVERRIDES,
    list_job_directories,
    make_image_directory,
    read_run_results,
)
from tests.reporting.helpers import ONE_EPOCH_ARGUMENTS, read_report_table, write_training_job


def test_a_sweep_is_compared_over_seeds_and_identities_at_the_last_epoch(run_cli, tmp_path):
    make_image_directory(tmp_path / "faces", "abcd", 8)
    for path in sorted(Path("faces/a").iterdir())[:5]:
        path.unlink()
    arguments = [argument for argument in ONE_EPOCH_ARGUMENTS if "dataset" not in argument]
    arguments += ["dataset=folder", "dataset.root=faces", "crop=none", "name=a"]
    run_cli(*arguments, "head=rbf", "seed=2")  # This run has no softmax counterpart.
    output = run_cli(*arguments, "-m", "head=softmax,rbf", "seed=0,1").out
    assert output.count("\n") < 23
    assert "[4/4]  head=rbf seed=1  val_error" in output
    assert " left\n[4/4]" in output

    totals, counts = np.zeros((2, 2, 4))
    tested_paths = set()
    for (head, sign), seed in product((("rbf", 1), ("softmax", -1)), range(2)):
        (path,) = Path("outputs/a").glob(f"*-{head}-seed{seed}-*/outcomes.csv")
        for image in read_csv(path).query("epoch == 1").itertuples():
            cell = seed, "abcd".index(image.identity)
            totals[cell] += sign * 100 * (image.predicted != image.identity)
            counts[cell] += sign > 0
            tested_paths.add(image.path)
    expected, _ = estimate_random_effects_mean(totals, counts, len(tested_paths))
    errors = read_run_results("a").query("metric == 'val_error' and epoch == 1 and seed < 2")
    mean_errors = errors.groupby("head").value.mean()
    (row,) = read_report_table("a").to_dict("records")
    assert row["difference"] == pytest.approx(mean_errors.rbf - mean_errors.softmax, abs=1e-4)
    assert row["difference low"] == pytest.approx(max(expected.lower_bound, -100))
    assert row["difference high"] == pytest.approx(expected.upper_bound)
    assert row["over"] == "2 seeds, 4 identities; 1 run had no paired run"
    assert "optimizer.lr 0.0002 against 0.002" in row["also differ"]
    assert "dropout False against True" in row["also differ"]


def test_one_training_run_for_each_method_gives_no_verdict(run_cli):
    for head in ("softmax", "rbf"):
        write_training_job({"head.name": head})
    output = run_cli("report", "runs=outputs").out
    assert "no verdict on validation error of RBF head against softmax" in output


def test_runs_on_different_splits_are_not_paired(run_cli):
    for image_count in (2, 3):
        write_training_job({"split.train": image_count}, split=f"train{image_count}")
    output = run_cli("report", "runs=outputs").out
    assert "share no split and seed, so they cannot be compared" in output


def test_the_folds_of_one_seed_are_repeats_with_a_caveat(run_cli):
    for head, fold in product(("softmax", "rbf"), range(3)):
        settings = {"head.name": head, "split.folds": 3, "split.fold": fold}
        write_training_job(settings, split=f"fold{fold}")
    output = run_cli("report", "runs=outputs").out
    assert "(3 splits, 5 identities;" in output
    assert "It uses one seed" in output


def test_baseline_and_metric_select_the_comparisons(run_cli):
    for learning_rate, seed in product((0.001, 0.002, 0.003), range(2)):
        write_training_job({"optimizer.lr": learning_rate}, seed=seed)
    command = "report", "runs=outputs/a"

    run_cli(*command, "baseline=optimizer.lr=2e-3", "metric=mAP")
    table = read_report_table("a")
    assert table.against.tolist() == ["optimizer.lr=0.002"] * 2
    assert set(table.metric) == {"mAP"}
    assert table.over.tolist() == ["2 seeds, 5 identities"] * 2

    run_cli(*command, "baseline=0.003", "metric=val_loss,train_error")
    table = read_report_table("a")
    assert table.against.tolist() == ["optimizer.lr=0.003"] * 4
    assert table.metric.tolist() == ["validation loss"] * 2 + ["training error"] * 2
    assert "hold no such score for each image" in Path("outputs/a/report.html").read_text()

    assert "optimizer.lr=0.001;" in run_cli(*command, "baseline=relu", expect_failure=True).err
    assert "Available metrics: " in run_cli(*command, "metric=accuracy", expect_failure=True).err


def test_a_baseline_requires_a_sweep(run_cli):
    assert "(-m)" in run_cli(*ONE_EPOCH_ARGUMENTS, "baseline=relu", expect_failure=True).err


@pytest.mark.slow
def test_checkpoints_that_differ_only_by_seed_are_one_method(run_cli, tmp_path):
    run_cli(*ONE_EPOCH_ARGUMENTS, "-m", "activation=relu,ab_relu", "seed=0,1", "name=trained")
    retrieve = "retrieve", *SMALL_DATASET_OVERRIDES, "logger=csv"
    retrieve_unseen = *retrieve, "dataset.synthetic.seed=1", "name=a"

    run_cli(*retrieve_unseen, "-m", "checkpoint=outputs/trained", "baseline=ab_relu")
    (row,) = read_report_table("a").to_dict("records")
    assert (row["method"], row["against"], row["over"]) == (
        "relu",
        "ab_relu",
        "2 seeds, 5 identities",
    )
    total_difference = 0
    for directory in list_job_directories("a"):
        score = read_csv(directory / "results.csv").set_index("metric").value.arp_at_10
        is_baseline = "name: ab_relu" in (directory / "config.yaml").read_text()
        total_difference += -score if is_baseline else score
    assert row["difference"] == pytest.approx(total_difference / 2, abs=1e-3)

    # On the training data set, the checkpoints of each seed exclude different images.
    run_cli(*retrieve, "-m", "checkpoint=outputs/trained/*", "name=seen")
    assert read_report_table("seen").over.tolist() == ["2 seeds, 5 identities"]

    # The untrained network, and the best epoch of a run, are separate methods.
    run_cli(*retrieve_unseen, "backbone=vgg_mini", "descriptors=embedding")
    run_cli(*retrieve_unseen, "-m", "checkpoint=outputs/trained/*-relu-*/best.ckpt")
    assert read_report_table("a", "retrieve").seeds.fillna(1).tolist() == [2, 2, 1, 2]

    paths = sorted(make_image_directory(tmp_path / "faces", "abcdef", 2).glob("*/*"))
    pairs = [f"{b},{a},{a.parent == b.parent}" for a, b in combinations(paths, 2)]
    Path("pairs.csv").write_text("\n".join(["path1,path2,same", *pairs]))
    overrides = "pairs=pairs.csv", "crop=none", "logger=csv", "include_trained=true", "name=pairs"
    run_cli("verify", "-m", "checkpoint=outputs/trained", *overrides)
    (row,) = read_report_table("pairs").to_dict("records")
    assert (row["method"], row["against"], row["over"]) == ("ab_relu", "relu", "2 seeds, 6 folds")


def test_classification_pairs_every_fold_of_every_repeat(run_cli):
    overrides = "pipelines=[pca_nn,pca_rbf]", "split.folds=3", "repeats=2", "logger=csv", "name=a"
    run_cli("classify", "-m", *SMALL_DATASET_OVERRIDES, *overrides)
    outcomes = read_csv(list_job_directories("a")[0] / "outcomes.csv")
    assert set(outcomes.path.value_counts()) == {2}
    expected = read_run_results("a").query("trial == 1").value.tolist()
    assert outcomes.groupby("split").error_1.mean().tolist() == pytest.approx(expected)
    assert read_report_table("a").over.tolist() == ["6 splits, 5 identities"]


def test_format_1_runs_get_a_caveat_about_missing_per_image_scores(run_cli):
    shutil.copytree(REPOSITORY_ROOT / "tests/stored/format1/runs/sweep", "runs")
    output = run_cli("report", "runs=runs").out
    assert "(2 seeds; untuned)" in output
    assert "hold no such score for each image" in output


def test_an_unknown_metric_falls_back_to_the_defaults_that_both_methods_have(run_cli):
    output = run_cli(
        *ONE_EPOCH_ARGUMENTS, "-m", "split.held_out=0,0.4", "metric=eror", "name=a"
    ).out
    assert "No run has metric=eror" in output
    assert read_report_table("a").method.tolist() == ["split.held_out=0.4"]
    assert "held-out mAP is not compared for split.held_out=0 " in output


def test_one_descriptor_is_compared_across_its_settings(run_cli):
    result = run_cli(
        "retrieve", "-m", *TINY_OVERRIDES, "descriptors=embedding", "mirror=false,true"
    )
    assert "mirror=True against mirror=False" in result.out
