"""Fills in the `dataset` settings: of one data set, a user's `Dataset`, or a union of several."""

from dataclasses import replace

from faceprobe.config.nodes import (
    ConfigGroups,
    ConfigNode,
    drop_null_values,
    merge_nodes,
    select_changed_settings,
)
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.errors import require, require_choice
from faceprobe.models.components import TARGET_KEY, drop_hydra_keys
from faceprobe.storage.catalog import is_built_in

# The settings that faceprobe applies to a user's `Dataset`. All others go to its constructor.
_CUSTOM_DATASET_KEYS = ("duplicates", "max_left_out")
# The settings that cannot have one value for all the members of a union.
_MEMBER_KEYS = ("name", "root")


def resolve_datasets(config: ConfigNode, groups: ConfigGroups) -> None:
    """Fill in `config["dataset"]` and, for `dataset=[a,b]`, `config["datasets"]`, in place.

    For a union, each setting under `dataset` is copied to every member in `datasets`, and `dataset`
    retains only the union's name and its default crop method.
    """
    node, members = drop_null_values(config["dataset"]), config.get("datasets") or {}
    if names := groups.list_choices.get("dataset"):
        config["datasets"] = members = _resolve_members(names, members, node, groups)
        methods = {member.get("crop", "none") for member in members.values()}
        crop = next((method for method in ("yunet", "viola_jones") if method in methods), "none")
        config["dataset"] = {"name": "+".join(names), "crop": crop}
        return
    require(  # A job's config.yaml selects no file, and has the union's name.
        not members or (len(members) > 1 and node.get("name") == "+".join(members)),
        f"datasets.{next(iter(members), '')} configures a member of a union, but dataset is not a "
        "list. Write dataset=[a,b], or configure one data set with dataset.KEY=VALUE.",
    )
    config["dataset"] = _resolve_dataset(config["dataset"], groups)


def _resolve_members(
    names: list[str], members: ConfigNode, shared: ConfigNode, groups: ConfigGroups
) -> ConfigNode:
    for key in _MEMBER_KEYS:
        require(
            key not in shared,
            f"One dataset.{key} cannot serve dataset=[{','.join(names)}]. Set it for one member, "
            f"as in datasets.{names[0]}.{key}={shared.get(key)}.",
        )
    for name in members:
        require_choice("member of datasets", name, names)
    resolved = {}
    for name in names:
        member, in_file = members.get(name, {}), groups.catalog.read_config("dataset", name)
        # In order of precedence: datasets.NAME.KEY, dataset.KEY, and the member's YAML file.
        overridden = select_changed_settings(member, in_file)
        node = merge_nodes(member, shared, overridden)
        resolved[name] = _resolve_dataset(node, replace(groups, choices={"dataset": name}))
    return resolved


def _resolve_dataset(node: ConfigNode, groups: ConfigGroups) -> ConfigNode:
    if node.get(TARGET_KEY):
        return _resolve_custom_dataset(node, groups)
    node = {
        key: getattr(DatasetConfig, key, None) if value is None else value
        for key, value in node.items()
    }
    require(
        not node.get("source") or node.get("layout") == "map_style",
        "dataset.source is derived, and cannot be set. For your own Dataset, set dataset._target_.",
    )
    if "source" not in node:
        node["name"] = groups.resolve_name("dataset", node)
    if isinstance(node.get("people"), str):
        node["people"] = [node["people"]]
    return node


def _resolve_custom_dataset(node: ConfigNode, groups: ConfigGroups) -> ConfigNode:
    """Return the `dataset` settings for a user's PyTorch `Dataset`, selected by `_target_`.

    The `_target_` and its constructor options are nested under the key `source`. Keys that have the
    built-in default value are dropped.
    """
    choice = groups.choices.get("dataset") or ""
    inherited = groups.catalog.read_config("shared", "dataset")["dataset"]
    if is_built_in("dataset", choice):  # An overridden target is merged into the default's node.
        inherited |= groups.catalog.read_config("dataset", choice)
        choice = ""
    node = drop_hydra_keys(node)
    source = {key: value for key, value in node.items() if value != inherited.get(key, ())}
    name = source.pop("name", None) or choice or source[TARGET_KEY].rpartition(".")[2]
    settings = {key: source.pop(key) for key in _CUSTOM_DATASET_KEYS if key in source}
    return {"name": name, "layout": "map_style", "source": source} | settings
