"""Flags ("traits") that config schemas attach to their fields with `typing.Annotated`.

A trait tells the command line how to parse a setting's value, or excludes the setting from the job
hash, the digest that decides whether saved results can be reused. Each command has its own schema,
so one setting can have different traits in different commands.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from enum import Flag, auto
from functools import cache
from typing import Annotated, Any, TypeAliasType, get_args, get_origin, get_type_hints

from pydantic import BaseModel


class Trait(Flag):
    """A flag on a config field that controls how it is parsed, or whether it is hashed.

    The job hash is the digest of settings and inputs that decides whether saved results can be
    reused. Combine several flags with `|`.
    """

    TEXT = auto()  # Passed to Hydra quoted, so that no character in it is syntax.
    PATH = auto()  # An input path. Like TEXT, but a sweep may list several with commas.
    CHECKPOINT = auto()  # With PATH: a sweep expands a run directory or a glob to its checkpoints.
    LIST = auto()  # Its brackets are optional. Inferred from a list annotation.
    STRICT_LIST = auto()  # A list for an option that accepts no scalar in its place.
    UNHASHED = auto()  # Excluded from the job hash, with all the keys below it.
    UNHASHED_IF_NULL = auto()  # Excluded while it is null, so adding it changes no existing hash.


# A path is excluded from the job hash because the job fingerprints the content behind it.
INPUT_PATH = Trait.PATH | Trait.UNHASHED
UNHASHED_TEXT = Trait.TEXT | Trait.UNHASHED


class OptionTraits:
    """An annotation that assigns `Trait` flags to the keys of a dict-valued config field.

    Use it where the keys are not schema fields that could be annotated themselves, such as the
    constructor arguments of a Hydra `_target_`.

    Args:
        default: The flags that apply to every key of the dict, or None for no such flags.
        traits: Additional flags for individual keys, by key name.
    """

    def __init__(self, default: Trait | None = None, /, **traits: Trait) -> None:
        self.traits = traits | ({"*": default} if default else {})


@dataclass(frozen=True)
class SchemaTraits:
    """A lookup table of the `Trait` flags (parsing and hashing rules) in one config schema.

    Attributes:
        declared: The flags by dotted config key, such as `dataset.root`. A component `*` matches
            any name, and as the last component it applies to every key below its parent.
    """

    declared: Mapping[str, Trait]

    def get_traits(self, key: str) -> Trait:
        """Return the `Trait` flags of the dotted config `key`, such as `dataset.root`.

        They include `UNHASHED` if a parent key has it, and any flags declared for `PARENT.*`.
        """
        traits, components = Trait(0), key.split(".")
        for pattern, declared in self.declared.items():
            parts = pattern.split(".")
            pairs = zip(parts, components, strict=False)
            if len(parts) <= len(components) and all(part in ("*", name) for part, name in pairs):
                is_parent = len(parts) < len(components) and parts[-1] != "*"
                traits |= declared & Trait.UNHASHED if is_parent else declared
        return traits

    def is_hashed(self, key: str, value: Any = "") -> bool:
        """Return whether the setting `key` is included in the hash that identifies a job.

        `value` is the setting's value. It matters only for a setting with the flag
        `UNHASHED_IF_NULL`, which is excluded when `value` is None.
        """
        excluded = Trait.UNHASHED | Trait.UNHASHED_IF_NULL if value is None else Trait.UNHASHED
        return not self.get_traits(key) & excluded


@cache
def collect_traits(schema: type) -> SchemaTraits:
    """Return the `Trait` flags annotated on the fields of `schema`, including nested fields.

    `schema` is a pydantic model or a dataclass that defines a command's settings.
    """
    declared: dict[str, Trait] = {}
    for key, trait in _iter_traits(schema, ""):
        declared[key] = declared.get(key, Trait(0)) | trait
    return SchemaTraits(declared)


def _iter_traits(annotation: Any, key: str) -> Iterator[tuple[str, Trait]]:
    """Yield (dotted config key, `Trait` flags) for each declaration in a type `annotation`.

    `key` is the setting that has this annotation. The fields of nested schemas are searched
    recursively, and a `list` annotation yields `Trait.LIST`.
    """
    origin = get_origin(annotation) or annotation
    if isinstance(annotation, Trait):
        yield key, annotation
    elif isinstance(annotation, OptionTraits):
        yield from ((f"{key}.{option}", trait) for option, trait in annotation.traits.items())
    elif isinstance(origin, TypeAliasType):
        yield from _iter_traits(origin.__value__, key)
    elif origin is list:
        yield key, Trait.LIST
    elif origin is dict:
        yield from _iter_traits(get_args(annotation)[1], f"{key}.*")
    else:
        for argument in get_args(annotation):
            yield from _iter_traits(argument, key)
        for name, child in _get_field_annotations(annotation).items():
            yield from _iter_traits(child, f"{key}.{name}".removeprefix("."))


def _get_field_annotations(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, type):
        return {}
    if issubclass(schema, BaseModel):
        return {
            name: Annotated[field.annotation, None, *field.metadata]
            for name, field in schema.model_fields.items()
        }
    return get_type_hints(schema, include_extras=True) if is_dataclass(schema) else {}
