"""Commands and the traits of their settings are declared, and not listed centrally."""

from typing import Annotated

import pytest

from faceprobe.commands.registry import import_command, list_commands
from faceprobe.config.base_schema import InputPath
from faceprobe.config.overrides import to_hydra_overrides
from faceprobe.config.run_schema import RunConfig
from faceprobe.field_traits import Trait, collect_traits
from faceprobe.storage.catalog import Catalog


@pytest.mark.parametrize("name", Catalog().list_files(""))
def test_every_primary_config_is_a_command_with_a_function_and_a_schema(name):
    function, schema = import_command(name)
    assert Catalog().read_config("", name)["command"] == name
    assert list_commands()[name][0].isupper(), "The first line must be a summary comment."
    assert (function.__module__, function.__name__) == (f"faceprobe.commands.{name}", name)
    assert issubclass(schema, RunConfig)
    assert schema is not RunConfig


def test_a_trait_applies_only_to_the_command_that_declares_it():
    class PathConfig(RunConfig):
        source: InputPath

    class ListConfig(RunConfig):
        source: Annotated[list[str], Trait.STRICT_LIST]

    for schema, expected_override, expected_hashed in (
        (PathConfig, "source='a,b'", {}),
        (ListConfig, "source=[a,b]", {"source": "a"}),
        (RunConfig, "source=a,b", {"source": "a"}),
    ):
        overrides = to_hydra_overrides(["source=a,b"], collect_traits(schema), is_sweep=False)
        assert overrides == [expected_override]
        assert schema.select_hashed_settings({"source": "a"}) == expected_hashed
