"""The catalog agrees with Hydra, and cached compositions are never stale."""

import pytest
from hydra import compose, initialize_config_module
from hydra.types import RunMode
from omegaconf import OmegaConf

from faceprobe.hydra_internals import create_hydra
from faceprobe.storage.catalog import Catalog
from tests.helpers import write_files


def compose_train(config_dir, *overrides):
    with create_hydra("train", [config_dir]) as hydra:
        cfg = OmegaConf.to_container(hydra.compose_config("train", list(overrides), RunMode.RUN))
    del cfg["hydra"]
    return cfg


def test_a_cached_composition_equals_hydras_and_retains_no_override(tmp_path):
    choices = ["experiment=quickstart", "augment=strong"]
    with initialize_config_module("faceprobe.conf", version_base="1.3"):
        expected = OmegaConf.to_container(compose("train", choices))
    assert compose_train(tmp_path, *choices, "trainer.max_epochs=99") != expected
    assert compose_train(tmp_path, *choices) == expected
    assert compose_train(tmp_path, *choices, "logger=csv") != expected
    assert compose_train(tmp_path, *choices) == expected


def test_an_edited_base_file_is_reloaded(tmp_path):
    write_files(tmp_path, {"head/derived.yaml": "defaults: [base]"})
    for scale in (1, 2):
        write_files(tmp_path, {"head/base.yaml": f"defaults: [arcface]\nscale: {scale}"})
        assert compose_train(tmp_path, "head=derived")["head"]["scale"] == scale
        assert Catalog([tmp_path]).read_config("head", "derived")["scale"] == scale


@pytest.mark.parametrize(
    "defaults", ["[strong]", "[light, _self_]", "[_self_, light]", "[none, flip]"]
)
def test_the_catalog_merges_a_defaults_list_as_hydra_does(tmp_path, defaults):
    write_files(tmp_path, {"augment/custom.yaml": f"defaults: {defaults}\nname: custom"})
    expected = compose_train(tmp_path, "augment=custom")["augment"]
    assert Catalog([tmp_path]).read_config("augment", "custom") == expected
