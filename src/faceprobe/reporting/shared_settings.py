"""Builds the caption sentences and the table that list the settings common to a command's runs."""

import re
from collections import defaultdict
from collections.abc import Iterator

from faceprobe.formatting import format_count
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.settings import Settings, get_short_key
from faceprobe.reporting.studies import Study, group_by_result_spec
from faceprobe.reporting.tables import Table
from faceprobe.runs.methods import CHECKPOINT_KEY_PREFIX

# The settings that a paper would state, in that order. A key that the runs lack is looked up in
# the training settings of their checkpoint.
_PHRASE_TEMPLATES = {
    "backbone.name": "{}",
    f"{CHECKPOINT_KEY_PREFIX}dataset.name": "trained on {}",
    "backbone.freeze_until": "frozen up to {}",
    "activation.name": "activation {}",
    "head.name": "head {}",
    "optimizer.name": "{}",
    "optimizer.lr": "learning rate {}",
    "scheduler.name": "{} schedule",
    "batch_size": "batch size {}",
    "epochs": "{}",
    "augment.name": "augmentation {}",
    "split.folds": "{}-fold cross-validation",
    "distance": "{} distance",
}
_EARLY_STOPPING_KEY_PATTERN = re.compile(r"trainer\.max_(steps|time)$|callbacks\.(?!name$)")
_ACTIVATION_OPTION_PATTERN = re.compile(r"activation\.(?!(name|_target_|sites|code)$)")
_OMITTED_VALUES = ("none", "native", "constant")


def describe_shared_settings(studies: list[Study], display_names: DisplayNames) -> str:
    """Return a caption sentence with the main settings that are equal in all runs of `studies`.

    An example is "All runs: VGGFace, learning rate 0.01, 20 epochs." The result is "" if the runs
    share none of the settings in `_PHRASE_TEMPLATES`.
    """
    all_settings = _list_variant_settings(studies)
    shared = _find_shared_settings(all_settings)
    if studies[0].has_epochs:
        shared.pop("distance", None)  # In training, it affects only the retrieval metrics.
    if studies[0].variants[0].jobs[0].record.inputs.get("model") is None:
        shared = {key: shared[key] for key in shared if key.startswith(("split.", "distance"))}
    run_keys = {key for settings in all_settings for key in settings}
    checkpoint_values = {
        key: shared.get(CHECKPOINT_KEY_PREFIX + key)
        for key in _PHRASE_TEMPLATES.keys() - run_keys - {"split.folds"}
    }
    values = {key: shared.get(key, checkpoint_values.get(key)) for key in _PHRASE_TEMPLATES}
    if values["epochs"] == "-1":
        del values["epochs"]
    elif values["epochs"]:
        may_stop_early = any(map(_EARLY_STOPPING_KEY_PATTERN.search, run_keys))
        epoch_count = format_count(int(values["epochs"]), "epoch")
        values["epochs"] = "at most " * may_stop_early + epoch_count
    phrases = [
        _PHRASE_TEMPLATES[key].format(display_names(value))
        for key, value in values.items()
        if value and value not in _OMITTED_VALUES
    ]
    return f"All runs: {', '.join(phrases)}." if phrases else ""


def describe_activations(studies: list[Study], display_names: DisplayNames) -> Iterator[str]:
    """Yield a caption sentence for each activation function, such as "AB-ReLU has alpha 1."

    The sentence lists the options that are equal in all runs that use the activation. An activation
    without such options is skipped.
    """
    settings_by_activation = defaultdict(list)
    for settings in _list_variant_settings(studies):
        settings_by_activation[settings.get("activation.name")].append(settings)
    for activation, all_settings in settings_by_activation.items():
        options = [
            f"{key.removeprefix('activation.')} {value}"
            for key, value in _find_shared_settings(all_settings).items()
            if _ACTIVATION_OPTION_PATTERN.match(key)
        ]
        if activation and options:
            yield f"{display_names(activation)} has {', '.join(options)}."


def build_shared_settings_table(studies: list[Study]) -> Table:
    """Return a table of the non-empty settings that are equal in all runs of a command."""
    rows = [
        {"command": group[0].result_spec.name, "setting": get_short_key(key), "value": value}
        for group in group_by_result_spec(studies)
        for key, value in _find_shared_settings(_list_variant_settings(group)).items()
        if value not in ("none", "[]", "")
    ]
    return Table("settings", "The settings that all the runs of a command share.", rows)


def _list_variant_settings(studies: list[Study]) -> list[Settings]:
    return [variant.resolved_settings for study in studies for variant in study.variants]


def _find_shared_settings(all_settings: list[Settings]) -> Settings:
    first, *others = all_settings
    return {
        key: value
        for key, value in first.items()
        if all(other.get(key) == value for other in others)
    }
