"""Finds the settings that a user changed although the job would not read them.

Each schema declares which settings its job does not use, in `RunConfig.iter_unused_settings`.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from faceprobe.config.nodes import ConfigGroups, ConfigNode, merge_nodes
from faceprobe.storage.catalog import is_built_in

_MISSING = object()


class UnusedSetting(NamedTuple):
    """A setting that has no effect on one job.

    Attributes:
        key: The dotted key. A config group's name covers its selected file and all its options.
        reason: A clause that completes "It has no effect, because ...".
        causes: The top-level settings for which another value could give it an effect.
    """

    key: str
    reason: str
    causes: Collection[str] = ()


def declare_unused(
    keys: Collection[str], reason: str, causes: Collection[str] = ()
) -> Iterator[UnusedSetting]:
    """Yield an `UnusedSetting` for each of `keys`, with the same `reason` and `causes`."""
    return (UnusedSetting(key, reason, causes) for key in keys)


def get_setting(config: ConfigNode, key: str, default: Any = None) -> Any:
    """Return the value at the dotted `key` in the nested `config`, or `default` if it has none."""
    value: Any = config
    for name in key.split("."):
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value


def reset_to_defaults(
    command: str, config: ConfigNode, groups: ConfigGroups, keys: Collection[str]
) -> tuple[ConfigGroups, list[str]]:
    """Give each of `keys` its default value in `config`, in place.

    The values in the selected YAML files count as defaults. So do those of a built-in recipe, so
    that a part of a recipe can be run.

    Args:
        command: The command whose YAML file has the defaults.
        config: The composed settings, with interpolations unresolved.
        groups: The YAML file selected for each config group.
        keys: Dotted keys, or the names of config groups.

    Returns:
        `groups` with the default file for each group in `keys`, and the keys whose value changed.
    """
    primary = groups.catalog.read_config("", command)
    default_choices = merge_nodes(*(item for item in primary["defaults"] if isinstance(item, dict)))
    # `hydra.compose` records no choices, unless it is asked to.
    names = {key: get_setting(config, f"{key}.name", name) for key, name in default_choices.items()}
    names |= dict.fromkeys(groups.list_choices)  # A union takes no value from the default file.
    reset_choices = {group: default_choices[group] for group in default_choices.keys() & keys}
    defaults = _read_defaults(primary, groups, names | {**groups.choices} | reset_choices)
    changed_keys = []
    for key in keys:
        default = get_setting(defaults, key, _MISSING)
        if get_setting(config, key, default) != default:
            changed_keys.append(key)
            parent_key, _, name = key.rpartition(".")
            parent = get_setting(config, parent_key) if parent_key else config
            if default is _MISSING:
                del parent[name]
            else:
                parent[name] = default
    return replace(groups, choices={**groups.choices} | reset_choices), changed_keys


def _read_defaults(
    primary: ConfigNode, groups: ConfigGroups, choices: Mapping[str, str | None]
) -> ConfigNode:
    """Return the command's config `primary`, merged with its shared files and with `choices`."""
    paths = (item for item in primary["defaults"] if isinstance(item, str) and "/" in item)
    nodes = [*(groups.catalog.read_config(*path.split("/")) for path in paths), primary]
    for group in groups.catalog.list_groups(primary["command"]):
        content = groups.read_if_exists(group, choices[group])
        if group != "experiment":
            nodes.append({group: content})
        elif content and is_built_in(group, str(choices[group])):
            nodes.append(content)
    return merge_nodes(*nodes)
