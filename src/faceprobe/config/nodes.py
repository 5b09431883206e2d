"""Determines the name, `_target_` and options of a component such as a backbone or a head.

A node (`ConfigNode`) is the dictionary of settings under one key of the Hydra configuration.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from omegaconf import OmegaConf

from faceprobe.errors import require
from faceprobe.models.components import TARGET_KEY, drop_hydra_keys, get_signature
from faceprobe.runs.user_code import import_target
from faceprobe.storage.catalog import Catalog, is_built_in, read_yaml

type ConfigNode = dict[str, Any]

# Keys of the built-in files that apply to any `_target_`.
_TARGET_INDEPENDENT_KEYS = ("images", "warmup")


@dataclass(frozen=True)
class ConfigGroups:
    """Records which YAML file is selected for each Hydra config group, and reads those files.

    Attributes:
        catalog: The built-in and the user's YAML files.
        choices: The selected file's name by group, such as `{"head": "arcface"}`. None means that
            no file is selected.
        list_choices: The selected files' names for each group that was given a list of several.
    """

    catalog: Catalog
    choices: Mapping[str, str | None]
    list_choices: Mapping[str, list[str]] = field(default_factory=dict)

    @classmethod
    def from_hydra_choices(cls, catalog: Catalog, choices: Mapping[str, Any]) -> ConfigGroups:
        """Create an instance from `hydra.runtime.choices`, whose values are names or lists."""
        lists = {group: value for group, value in choices.items() if isinstance(value, list)}
        single = {group: value for group, value in choices.items() if group not in lists}
        return cls(catalog, single, lists)

    def validate_selected_files(self) -> None:
        """Raise `UserError` if a selected YAML file is malformed, or conflicts with a built-in.

        If a user's file has the name of a built-in file, Hydra silently loads the built-in one.
        """
        for key, name in self.choices.items():
            group = key.partition("@")[0]
            content = self.read_if_exists(group, name)
            if name is not None and is_built_in(group, name):
                require(
                    content == Catalog().read_config(group, name),
                    f"'{name}' is a built-in {group}, so Hydra would ignore your config file "
                    f"{group}/{name}.yaml. Rename your file.",
                )

    def is_selected(self, group: str, node: ConfigNode) -> bool:
        """Return whether the configuration chooses a component for the config group `group`.

        It does if a YAML file is selected, or the group's settings `node` have `_target_` or
        `name`.
        """
        return TARGET_KEY in node or "name" in node or bool(self.choices.get(group))

    def is_model_selected(self, config: ConfigNode) -> bool:
        """Return whether the composed `config` names a checkpoint or a backbone."""
        return config["checkpoint"] is not None or self.is_selected("backbone", config["backbone"])

    def read_if_exists(self, group: str, name: str | None) -> ConfigNode:
        """Return the content of the config file `group/name.yaml`, or {} if it does not exist."""
        if name is None or name not in self.catalog.list_files(group):
            return {}
        return self.catalog.read_config(group, name)

    def load_node(self, group: str, name: str) -> ConfigNode:
        """Return the settings that the override `group=name` would give, including `name`."""
        return drop_hydra_keys({"name": name} | self.catalog.read_config(group, name))

    def drop_stale_options(self, group: str, node: ConfigNode) -> ConfigNode:
        """Return the settings `node` without options left over from an overridden `_target_`.

        An option is removed if its value comes from the YAML file selected for `group`, and the new
        `_target_` has no such parameter.
        """
        file_content = self.read_if_exists(group, self.choices.get(group))
        node = drop_hydra_keys(node)
        target = node.get(TARGET_KEY)
        if not file_content or not target or target == file_content.get(TARGET_KEY):
            return node
        if is_built_in(group, str(self.choices[group])):  # It can read environment variables.
            file_content = cast(
                ConfigNode, OmegaConf.to_container(OmegaConf.create(file_content), resolve=True)
            )
        accepted = {TARGET_KEY, *_TARGET_INDEPENDENT_KEYS, *get_parameter_names(target)}
        return {
            key: value
            for key, value in node.items()
            if key in accepted or (key, value) not in file_content.items()
        }

    def resolve_component(
        self, group: str, node: ConfigNode, default: ConfigNode | None = None
    ) -> ConfigNode:
        """Return the settings of a component, such as a head, with `name` and `_target_` set.

        Args:
            group: The component's Hydra config group, such as `head`.
            node: The group's settings, as Hydra composed them.
            default: The settings to use if no component is selected. The non-null values in `node`
                override them.
        """
        if default is not None and not self.is_selected(group, node):
            unset = {key: None for key in node.keys() - default.keys() if node[key] is None}
            return default | drop_null_values(drop_hydra_keys(node)) | unset
        node, choice = self.drop_stale_options(group, node), self.choices.get(group)
        files = self.catalog.list_files(group)
        if TARGET_KEY not in node and node.get("name") in files:
            node[TARGET_KEY] = self.catalog.read_config(group, node["name"]).get(TARGET_KEY)
        require(
            TARGET_KEY in node,
            f"{group}={choice or node.get('name')} needs a {TARGET_KEY}, the import path of the "
            "class to build. Add that key to its YAML file.",
        )
        target, explicit_name = node[TARGET_KEY], node.pop("name", None)
        matches = (
            name
            for name in (explicit_name, choice)
            if name in files and self.catalog.read_config(group, name).get(TARGET_KEY) == target
        )
        name = next(matches, None) or self.catalog.find_name_by_target(group, target) or target
        require(
            explicit_name in (None, name),
            f"{group}.name must be '{name}' for {TARGET_KEY}={target}, not '{explicit_name}'. "
            f"Remove {group}.name, which is derived from the YAML file's name.",
        )
        return {"name": name} | node

    def resolve_name(self, group: str, node: ConfigNode) -> str | None:
        """Return the name for a config group that has no `_target_`, such as `dataset`.

        It is `node["name"]`, unless that is unset or only inherited from another YAML file. Then it
        is the name of the file selected for `group`, or None if no file is selected.
        """
        choice, files = self.choices.get(group), self.catalog.list_files(group)
        if choice not in files or "name" in read_yaml(files[choice]):
            return node.get("name") or choice
        is_inherited = node.get("name") == self.catalog.read_config(group, choice).get("name")
        return choice if is_inherited else node["name"]

    def find_inapplicable_options(self, group: str, others: Collection[str]) -> set[str]:
        """Return the option names that only the unselected YAML files of a swept `group` accept.

        `others` names the swept files. With `activation=relu` selected and `ab_relu` in `others`,
        the result includes `alpha`.
        """
        other_options = set().union(*(self._list_options(group, name) for name in others))
        return other_options - self._list_options(group, self.choices.get(group))

    def _list_options(self, group: str, name: str | None) -> set[str]:
        content = self.read_if_exists(group, name)
        if group == "dataset":  # Its other keys apply to every data set.
            return content.keys() & {"synthetic"}
        if target := content.get(TARGET_KEY):
            return {*content, "sites", "weights", *get_parameter_names(target)}
        return set(content)


def get_parameter_names(target: str) -> list[str]:
    """Return the parameter names of the class or function at the import path `target`."""
    return list(get_signature(import_target(target)).parameters)


def merge_nodes(*nodes: ConfigNode) -> ConfigNode:
    """Return the recursive merge of `nodes`, in which later ones take precedence."""
    merged: ConfigNode = {}
    for key, value in (item for node in nodes for item in node.items()):
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_nodes(merged[key], value) if is_nested else value
    return merged


def select_changed_settings(node: ConfigNode, defaults: ConfigNode) -> ConfigNode:
    """Return the part of `node`, at any depth, that is missing from `defaults` or differs."""
    return {
        key: select_changed_settings(value, defaults[key])
        if isinstance(value, dict) and isinstance(defaults.get(key), dict)
        else value
        for key, value in node.items()
        if (key, value) not in defaults.items()
    }


def drop_null_values(node: ConfigNode) -> ConfigNode:
    """Return `node` without the keys whose value is None."""
    return {key: value for key, value in node.items() if value is not None}
