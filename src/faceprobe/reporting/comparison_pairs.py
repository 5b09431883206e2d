"""Selects which (baseline, challenger) pairs of method configurations a report compares."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from faceprobe.reporting.settings import get_component_key, get_short_key, is_component_key
from faceprobe.reporting.variants import Variant
from faceprobe.runs.methods import CHECKPOINT_KEY_PREFIX

# These settings are plotted on an x axis, and by default their values are not compared.
CURVE_AXES = ("dimensions", "dct_fraction", "training_images")
_RATE_KEYS = ("optimizer.lr", "optimizer.head_lr")
_DEFAULT_BASELINES = (
    *("relu", "native", "softmax", "none", "35R", "pca_nn", "variance", "chi_square"),
    *("constant", "sgdm", "default"),
)


class ComparisonPair(NamedTuple):
    """Two method configurations that were scored on the same data set and are to be compared.

    Score differences are reported as the `challenger`'s score minus the `baseline`'s score.
    """

    baseline: Variant
    challenger: Variant

    @property
    def differing_keys(self) -> set[str]:
        """The keys of the settings whose values differ between the baseline and the challenger.

        Differences that only follow from another difference are omitted. For example, if
        `head.name` differs, options of the head such as `head.margin` are not included.
        """
        first, second = (variant.varying_settings for variant in self)
        keys = {key for key in first.keys() & second.keys() if first[key] != second[key]}
        keys = {get_component_key(key) if get_component_key(key) in keys else key for key in keys}
        first_derived, second_derived = (variant.derived_keys for variant in self)
        if "checkpoint" in keys:
            # A checkpoint determines the backbone, the activation and the crop.
            return (keys - first_derived - second_derived) | {"checkpoint"}
        return (keys - (first_derived & second_derived)) or keys

    @property
    def includes_published_model(self) -> bool:
        """Whether a method loads no checkpoint, although others on its data set do."""
        return any(variant.varying_settings.get("checkpoint") == "none" for variant in self)

    @property
    def differs_only_in_training(self) -> bool:
        """Whether both methods load a checkpoint, and differ only in settings of those models.

        Evaluation settings, such as the distance function, must be equal.
        """
        are_checkpoints = all(
            variant.resolved_settings.get("checkpoint", "none") != "none" for variant in self
        )
        prefixes = "checkpoint", "activation.", "backbone."
        return are_checkpoints and all(key.startswith(prefixes) for key in self.differing_keys)

    @property
    def is_untuned(self) -> bool:
        """Whether the methods differ in more than their rate, and were trained without tuning it.

        A checkpoint counts as untuned only if it was trained at the default rate.
        """
        if all(key.endswith(_RATE_KEYS) or key == "checkpoint" for key in self.differing_keys):
            return False
        rate_key = f"{CHECKPOINT_KEY_PREFIX}optimizer.lr"
        has_default_rate = any(
            rate_key in variant.derived_keys and not variant.has_tuned_checkpoint
            for variant in self
        )
        is_training = self.baseline.jobs[0].has_epochs
        return is_training or (self.differs_only_in_training and has_default_rate)


def select_leading_pairs(pairs: list[ComparisonPair]) -> list[ComparisonPair]:
    """Return the `pairs` that answer the likeliest question of a grid of several settings.

    These are the pairs that differ in a component that the user wrote; or else those that differ in
    any component, such as the head, as opposed to a number, such as the rate; or else all.
    """
    component_keys = {pair: set(filter(is_component_key, pair.differing_keys)) for pair in pairs}
    with_user_code = [
        pair
        for pair, keys in component_keys.items()
        if any(
            f"{get_short_key(key)}.code" in variant.resolved_settings
            for key in keys
            for variant in pair
        )
    ]
    return with_user_code or [pair for pair in pairs if component_keys[pair]] or pairs


def select_default_pairs(variants: list[Variant]) -> list[ComparisonPair]:
    """Return the (baseline, challenger) pairs to compare when the user specifies no baseline.

    Two method configurations in `variants` are paired if they differ in exactly one setting, and
    one of them has that setting's baseline value (such as `relu` for the activation). A checkpoint
    that is in no such pair is paired with the checkpoint that differs from it in the fewest
    settings.
    """
    candidates = [
        pair
        for pair in map(ComparisonPair._make, combinations(variants, 2))
        if (keys := pair.differing_keys) and keys.isdisjoint(CURVE_AXES)
    ]
    selected = list(_iter_single_setting_pairs(candidates))
    for variant in variants:
        fallbacks = [
            pair for pair in candidates if variant in pair and pair.differs_only_in_training
        ]
        if fallbacks and not any(variant in pair for pair in selected):
            selected.append(min(fallbacks, key=lambda pair: len(pair.differing_keys)))
    return selected


def iter_baseline_pairs(
    baselines: list[Variant], variants: list[Variant]
) -> Iterator[ComparisonPair]:
    """Yield a (baseline, challenger) pair for each method in `variants` that is not a baseline.

    Each method is paired with the item of `baselines` that differs from it in the fewest settings.
    If several baselines tie, one pair is yielded for each of them.
    """
    for variant in (variant for variant in variants if variant not in baselines):
        pairs = [ComparisonPair(baseline, variant) for baseline in baselines]
        min_key_count = min(len(pair.differing_keys) for pair in pairs)
        yield from (pair for pair in pairs if len(pair.differing_keys) == min_key_count)


def _iter_single_setting_pairs(pairs: list[ComparisonPair]) -> Iterator[ComparisonPair]:
    """Yield the `pairs` that differ in exactly one setting, ordered as (baseline, challenger).

    The baseline value of a setting is the first of `_DEFAULT_BASELINES` that occurs for it, or else
    its first value in `pairs`. A pair in which neither method has that value is skipped.
    """
    pairs_by_key = defaultdict(list)
    for pair in pairs:
        if len(keys := pair.differing_keys) == 1:
            pairs_by_key[min(keys)].append(pair)
    for key, key_pairs in pairs_by_key.items():
        values = [variant.varying_settings[key] for pair in key_pairs for variant in pair]
        baseline_value = next((value for value in _DEFAULT_BASELINES if value in values), values[0])
        for first, second in key_pairs:
            if first.varying_settings[key] == baseline_value:
                yield ComparisonPair(first, second)
            elif second.varying_settings[key] == baseline_value:
                yield ComparisonPair(second, first)
