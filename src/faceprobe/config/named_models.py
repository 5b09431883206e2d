"""Lets `checkpoint=` name a published model, so that one sweep scores it beside checkpoints."""

from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from faceprobe.config.nodes import ConfigGroups, ConfigNode, drop_null_values, merge_nodes
from faceprobe.errors import format_suggestion, require
from faceprobe.storage.catalog import Catalog


def select_named_model(
    config: ConfigNode, choices: MutableMapping[str, Any], catalog: Catalog
) -> None:
    """Turn `checkpoint=NAME` into `backbone=NAME` in place, and an ONNX file into `backbone=onnx`.

    The job is then identical to one that selects that backbone. An existing path takes precedence
    over a backbone's name.

    Args:
        config: The composed settings.
        choices: The YAML file that Hydra selected for each config group.
        catalog: The built-in and the user's YAML files.
    """
    if config.get("checkpoint") is None or config.get("backbone") is None:
        return
    source, backbones = str(config["checkpoint"]), catalog.list_files("backbone")
    if source.lower().endswith(".onnx"):
        name, options = "onnx", {"weights": source}
    elif Path(source).expanduser().exists():
        return
    elif source in backbones:
        name, options = source, {}
    else:
        suggestion = format_suggestion(source, backbones)
        require(not suggestion, f"checkpoint={source} is no path and no backbone.{suggestion}")
        return
    node = config["backbone"]
    require(
        not ConfigGroups(catalog, choices).is_selected("backbone", node),
        f"checkpoint={source} selects the backbone {name}. Remove the setting backbone.",
    )
    defaults = merge_nodes(node, catalog.read_config("backbone", name))
    config["backbone"] = merge_nodes(defaults, drop_null_values(node) | options)
    config["checkpoint"], choices["backbone"] = None, name
