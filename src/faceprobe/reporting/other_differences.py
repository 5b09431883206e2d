"""Finds the settings in which two compared methods differ, besides those that name them."""

from faceprobe.reporting.comparison_pairs import ComparisonPair
from faceprobe.reporting.settings import UNSET_VALUE, Settings, get_component_key, get_short_key
from faceprobe.reporting.variants import Variant
from faceprobe.runs.methods import CHECKPOINT_KEY_PREFIX

type OtherDifferences = dict[str, tuple[str | None, str | None]]

# Besides `name`, these keys identify a component instead of configuring it.
_COMPONENT_IDENTIFIER_KEYS = ("_target_", "code", "sha256", "version", "images")
# Unlike a backbone's other options, these are choices of how it is trained.
_BACKBONE_TRAINING_KEYS = ("backbone.freeze_until", "backbone.batch_norm")


def find_other_differences(pair: ComparisonPair) -> OtherDifferences:
    """Return the settings that differ between the two methods and are not in their labels.

    Each key maps to (challenger value, baseline value), with None where a method lacks the key.
    A setting that only follows from another difference is omitted.
    """
    baseline, challenger = _resolve_settings(*pair), _resolve_settings(*reversed(pair))
    keys = pair.differing_keys
    label_terms = {
        term for variant in pair for term in variant.describe_selected_settings(keys).split(", ")
    }
    differences = {
        key: (challenger.get(key), baseline.get(key))
        for key in challenger | baseline
        if challenger.get(key) != baseline.get(key)
    }
    return {
        key: values
        for key, values in differences.items()
        if not (
            key in keys
            or any(f"{key}={value}" in label_terms for value in values)
            or ("checkpoint" in keys and key.startswith(CHECKPOINT_KEY_PREFIX) and None in values)
            or set(values) <= {None, "none", "[]", UNSET_VALUE}
            or _is_redundant_difference(key, differences, keys)
        )
    }


def describe_other_differences(differences: OtherDifferences) -> str:
    """List, as text, the settings that differ between two methods but are not in their labels.

    An example is `optimizer.lr 0.01 against 0.1, head.margin=0.5`. Settings that both methods have
    come first, with the baseline's value last. The result is "" if there are no such settings.
    """

    def describe_setting(key: str, challenger: str | None, baseline: str | None) -> str:
        if challenger is None or baseline is None:
            return f"{get_short_key(key)}={challenger or baseline}"
        return f"{get_short_key(key)} {challenger} against {baseline}"

    items = sorted(differences.items(), key=lambda item: None in item[1])
    return ", ".join(describe_setting(key, *values) for key, values in items)


def _resolve_settings(variant: Variant, other: Variant) -> Settings:
    """Return the settings of `variant`, with the defaults that are known for `other` too."""
    known_keys = other.default_settings.keys() | other.resolved_settings.keys()
    defaults = {key: value for key, value in variant.default_settings.items() if key in known_keys}
    return defaults | variant.resolved_settings


def _is_redundant_difference(key: str, differences: OtherDifferences, label_keys: set[str]) -> bool:
    """Return whether the difference in `key` adds nothing to another one of `differences`."""
    group, _, option = key.rpartition(".")
    if option == "head_lr":
        return differences[key] == differences.get(f"{group}.lr")
    if option == "sha256":  # The weights change with their shape, or with the code that makes them.
        return any(other != key and other.startswith(f"{group}.") for other in differences)
    component_key = get_component_key(key)
    if key == component_key:
        return False
    unprefixed_key = key.removeprefix(CHECKPOINT_KEY_PREFIX)
    is_architecture = unprefixed_key.startswith(("backbone.", "activation.sites"))
    if is_architecture and key.removesuffix(unprefixed_key) + "backbone.name" in differences:
        return unprefixed_key not in _BACKBONE_TRAINING_KEYS
    # The options of the compared components are stated. Of any other, its name is enough.
    is_incidental_option = None in differences[key] and component_key not in label_keys
    if unprefixed_key == "activation.sites":  # `activation=native` has no sites.
        is_incidental_option |= "[]" in differences[key]
    is_minor = option in _COMPONENT_IDENTIFIER_KEYS or is_incidental_option
    return component_key in differences and is_minor
