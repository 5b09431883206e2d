"""A list of data sets resolves to the members of a union; a list of another group is refused."""

import pytest
import yaml

from faceprobe.commands.registry import import_command, list_commands
from faceprobe.config.training_schema import TrainConfig
from faceprobe.storage.catalog import Catalog
from tests.helpers import write_files

SINGLE_CHOICE_GROUPS = [
    (command, group)
    for command in list_commands()
    for group in Catalog().list_groups(command)
    if group not in ("experiment", "logger", *import_command(command).schema.multiple_choice_groups)
    and len(Catalog().list_files(group)) > 1
]


def resolve_training(run_cli, *arguments):
    return yaml.safe_load(
        run_cli("train", "backbone=vgg_mini", "name=a", *arguments, "-c", "job").out
    )


def test_each_member_has_the_settings_that_it_has_alone(run_cli):
    config = resolve_training(run_cli, "dataset=[att,yale,lfw]")
    assert list(config["datasets"]) == ["att", "yale", "lfw"]
    for name, member in config["datasets"].items():
        assert member == resolve_training(run_cli, f"dataset={name}")["dataset"]
    assert (config["dataset"]["name"], config["crop"]["method"]) == ("att+yale+lfw", "viola_jones")
    assert resolve_training(run_cli, "dataset=[att]") == resolve_training(run_cli, "dataset=att")


def test_a_member_setting_precedes_a_shared_one_and_a_root_is_not_hashed(run_cli):
    overrides = "dataset.min_images=1", "datasets.att.min_images=3", "datasets.lfw.root=my (faces)"
    config = resolve_training(run_cli, "dataset=[att,lfw]", *overrides)
    att, lfw = config["datasets"].values()
    assert (att["min_images"], lfw["min_images"]) == (3, 1)
    assert (att["root"], lfw["root"]) == (None, "my (faces)")
    hashed = TrainConfig.select_hashed_settings(config)
    assert "datasets.att.min_images" in hashed
    assert "datasets.lfw.root" not in hashed


def test_a_yaml_list_equals_an_override_and_the_resolved_config_is_valid_input(run_cli):
    experiment = "defaults: [{override /dataset: [a,b]}]\ndatasets: {b: {root: third}}"
    files = {
        "dataset/a.yaml": "defaults: [folder]\nroot: first",
        "dataset/b.yaml": "defaults: [folder]\nroot: second",
        "experiment/e.yaml": f"# @package _global_\n{experiment}",
    }
    write_files("conf", files)
    config = resolve_training(run_cli, "-cd", "conf", "dataset=[a,b]", "datasets.b.root=third")
    assert [(item["name"], item["root"]) for item in config["datasets"].values()] == [
        ("a", "first"),
        ("b", "third"),
    ]
    assert resolve_training(run_cli, "-cd", "conf", "experiment=e") == config
    write_files("saved", {"config.yaml": yaml.safe_dump(config, sort_keys=False)})
    arguments = "--config-path=saved", "--config-name=config", "hydra.run.dir=outputs/a"
    assert yaml.safe_load(run_cli("train", *arguments, "-c", "job").out) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset=[att,yale]", "dataset.root=faces"], "datasets.att.root=faces"),
        (["dataset=[att,yale]", "datasets.lfw.root=faces"], "'lfw'"),
        (["dataset=att", "datasets.att.root=faces"], "dataset is not a list"),
    ],
)
def test_a_setting_that_reaches_no_member_is_refused(run_cli, overrides, message):
    assert message in run_cli("train", *overrides, expect_failure=True).err


@pytest.mark.parametrize(("command", "group"), SINGLE_CHOICE_GROUPS)
def test_a_list_of_a_single_choice_group_is_refused(run_cli, command, group):
    override = f"{group}=[{','.join(list(Catalog().list_files(group))[:2])}]"
    assert (
        f"takes one {group}, not {override}" in run_cli(command, override, expect_failure=True).err
    )
