"""A changed setting that a job would not use is refused, unless another job of its sweep can."""

from pathlib import Path

import pandas as pd
import pytest
import yaml

from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    make_image_directory,
    read_run_results,
    write_files,
)

CLASSIFY_ARGUMENTS = "classify", *SMALL_DATASET_OVERRIDES, "repeats=1", "logger=null", "name=a"
ONE_CYCLE_YAML = "_target_: torch.optim.lr_scheduler.OneCycleLR\nmax_lr: 0.01"


@pytest.mark.parametrize("key", ["lr", "head_lr", "layer_decay", "momentum"])
def test_an_optimizer_option_that_one_cycle_overwrites_is_refused(run_cli, key):
    write_files("conf", {"scheduler/one_cycle.yaml": ONE_CYCLE_YAML})
    arguments = *TRAIN_ARGUMENTS, "-cd", "conf", "scheduler=one_cycle", f"optimizer.{key}=0.5"
    assert f"optimizer.{key} has no effect" in run_cli(*arguments, expect_failure=True).err
    assert not list(Path().glob("outputs/*/*/job.json"))


@pytest.mark.slow
def test_a_learning_rate_in_a_sweep_goes_to_the_scheduler_that_uses_it(run_cli):
    write_files("conf", {"scheduler/one_cycle.yaml": ONE_CYCLE_YAML})
    sweep = "-m", "scheduler=constant,one_cycle", "optimizer.lr=0.001,0.003", "trainer.max_epochs=1"
    run_cli(*TRAIN_ARGUMENTS, "-cd", "conf", *sweep, "name=a")
    assert len(list_job_directories("a")) == 3
    rates = read_run_results("a").groupby("scheduler")["optimizer.lr"]
    assert rates.nunique().to_dict() == {"constant": 2, "one_cycle": 0}


def test_false_accept_rate_needs_an_rbf_pipeline_in_the_job_or_in_its_sweep(run_cli):
    arguments = *CLASSIFY_ARGUMENTS, "false_accept_rate=0.2", "dimensions=[4]"
    error = run_cli(*arguments, "pipelines=[pca_nn]", expect_failure=True).err
    assert "false_accept_rate has no effect, because none of pipelines=[pca_nn] has RBF" in error
    error = run_cli(*arguments, "-m", "pipelines=[pca_nn]", "seed=0,1", expect_failure=True).err
    assert "2 failed" in error
    run_cli(*arguments, "-m", "pipelines=pca_nn,pca_rbf")
    results = read_run_results("a")
    assert set(results.method) == {"pca_nn", "pca_rbf"}
    assert set(results.query("metric == 'false_rejects'").method) == {"pca_rbf"}


def test_a_setting_in_a_users_recipe_is_refused_and_a_built_in_recipe_can_run_in_part(run_cli):
    write_files("conf", {"experiment/e.yaml": "# @package _global_\ndct_fractions: [0.5]"})
    arguments = "classify", "pipelines=[pca_nn]", "-cd", "conf", "-c", "job"
    assert "dct_fractions" in run_cli(*arguments, "experiment=e", expect_failure=True).err
    run_cli(*arguments, "experiment=rbf_figure3")


def test_the_saved_configuration_of_a_sweeps_job_runs_alone(run_cli):
    run_cli(*CLASSIFY_ARGUMENTS, "-m", "pipelines=[pixels_rbf]", "display_names.pixels_rbf=Ours")
    (job,) = list_job_directories("a")
    rerun = "classify", f"--config-path={job}", "--config-name=config", "hydra.run.dir=outputs/a"
    assert "Already finished" in run_cli(*rerun).out
    assert "has no effect" in run_cli(*rerun, "dimensions=[3]", expect_failure=True).err


def test_a_logger_target_does_not_receive_the_wandb_options_from_the_environment(run_cli):
    target = "pytorch_lightning.loggers.CSVLogger"
    config = yaml.safe_load(run_cli("classify", f"logger._target_={target}", "-c", "job").out)
    assert config["logger"] == {"_target_": target, "images": False}


@pytest.mark.slow
def test_a_callback_option_with_integer_keys_trains(run_cli):
    node = "_target_: pytorch_lightning.callbacks.GradientAccumulationScheduler, scheduling: {1: 2}"
    write_files("conf", {"callbacks/accumulate.yaml": f"accumulate: {{{node}}}"})
    run_cli(*TRAIN_ARGUMENTS, "-cd", "conf", "callbacks=accumulate", "name=a")
    # 15 images make 4 batches: 4 steps in the first epoch, and 2 in the second.
    assert load_run_checkpoint("a")["global_step"] == 6


def write_manifest(splits):
    paths = sorted(make_image_directory(Path("photos"), images_per_identity=6).glob("*/*.png"))
    rows = [(str(path), path.parent.name, splits[int(path.stem) // 2]) for path in paths]
    manifest = pd.DataFrame(rows, columns=["path", "identity", "split"])
    manifest.to_csv("faces.csv", index=False)
    return manifest


RETRIEVE_ARGUMENTS = (
    *("retrieve", "dataset=manifest", "dataset.root=faces.csv", "crop=none"),
    *("descriptors=[pixels]", "logger=null", "name=a"),
)


@pytest.mark.parametrize(
    ("splits", "overrides", "expected"),
    [
        (["train", "val", "test"], [], ["test"]),
        (["train", "train", "val"], [], ["val"]),
        (["train", "val", "test"], ["scored_split=val"], ["val"]),
        (["train", "val", "test"], ["scored_split=all"], ["train", "val", "test"]),
    ],
)
def test_retrieve_scores_one_part_of_a_manifests_split(run_cli, splits, overrides, expected):
    manifest = write_manifest(splits)
    run_cli(*RETRIEVE_ARGUMENTS, *overrides)
    queries = pd.read_csv(list_job_directories("a")[0] / "queries.csv")
    assert sorted(queries.path) == sorted(manifest.path[manifest.split.isin(expected)])


def test_retrieve_refuses_a_split_into_gallery_and_probes(run_cli):
    write_manifest(["gallery", "probe", "probe"])
    assert "faceprobe identify" in run_cli(*RETRIEVE_ARGUMENTS, expect_failure=True).err
