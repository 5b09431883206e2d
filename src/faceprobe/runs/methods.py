"""Extracts a job's "method": all its settings except the random seed and the choice of data split.

Reports treat jobs with equal methods as repetitions of one experiment. A checkpoint stores the
method that trained it, so the evaluations of checkpoints that differ only in seed are grouped too.
"""

from typing import Any, NamedTuple

from faceprobe.runs.jobs import IS_TUNED_KEY, JobRecord

CHECKPOINT_KEY_PREFIX = "checkpoint."  # Marks a setting that a checkpoint was trained with.
DEFAULTS_KEY = "defaults"  # The fact with the values that a job chose for unset settings.
_REPLICATE_KEYS = ("seed", "repeats", "split.seed", "split.fold")
_FIGURE_KEYS = ("signals",)  # They add a figure to a job, and change no score.
_SCORING_ONLY_KEYS = ("ks", "distance")
# A scoring job inherits these groups from its checkpoint.
_INHERITED_PREFIXES = ("backbone.", "activation.", "crop.", "illumination.")


class Method(NamedTuple):
    """The settings that define an experiment, without those that select its seed and data split.

    Attributes:
        settings: The setting values, by dotted config key.
        derived_keys: The keys in `settings` that the user did not set, and whose values were
            determined by other settings or by the data.
    """

    settings: dict[str, Any]
    derived_keys: set[str]


def extract_method(record: JobRecord) -> Method:
    """Return the settings of the job in `record`, without those that select its seed and split.

    If the job loaded a checkpoint, the settings that trained the checkpoint are included. Their
    keys get the prefix `checkpoint.`, except for model and preprocessing settings that the job
    inherited unchanged.
    """
    epochs = {"epochs": record.epochs} if record.epochs else {}
    all_settings = record.settings | record.facts.get("labels", {}) | epochs
    ignored_keys = _REPLICATE_KEYS + _FIGURE_KEYS
    settings = {key: value for key, value in all_settings.items() if key not in ignored_keys}
    derived_keys = set(record.facts.get("derived", ()))
    if training := record.facts.get("training"):
        settings["checkpoint"] = training["stage"]
        for key, value in training["settings"].items():
            is_inherited = key.startswith(_INHERITED_PREFIXES) and settings.get(key, ()) == value
            method_key = key if is_inherited else CHECKPOINT_KEY_PREFIX + key
            settings[method_key] = value
            if key not in training["derived"]:
                derived_keys.discard(method_key)
            elif not is_inherited:
                derived_keys.add(method_key)
    return Method(settings, derived_keys)


def describe_training(record: JobRecord) -> dict[str, Any]:
    """Return the metadata that a checkpoint stores about the training job in `record`.

    Reports use it to group checkpoints that differ only in their seed or data split.

    Returns:
        A dict with the training `settings`, the keys among them that were `derived` instead of set
        by the user, the `defaults` of unset settings, whether it `is_tuned`, the `seed` of each
        training stage, and a `split` label, which is "" if the seed alone determines the split.
    """
    settings, derived_keys = extract_method(record)
    settings = {key: value for key, value in settings.items() if key not in _SCORING_ONLY_KEYS}
    previous_stage = record.facts.get("training") or {}
    seed, split_seed, fold = (record.settings[key] for key in ("seed", "split.seed", "split.fold"))
    has_explicit_split = split_seed != seed or fold is not None
    return {
        "settings": settings | {"dataset.images": record.inputs["images"][:6]},
        "derived": sorted({*derived_keys, "dataset.images"}),
        DEFAULTS_KEY: record.facts.get(DEFAULTS_KEY, {}),
        IS_TUNED_KEY: record.is_tuned,
        "seed": f"{previous_stage.get('seed', '')}/{seed}",
        "split": f"{split_seed}/{fold}" if has_explicit_split else "",
    }
