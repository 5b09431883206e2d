"""Identifies each method across data sets and commands, and names it.

A `Variant` is a method on one data set. The variants of one model, with all its seeds, form one
`ComparedMethod`, which is a row of the main table.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.selectors import matches_method
from faceprobe.reporting.settings import (
    Settings,
    describe_settings,
    find_implied_keys,
    format_setting_value,
    select_varying_settings,
)
from faceprobe.reporting.studies import Study
from faceprobe.reporting.variants import Variant
from faceprobe.runs.methods import CHECKPOINT_KEY_PREFIX

# The settings that define a model and its descriptor, and so do not depend on the data set.
_MODEL_KEY_PREFIXES = ("backbone.", "activation.", "illumination.", "checkpoint", "method")
_BACKBONE_KEY = "backbone.name"
_TRAINING_CROP_PREFIX = f"{CHECKPOINT_KEY_PREFIX}crop."


@dataclass(frozen=True, eq=False)
class ComparedMethod:
    """One method, with its scores on every data set.

    Attributes:
        settings: The settings that distinguish it from the other methods, and form its `label`.
        variants: Its scores in each study that has any.
    """

    settings: Settings
    variants: dict[Study, Variant]

    @property
    def label(self) -> str:
        """The method's name before `DisplayNames` is applied, such as `iresnet, arcface`."""
        return describe_settings(self.settings)

    def matches(self, selector: str, display_names: DisplayNames) -> bool:
        """Return whether `selector` is the method's name, or lists only terms of its label."""
        return matches_method(selector, self.label, self.settings, display_names)


def group_methods(studies: list[Study]) -> list[ComparedMethod]:
    """Return the methods that the scoring jobs in `studies` evaluated, oldest first.

    Only the newest `job.json` format among them counts, because formats differ in their settings.
    """
    versions = {
        study: study.variants[0].jobs[0].record.format_version
        for study in studies
        if not study.has_epochs
    }
    newest_version = max(versions.values(), default=None)
    entries = [
        (study, variant, settings)
        for study, version in versions.items()
        if version == newest_version
        for variant, settings in _iter_method_settings(study)
    ]
    entries.sort(key=lambda entry: entry[1].jobs[0].record.provenance["started"])
    groups: dict[frozenset[tuple[str, str]], tuple[Settings, dict[Study, Variant]]] = {}
    for study, variant, settings in entries:
        groups.setdefault(frozenset(settings.items()), (settings, {}))[1][study] = variant
    all_settings = [settings for settings, _ in groups.values()]
    all_variants = [variants for _, variants in groups.values()]
    derived_keys = [next(iter(variants.values())).derived_keys for variants in all_variants]
    labels = _select_label_settings(all_settings, derived_keys)
    return list(map(ComparedMethod, labels, all_variants, strict=True))


def find_named_methods(
    methods: list[ComparedMethod], display_names: DisplayNames
) -> dict[str, ComparedMethod]:
    """Return the method that each key of the user's `display_names` names as a whole.

    A key does so if it matches only that method, and no other such key has as many terms. Any other
    key renames a term of the labels.
    """
    keys_by_method = defaultdict(list)
    for key in display_names.overrides:
        matches = [method for method in methods if method.matches(key, DisplayNames())]
        if len(matches) == 1:
            keys_by_method[matches[0]].append(key)
    named = {}
    for method, keys in keys_by_method.items():
        max_comma_count = max(key.count(",") for key in keys)
        longest_keys = [key for key in keys if key.count(",") == max_comma_count]
        if len(longest_keys) == 1:
            named[longest_keys[0]] = method
    return named


def assign_method_names(methods: list[ComparedMethod], display_names: DisplayNames) -> DisplayNames:
    """Return `display_names`, extended so that a method has one name in all tables and figures.

    Its label on a single data set gets that name too, unless another method has the same label.
    """
    named = find_named_methods(methods, display_names)
    names = {method.label: display_names.overrides[key] for key, method in named.items()}
    names_by_label = defaultdict(set)
    for method in methods:
        name = names.get(method.label) or display_names(method.label)
        for label in (method.label, *(variant.label for variant in method.variants.values())):
            names_by_label[label].add(name)
    shared = {
        label: min(items)
        for label, items in names_by_label.items()
        if len(items) == 1 and label not in display_names.overrides
    }
    return replace(display_names, method_names=shared | names)


def _iter_method_settings(study: Study) -> Iterator[tuple[Variant, Settings]]:
    """Yield each variant of `study` with the settings that identify its method on any data set.

    They are its model's settings, and those others that the user varied on this data set. A default
    that follows the data set, such as the crop, is not among them.
    """
    model_settings = {variant: _select_model_settings(variant) for variant in study.variants}
    values = defaultdict(set)
    for variant, settings in model_settings.items():
        model = frozenset(settings.items())
        for key, value in variant.varying_settings.items():
            values[model, key].add(value)
    varied_keys = {key for (_, key), key_values in values.items() if len(key_values) > 1}
    for variant, settings in model_settings.items():
        record = variant.jobs[0].record
        keys = varied_keys | (record.settings.keys() - set(record.facts.get("derived", ())))
        varied = {key: value for key, value in variant.varying_settings.items() if key in keys}
        yield variant, settings | varied


def _select_model_settings(variant: Variant) -> Settings:
    settings = variant.resolved_settings
    selected = {key: settings[key] for key in settings if key.startswith(_MODEL_KEY_PREFIXES)}
    if variant.jobs[0].record.inputs.get("model") is None:  # It scores pixels.
        return {
            key: selected[key] for key in selected if key.startswith(("method", "illumination"))
        }
    # `resolved_settings` omits the training crop on the data sets that are cropped alike.
    training = variant.jobs[0].record.facts.get("training") or {"settings": {}}
    return selected | {
        CHECKPOINT_KEY_PREFIX + key: format_setting_value(value)
        for key, value in training["settings"].items()
        if key.startswith("crop.")
    }


def _select_label_settings(
    all_settings: list[Settings], derived_keys: list[set[str]]
) -> list[Settings]:
    """Return few settings of each method in `all_settings`, such that no two labels are equal.

    `derived_keys` has, for each method, the keys that the user did not set.
    """
    labels = select_varying_settings(all_settings)
    explicit_keys = {
        key
        for settings, derived in zip(labels, derived_keys, strict=True)
        for key in settings.keys() - derived
        if key != "method.version" and not key.startswith(_TRAINING_CROP_PREFIX)
    }
    default_keys = {key for settings in labels for key in settings} - explicit_keys
    # "last checkpoint" says more than a default does, so it is the last to be omitted.
    for optional_keys in (default_keys - {_BACKBONE_KEY}, {"checkpoint"}):
        implied_keys = find_implied_keys(labels, optional_keys)
        labels = [_omit_keys(settings, implied_keys) for settings in labels]
    shortened = list(map(_shorten_label, labels, all_settings, derived_keys, strict=True))
    if len(set(map(describe_settings, shortened))) == len(labels):
        labels = shortened
    if all(labels):
        return labels
    has_model = all(_BACKBONE_KEY in settings for settings in all_settings)
    key = _BACKBONE_KEY if has_model else "method"
    return [{key: full[key]} | label for full, label in zip(all_settings, labels, strict=True)]


def _shorten_label(label: Settings, settings: Settings, derived_keys: set[str]) -> Settings:
    """Omit from `label` what its method does not set, and a published model's own defaults."""
    omitted_keys = {key for key in label if key not in settings}
    if settings.get("checkpoint") == "none":
        omitted_keys |= derived_keys - {_BACKBONE_KEY} | {"checkpoint"}
    return _omit_keys(label, omitted_keys)


def _omit_keys(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
