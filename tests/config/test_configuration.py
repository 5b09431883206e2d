"""Hydra's standard features: targets, flags, composition, sweepers and error messages."""

import logging
import math
from pathlib import Path

import hydra
import pytest
import yaml

import faceprobe
from faceprobe.runs.jobs import read_record
from faceprobe.runs.results import read_csv
from faceprobe.storage.catalog import Catalog
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TINY_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    read_epoch_metrics,
    read_run_results,
    write_files,
)

ONE_EPOCH_ARGUMENTS = *TRAIN_ARGUMENTS, "trainer.max_epochs=1"


def get_resolved_config(run_cli, *arguments):
    return yaml.safe_load(run_cli(*arguments, "--cfg", "job").out)


@pytest.mark.parametrize(
    "group", ["backbone", "activation", "head", "optimizer", "scheduler", "logger"]
)
def test_every_component_has_an_importable_target(group):
    targets = [
        Catalog().read_config(group, name)["_target_"] for name in Catalog().list_files(group)
    ]
    assert all(callable(hydra.utils.get_object(target)) for target in targets if target)


def test_the_printed_configuration_is_the_one_that_runs_and_can_be_run_again(run_cli):
    overrides = "head=rbf", "scheduler=cosine", "trainer.max_epochs=1", "name=a"
    command = "train", *TINY_OVERRIDES, *overrides
    config = get_resolved_config(run_cli, *command)
    assert (config["optimizer"]["lr"], config["crop"]["method"]) == (2e-4, "none")
    assert "auto" not in yaml.safe_dump(config)
    run_cli(*command)
    (job,) = list_job_directories("a")
    assert yaml.safe_load((job / "config.yaml").read_text()) == config
    rerun_arguments = f"--config-path={job}", "--config-name=config", "hydra.run.dir=outputs/a"
    assert "Already finished" in run_cli("train", *rerun_arguments).out


@pytest.mark.parametrize(
    ("command", "overrides", "file_content"),
    [
        ("classify", ["backbone=mobilefacenet"], "defaults: [{override /backbone: mobilefacenet}]"),
        ("retrieve", ["ks=5", "crop=yunet"], "ks: 5\ncrop: {method: yunet}"),
        (
            "train",
            ["activation.alpha=2", "activation.sites=relu6"],
            "activation: {alpha: 2, sites: relu6}",
        ),
    ],
)
def test_an_override_equals_the_same_setting_in_a_file(run_cli, command, overrides, file_content):
    write_files("conf", {"experiment/e.yaml": f"# @package _global_\n{file_content}"})
    config = get_resolved_config(run_cli, command, "name=a", *overrides)
    file_arguments = "--config-dir=conf", "experiment=e"
    assert config == get_resolved_config(run_cli, command, "name=a", *file_arguments)
    assert config != get_resolved_config(run_cli, command, "name=a")
    assert command != "classify" or config["pipelines"] == ["deep_rbf", "deep_nn"]


def test_compose_works_and_its_result_runs_as_the_command_does(run_cli):
    overrides = [*ONE_EPOCH_ARGUMENTS[1:], "activation=leaky_relu", "name=a"]
    with hydra.initialize_config_module("faceprobe.conf", version_base="1.3"):
        cfg = hydra.compose("train", overrides)
        assert hydra.utils.instantiate(cfg.activation).negative_slope == 0.01
        composed = faceprobe.run(cfg)
        assert faceprobe.run("train", overrides).folder == composed.folder
        assert hydra.compose("verify").dataset.name == "lfw"  # The caller's Hydra is restored.


def test_hydras_grammar_and_flags(run_cli):
    arguments = "~optimizer.momentum", "++batch_size=3", "+trainer.min_epochs=1"
    arguments += "seed=${batch_size}", "logger=null", "callbacks=null"
    config = get_resolved_config(run_cli, "train", *arguments, "ks=[2]")
    assert "momentum" not in config["optimizer"]
    assert not config["logger"]
    assert (config["seed"], config["trainer"]["min_epochs"]) == (3, 1)
    assert get_resolved_config(run_cli, "train", "head=arcface", "-p", "head")["margin"] == 0.5
    assert "BasicSweeper" in run_cli("train", "--cfg", "hydra").out
    assert "optimizer/sgdm" in run_cli("train", "--info", "defaults").out
    assert "hydra/launcher" in run_cli("train", "--hydra-help").out
    sweep = (
        "-m",
        "dataset.synthetic.seed=range(2)",
        "illumination=glob(*)",
        "hydra.sweep.dir=outputs/s",
    )
    run_cli("inspect", *SMALL_DATASET_OVERRIDES, *sweep)
    assert len(list_job_directories("s")) == 4


WEIGHTED_HEAD_SOURCE = """
    from torch import nn, tensor
    from faceprobe import Head

    class Weighted(Head):
        def __init__(self, features, classes, weights):
            super().__init__()
            self.linear = nn.Linear(features, classes)
            self.register_buffer("weights", tensor(weights))
        def forward(self, features):
            return self.linear(features) * self.weights
"""


def test_an_overridden_target_and_an_option_named_weights_are_used(run_cli):
    write_files(".", {"weighted.py": WEIGHTED_HEAD_SOURCE})
    head = "head._target_=weighted.Weighted", "head.weights=[0.0,0,0,0,0]"
    others = "activation._target_=torch.nn.GELU", "optimizer._target_=torch.optim.Adam"
    run_cli(*ONE_EPOCH_ARGUMENTS, "head=arcface", *head, *others, "name=a")
    assert read_epoch_metrics("a").val_loss.tolist() == pytest.approx([math.log(5)] * 2)
    assert set(read_run_results("a").method) == {"vgg_mini+torch.nn.GELU+weighted.Weighted"}
    assert "exp_avg" in load_run_checkpoint("a")["optimizer_states"][0]["state"][0]
    # A target in torch needs no YAML file to be loaded again.
    run_cli("retrieve", *SMALL_DATASET_OVERRIDES, "checkpoint=outputs/a", "logger=csv")


def test_an_option_in_a_sweep_applies_only_to_the_components_that_take_it(run_cli):
    sweep = "-m", "activation=relu,ab_relu", "activation.alpha=0.1,1"
    out = run_cli(*ONE_EPOCH_ARGUMENTS, *sweep, "name=a").out
    assert read_csv(Path("outputs/a/tables/train.csv")).method.tolist() == [
        "relu",
        "ab_relu, activation.alpha=0.1",
        "ab_relu, activation.alpha=1",
    ]
    assert out.count("against ReLU") == 2
    assert read_run_results("a").query("activation == 'relu'")["activation.alpha"].isna().all()


def test_optuna_finds_the_best_trial_despite_a_failed_one(run_cli):
    search = "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"
    search += "optimizer.lr=1e-9,0.002,1e20", "optimized_metric=val_loss"
    output = run_cli(*ONE_EPOCH_ARGUMENTS, "-m", *search, "name=a")
    jobs = list_job_directories("a")
    jobs_by_lr = {read_record(job).settings["optimizer.lr"]: job for job in jobs}
    epoch_tables = [read_csv(jobs_by_lr[lr] / "epochs.csv") for lr in (0.002, 1e-9)]
    final_losses = [table.val_loss.iloc[-1] for table in epoch_tables]
    assert final_losses[0] < final_losses[1]
    assert "Best trial: optimizer.lr=0.002" in output.out
    assert f"Its files: {jobs_by_lr[0.002]}" in output.out
    assert "1 failed" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            [*TRAIN_ARGUMENTS, "activation=relu", "activation.alpha=1"],
            "unexpected keyword argument 'alpha'",
        ),
        (
            [*TRAIN_ARGUMENTS, "activation=native", "activation.sites=relu6"],
            "native takes no sites",
        ),
        ([*TRAIN_ARGUMENTS, "optimizer=adamw", "optimizer.momentum=0.9"], "argument 'momentum'"),
        ([*TRAIN_ARGUMENTS, "sampler.images_per_person=2"], "needs sampler=balanced"),
        ([*TRAIN_ARGUMENTS, "illumination.gamma=0.5"], "for illumination=tan_triggs"),
        ([*TRAIN_ARGUMENTS, "scheduler.gamma=0.5"], "argument 'gamma'"),
        ([*TRAIN_ARGUMENTS, "scheduler.warmup=5"], "at least 0 and below 1, not 5"),
        ([*TRAIN_ARGUMENTS, "dataset.min_image=2"], "Did you mean dataset.min_images?"),
        ([*TRAIN_ARGUMENTS, "trainer=gpu"], "for example, trainer.accelerator=gpu"),
        ([*TRAIN_ARGUMENTS, "head=null"], "never null"),
        ([*TRAIN_ARGUMENTS, "crop=none", "crop.choose=largest"], "crop.choose has no effect"),
        ([*TRAIN_ARGUMENTS, "+extra=1"], "no setting 'extra'"),
        ([*TRAIN_ARGUMENTS, "callbacks.stop.patience=1"], "callbacks.stop has no _target_"),
        ([*TRAIN_ARGUMENTS, "head._target_=nowhere.Head"], "Cannot import nowhere.Head"),
        ([*TRAIN_ARGUMENTS, "logger.images=true"], "needs a logger that takes images"),
        ([*TRAIN_ARGUMENTS, "optimized_metric=speed"], "not among the results"),
        ([*TRAIN_ARGUMENTS, "backbone.preprocessing.deviation=0.5"], "pixel values of 0 to 255"),
        (
            [
                *TRAIN_ARGUMENTS,
                "-m",
                "hydra/sweeper=optuna",
                "hydra.sweeper.n_trials=1",
                "optimized_metric=map",
            ],
            "direction=maximize",
        ),
        (
            ["retrieve", *TINY_OVERRIDES, "backbone.freeze_until=pool5"],
            "only for `faceprobe train`",
        ),
        (["inspect", "dataset.synthetic.people=3"], "does not apply to dataset=att"),
    ],
)
def test_no_key_is_accepted_and_ignored(run_cli, arguments, message):
    error = run_cli(*arguments, expect_failure=True).err
    assert message in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# my study\n# @package _global_\nseed: 1", "only as the first line"),
        (b"\xef\xbb\xbf# @package _global_\nseed: 1", "no byte order mark"),
        ("# @package _global_\nname: caf\xe9".encode("cp1252"), "e.yaml is not UTF-8"),
    ],
)
@pytest.mark.parametrize("experiment", ["e", "outer"])
def test_a_yaml_file_that_hydra_would_misread_is_explained(run_cli, content, message, experiment):
    write_files("conf", {"experiment/outer.yaml": "# @package _global_\ndefaults: [e]"})
    Path("conf/experiment/e.yaml").write_bytes(content)
    arguments = "train", "-cd", "conf", f"experiment={experiment}", "-c", "job"
    assert message in run_cli(*arguments, expect_failure=True).err


def test_a_file_that_hydra_would_ignore_for_a_built_in_is_rejected(run_cli):
    write_files("conf", {"dataset/att.yaml": "min_images: 5"})
    error = run_cli("inspect", "-cd", "conf", expect_failure=True).err
    assert "'att' is a built-in dataset" in error


NOISY_ACTIVATION_SOURCE = """
    import logging, warnings
    from torch import nn

    class Noisy(nn.ReLU):
        def __init__(self, fails=False):
            super().__init__()
            logging.getLogger(__name__).info("custom log")
            warnings.warn("custom warning")
            assert not fails
"""


def test_the_users_logs_warnings_and_tracebacks_show(run_cli, monkeypatch):
    write_files(".", {"noisy.py": NOISY_ACTIVATION_SOURCE})
    command = *ONE_EPOCH_ARGUMENTS, "activation._target_=noisy.Noisy"
    with pytest.warns(UserWarning, match="custom warning"):
        assert "custom log" in run_cli(*command).out
    assert 'noisy.py", line' in run_cli(*command, "activation.fails=true", expect_failure=True).err
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "Traceback" in run_cli(*TRAIN_ARGUMENTS, "batch_size=0", expect_failure=True).err
    assert logging.root.manager.disable == logging.NOTSET


def test_a_custom_class_may_annotate_with_types_that_only_a_type_checker_imports(run_cli):
    code = """
        from typing import TYPE_CHECKING
        from torch import nn
        if TYPE_CHECKING:
            from numbers import Real
        class Typed(nn.LeakyReLU):
            def __init__(self, slope: Real = 0.1):
                super().__init__(slope)
    """
    write_files("conf", {"typed.py": code, "activation/typed.yaml": "_target_: typed.Typed"})
    activation = "activation=typed", "+activation.slope=0.2"
    run_cli(*ONE_EPOCH_ARGUMENTS, "-cd", "conf", *activation, "name=a")
    assert len(list_job_directories("a")) == 1
