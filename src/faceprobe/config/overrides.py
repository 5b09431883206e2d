"""Quotes and brackets the values of `key=value` overrides so that Hydra can parse them.

Without quotes, Hydra's override grammar rejects many file paths.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from glob import glob
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from faceprobe.errors import require
from faceprobe.field_traits import SchemaTraits, Trait
from faceprobe.runs.jobs import LAST_CHECKPOINT_FILENAME

# Hydra's own node is not part of any schema.
_HYDRA_TRAITS = SchemaTraits({"hydra.run.dir": Trait.TEXT, "hydra.sweep.dir": Trait.TEXT})
_SWEEP_FUNCTION_PATTERN = re.compile(r"(choice|sort|shuffle)\(.*\)")
type Overrides = Sequence[str] | Mapping[str, Any]


def to_override_strings(overrides: Overrides) -> list[str]:
    """Return `overrides` as `key=value` strings, converting a mapping's Python values."""
    require(
        not isinstance(overrides, str),
        "overrides must be a list of key=value strings or a dictionary, not the string "
        f"{overrides!r}.",
    )
    if isinstance(overrides, Mapping):
        return [f"{key}={_format_literal(value)}" for key, value in overrides.items()]
    return list(overrides)


def to_hydra_overrides(overrides: Sequence[str], traits: SchemaTraits, is_sweep: bool) -> list[str]:
    """Quote and bracket the values of `overrides` so that Hydra parses them as intended.

    Args:
        overrides: `key=value` strings, as on the command line.
        traits: Declares which of the command's settings are text, paths or lists.
        is_sweep: Whether commas separate the values of a sweep.
    """
    translated = []
    for override in overrides:
        prefixed_key, equals, value = override.partition("=")
        key = prefixed_key.lstrip("+~")
        require(
            equals or override.startswith("~"),
            f"Expected key=value, not '{override}'. Prefix each value with its setting's name, as "
            "in runs=DIR, and quote a value that contains spaces.",
        )
        if override.startswith("~"):
            translated.append(override)
        elif key in ("logger", "callbacks") and value in ("null", "none", "[]"):
            translated.append("~logger" if key == "logger" else "callbacks=[]")
        elif key == "logger" and value.startswith("["):  # Hydra would merge them into one node.
            first, *others = (name.strip() for name in value.strip("[]").split(","))
            translated += [f"logger={first}", *(f"+logger@logger.{n}={n}" for n in others)]
        else:
            # An option need not be in its YAML file. Resolving rejects one that nothing takes.
            is_option = key == prefixed_key and "." in key and not re.search("^hydra|@", key)
            key_traits = traits.get_traits(key) | _HYDRA_TRAITS.get_traits(key)
            value = _format_override_value(key, value, key_traits, is_sweep)
            translated.append(f"{'++' * is_option}{prefixed_key}={value}")
    return translated


def quote_value(text: str, *, is_literal: bool = False) -> str:
    """Return `text` as a single-quoted string for a Hydra override.

    `${...}` is escaped, which disables interpolation, if `is_literal` is true or `text` is an
    existing path.
    """
    escaped = text.replace("${", r"\${") if is_literal or _is_existing_path(text) else text
    return QuotedString(escaped, Quote.single).with_quotes()


def _format_override_value(key: str, value: str, traits: Trait, is_sweep: bool) -> str:
    if value == "null" or (len(value) > 1 and value[0] == value[-1] and value[0] in "'\""):
        return value
    if Trait.PATH | Trait.LIST in traits:
        if re.match(r"\[['\"\]]", value):
            return value
        paths = value.removeprefix("[").removesuffix("]").split(",")
        return _format_text_list([value] if _is_existing_path(value) else map(str.strip, paths))
    if Trait.TEXT | Trait.LIST in traits:
        return value if value.startswith("[") else _format_text_list(value.split(","))
    if Trait.PATH in traits and is_sweep:
        return _format_path_sweep(value, Trait.CHECKPOINT in traits)
    if traits & (Trait.PATH | Trait.TEXT):
        return quote_value(value)
    require(
        not re.fullmatch(r"\d+,0\d+", value),
        f"{key}={value} has a decimal comma. Write the number with a point: "
        f"{key}={value.replace(',', '.')}",
    )
    is_list = bool(traits & (Trait.LIST | Trait.STRICT_LIST))
    needs_brackets = is_list and "," in value and not value.startswith("[") and not is_sweep
    needs_brackets |= Trait.STRICT_LIST in traits and not re.search(r"[\[,$]", value)
    return f"[{value}]" if needs_brackets else value


def _format_text_list(items: Iterable[str]) -> str:
    return f"[{','.join(map(quote_value, items))}]"


def _format_path_sweep(value: str, is_checkpoint: bool) -> str:
    """Return the override value for a path setting in a sweep, quoted for Hydra.

    `value` is split at its commas only if every resulting path exists. If `is_checkpoint` is true,
    run directories and globs are first expanded to the checkpoints that they contain or match, and
    an item may be a backbone's name.
    """
    if _SWEEP_FUNCTION_PATTERN.fullmatch(value) and not _is_existing_path(value):
        return value
    items = [value] if _is_existing_path(value) else value.split(",")
    expanded = [_expand_checkpoint_paths(item) if is_checkpoint else [item] for item in items]
    if all(
        _is_existing_path(paths[0]) or (is_checkpoint and re.fullmatch(r"[\w.-]+", paths[0]))
        for paths in expanded
    ):
        return ",".join(quote_value(path) for paths in expanded for path in paths)
    return quote_value(value)


def _expand_checkpoint_paths(text: str) -> list[str]:
    """Return the checkpoint paths that `text`, a run directory or a glob, refers to.

    Each is a `.ckpt` file or a job directory with `last.ckpt`. If none is found, returns `[text]`.
    """
    if _is_existing_path(text):
        checkpoints = Path(text).expanduser().glob(f"*/{LAST_CHECKPOINT_FILENAME}")
        return sorted(str(path.parent) for path in checkpoints) or [text]
    matches = sorted(glob(os.path.expanduser(text)))  # noqa: PTH111, PTH207
    return [
        match
        for match in matches
        if match.endswith(".ckpt") or Path(match, LAST_CHECKPOINT_FILENAME).exists()
    ] or [text]


def _format_literal(value: Any, is_nested: bool = False) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_format_literal(item, True) for item in value)}]"
    if isinstance(value, Mapping):
        items = (f"{key}:{_format_literal(item, True)}" for key, item in value.items())
        return f"{{{','.join(items)}}}"
    if callable(value):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, PathLike) or (isinstance(value, str) and is_nested):
        return quote_value(fspath(value)) if is_nested else fspath(value)
    return "null" if value is None else str(value)


def _is_existing_path(text: str) -> bool:
    try:
        return bool(text) and Path(text).expanduser().exists()
    except OSError, RuntimeError:
        return False
