"""Matches the text with which a user selects a method, as in `baseline=relu,optimizer.lr=0.01`."""

import re

from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.settings import Settings, format_setting_value, get_short_key
from faceprobe.runs.methods import CHECKPOINT_KEY_PREFIX

# A number that is a whole term, or that ends one such as `lr=1e-3` or `true_accepts_at_1e-4`.
_FINAL_NUMBER_PATTERN = re.compile(r"(?<![^=_@])(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$")


def matches_method(
    selector: str, label: str, settings: Settings, display_names: DisplayNames
) -> bool:
    """Return whether the user's `selector` matches a method.

    Args:
        selector: The method's name, or comma-separated setting values or `key=value` terms, such as
            `relu,optimizer.lr=0.01`. Every term must match.
        label: The method's label.
        settings: The settings that distinguish the method from others.
        display_names: Lets a term be a display name, such as `AB-ReLU` for the value `ab_relu`.
    """
    terms = {display_names(label)}
    for key, value in settings.items():
        short_key = get_short_key(key)
        spellings = key, short_key, short_key.removeprefix(CHECKPOINT_KEY_PREFIX)
        terms |= {value, display_names(value), *(f"{spelling}={value}" for spelling in spellings)}
    terms = set(map(normalize_term, terms))
    return normalize_term(selector) in terms or all(
        normalize_term(term) in terms for term in selector.split(",")
    )


def normalize_term(term: str) -> str:
    """Normalize case and number format, so that `LR=1e-3` equals `lr=0.001`."""
    text = term.strip().casefold()
    return _FINAL_NUMBER_PATTERN.sub(lambda match: format_setting_value(float(match[0])), text)
