"""Stores the settings that a report was given, and applies them to later reports."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from faceprobe.errors import UserError, require
from faceprobe.reporting.compared_methods import ComparedMethod, assign_method_names
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.comparisons import validate_comparison
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.main_table import build_main_table
from faceprobe.reporting.studies import Study
from faceprobe.storage.atomic import write_text
from faceprobe.storage.catalog import read_yaml

_DISPLAY_NAMES_FILENAME, _SETTINGS_FILENAME = "display_names.yaml", "report_settings.yaml"
# The attribute of `ComparisonConfig` for each setting.
_ATTRIBUTES = {
    "baseline": "baseline",
    "metric": "metric_names",
    "columns": "columns",
    "rows": "rows",
}


def apply_stored_settings(
    requested: ComparisonConfig,
    directories: Sequence[Path],
    studies: list[Study],
    methods: list[ComparedMethod],
    strict: bool,
) -> tuple[ComparisonConfig, list[str]]:
    """Complete `requested` with stored settings, and store those of its own that are valid.

    Args:
        requested: The settings that this report was given.
        directories: The report's directory, in which they are stored, and then those of any runs
            that it combines. The first that has a setting takes precedence.
        studies: The results that the settings must match.
        methods: The methods in `studies`.
        strict: Whether a requested setting that matches nothing raises `UserError`. Otherwise it is
            ignored with a note, as a stored one always is.

    Returns:
        The settings to use, and notes on those that were stored or are ignored.
    """
    names = _read_merged(directories, _DISPLAY_NAMES_FILENAME) | dict(
        requested.display_names.overrides
    )
    display_names = DisplayNames({key: str(name) for key, name in names.items()})
    config = ComparisonConfig(display_names=assign_method_names(methods, display_names))
    stored = _read_merged(directories, _SETTINGS_FILENAME)
    updates: dict[str, Any] = dict.fromkeys(stored.keys() & requested.cleared_keys)
    stored |= updates
    notes, reused = [], []
    for key, attribute in _ATTRIBUTES.items():
        requested_value = getattr(requested, attribute)
        if not (items := _to_strings(requested_value or stored.get(key))):
            continue
        value: Any = ",".join(items) if key == "baseline" else items
        candidate = replace(config, **{attribute: value})
        if error := _find_error(candidate, key, studies, methods):
            require(not (requested_value and strict), error)
            notes.append(f"{error} The default is shown; run `faceprobe report` to change it.")
            continue
        config = candidate
        if requested_value:
            updates[key] = value
        else:
            reused.append(f"{key}={','.join(items)}")
    if reused:
        notes.append(
            f"Kept from an earlier report: {' '.join(reused)}. To reset a setting, give it as "
            "null to `faceprobe report`."
        )
    _update_file(directories[0] / _DISPLAY_NAMES_FILENAME, dict(requested.display_names.overrides))
    _update_file(directories[0] / _SETTINGS_FILENAME, updates)
    return config, notes


def _find_error(
    config: ComparisonConfig, key: str, studies: list[Study], methods: list[ComparedMethod]
) -> str | None:
    """Return why the setting `key` of `config` matches nothing, or None if it is valid."""
    if key in ("baseline", "metric"):
        return validate_comparison(studies, config)
    try:
        build_main_table(methods, config)
    except UserError as error:
        return str(error)
    return None


def _to_strings(value: Any) -> list[str]:
    return list(map(str, value if isinstance(value, list | tuple) else [value])) if value else []


def _read_merged(directories: Sequence[Path], filename: str) -> dict[str, Any]:
    paths = [path for directory in directories if (path := directory / filename).is_file()]
    return {key: value for path in reversed(paths) for key, value in read_yaml(path).items()}


def _update_file(path: Path, updates: dict[str, Any]) -> None:
    stored = read_yaml(path) if path.is_file() else {}
    if stored | updates != stored:
        write_text(path, yaml.safe_dump(stored | updates, allow_unicode=True))
