"""Finds the config settings that differ among compared methods, and formats them as labels."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from faceprobe.runs.methods import CHECKPOINT_KEY_PREFIX
from faceprobe.runs.results import ROW_SETTINGS

type Settings = dict[str, str]  # Formatted values by dotted key.

UNSET_VALUE = "default"
# The groups whose component is not selected by `GROUP.name`.
_COMPONENT_KEYS = {"method": "method", "sigma": "spread", "illumination": "illumination.method"}


def format_setting_value(value: Any) -> str:
    """Return `value` as a string. None becomes `none`, and a float keeps 10 significant digits."""
    if isinstance(value, float):
        return f"{value:.10g}"
    return "none" if value is None else str(value)


def select_varying_settings(all_settings: list[Settings]) -> list[Settings]:
    """Return a copy of each dict in `all_settings` with only the keys whose values vary among them.

    If a dict lacks an option that another dict sets for the same component (such as the same head),
    the option gets the value `default`.
    """
    filled = _fill_missing_keys(all_settings)
    varying_keys = _find_varying_keys(filled)
    return [{key: settings[key] for key in varying_keys if key in settings} for settings in filled]


def find_implied_keys(variants: list[Settings], derived_keys: Collection[str]) -> frozenset[str]:
    """Return the setting keys that method labels can omit while all labels remain unique.

    Args:
        variants: The settings of each method to be labeled.
        derived_keys: The keys that may be omitted, because the user did not set them explicitly.
    """
    keys = dict.fromkeys(key for settings in variants for key in settings if key in derived_keys)
    implied_keys: set[str] = set()
    # Component names are the most informative keys, so they are the last to be omitted.
    for candidate in sorted(keys, key=lambda key: key.endswith(".name")):
        omitted_keys = implied_keys | {candidate}
        labels = {
            tuple((key, value) for key, value in settings.items() if key not in omitted_keys)
            for settings in variants
        }
        if len(labels) == len(variants):
            implied_keys.add(candidate)
    return frozenset(implied_keys)


def get_component_key(key: str) -> str:
    """Return the key that selects the component which the setting `key` configures.

    For example, `head.margin` configures the head, so the result is `head.name`.
    """
    if key.startswith(CHECKPOINT_KEY_PREFIX):
        return CHECKPOINT_KEY_PREFIX + get_component_key(key.removeprefix(CHECKPOINT_KEY_PREFIX))
    group = key.partition(".")[0]
    return _COMPONENT_KEYS.get(group, f"{group}.name")


def is_covered_by_keys(key: str, keys: Collection[str]) -> bool:
    """Return whether `keys` contains the setting `key`, or the key that selects its component.

    For example, `head.margin` is covered if `keys` contains `head.margin` or `head.name`.
    """
    return key in keys or get_component_key(key) in keys


def get_short_key(key: str) -> str:
    """Return the command-line form of `key`: `head` for `head.name`."""
    return key.removesuffix(".name").removesuffix(".method")


def describe_settings(settings: Settings) -> str:
    """Format `settings` as a comma-separated label, such as `ab_relu, optimizer.lr=0.01`.

    A setting that selects a component, such as `activation.name`, is shown as its value alone.
    """
    return ", ".join(_describe_setting(key, value) for key, value in settings.items())


def is_component_key(key: str) -> bool:
    """Return whether `key` selects a component by name, as `head.name` and `distance` do."""
    return key in ("method", "distance", "spread") or key.endswith((".name", ".method"))


def _describe_setting(key: str, value: str) -> str:
    if is_component_key(key) and value not in ("none", "auto", UNSET_VALUE):
        return value
    return f"{get_short_key(key)}={value}"


def _get_component_name(key: str, settings: Settings) -> str | None:
    """Return the name of the component that the option `key` configures, or None if there is none.

    For example, for `head.margin` this is `settings["head.name"]`, such as `arcface`.
    """
    component_key = "method" if key in ROW_SETTINGS and key != "sigma" else get_component_key(key)
    name = None if component_key == key else settings.get(component_key)
    if key.startswith(CHECKPOINT_KEY_PREFIX) and settings.get("checkpoint", "none") != "none":
        return f"{CHECKPOINT_KEY_PREFIX}{name}"
    return name


def _fill_missing_keys(all_settings: list[Settings]) -> list[Settings]:
    """Return copies of the dicts in `all_settings`, with missing options set to `default`.

    An option, such as `head.margin`, is missing from a dict if another dict sets it and both dicts
    select the same component (here, the same `head.name`).
    """
    options = dict.fromkeys(
        (key, _get_component_name(key, settings)) for settings in all_settings for key in settings
    )

    def fill_settings(settings: Settings) -> Settings:
        return settings | {
            key: UNSET_VALUE
            for key, component in options
            if key not in settings and component == _get_component_name(key, settings)
        }

    return list(map(fill_settings, all_settings))


def _find_varying_keys(all_settings: list[Settings]) -> list[str]:
    """Return the keys that have more than one value among the dicts in `all_settings`.

    An option of a component counts only if it varies among dicts that select the same component.
    For example, `head.margin` must vary among dicts with the same `head.name`.
    """
    values_by_option = defaultdict(set)
    for settings in all_settings:
        for key, value in settings.items():
            is_global = key in ROW_SETTINGS and key != "distance"
            component = None if is_global else _get_component_name(key, settings)
            values_by_option[key, component].add(value)
    keys = (key for (key, _), values in values_by_option.items() if len(values) > 1)
    return list(dict.fromkeys(keys))
