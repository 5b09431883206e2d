"""Translates the errors of Hydra, OmegaConf, PyYAML and pydantic into a short `UserError`."""

import re
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, TypeAdapter, ValidationError

from faceprobe.errors import UserError, format_single_line, format_suggestion
from faceprobe.runs.fingerprint import flatten_config
from faceprobe.storage.catalog import Catalog, read_yaml

_MISSING_SETTING_MESSAGES = {
    "gallery": (
        "The setting gallery is required. Add gallery=FILE, the path of the face gallery file."
    ),
    "runs": (
        "The setting runs is required. Add runs=DIR, a directory with the output of finished jobs."
    ),
}


def validate_config[T](schema: type[T], content: Any, error_prefix: str = "") -> T:
    """Validate `content`, and return it as an instance of `schema`.

    Args:
        schema: A pydantic model or a dataclass.
        content: The settings, as nested dictionaries.
        error_prefix: Text prepended to the error message, such as `backbone: `.

    Raises:
        UserError: For the first invalid setting.
    """
    try:
        if issubclass(schema, BaseModel):
            return schema.model_validate(content)
        adapter: TypeAdapter[T] = _build_type_adapter(cast(Hashable, schema))
        return adapter.validate_python(content, extra="forbid")
    except ValidationError as error:
        raise UserError(error_prefix + _format_validation_error(error, content)) from error


@contextmanager
def translate_hydra_errors(catalog: Catalog, command: str) -> Iterator[None]:
    """Re-raise the Hydra, OmegaConf and YAML errors of the `with` block as `UserError`.

    For a misspelled key, the message suggests a setting of `command` from the files in `catalog`.
    """
    try:
        yield
    except UnicodeDecodeError:
        # This error does not name the file, but the one from `read_yaml` does.
        for directory in catalog.config_dirs:
            for path in (*directory.glob("*.yaml"), *directory.glob("*/*.yaml")):
                read_yaml(path)
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        configs = [catalog.read_config("", command)]
        configs += [catalog.read_config("shared", name) for name in catalog.list_files("shared")]
        keys = [key for config in configs for key in flatten_config(config)]
        raise UserError(_format_hydra_error(error, keys + catalog.list_groups(command))) from error
    except ValueError as error:
        if type(error) is ValueError and str(error).startswith("Config group override"):
            message = (
                "A config group, such as head, takes a YAML file's name, never null. Remove the "
                "GROUP=null override."
            )
            raise UserError(message) from error
        raise


@cache
def _build_type_adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _format_validation_error(error: ValidationError, content: Any) -> str:
    details = error.errors()[0]
    if isinstance(cause := details.get("ctx", {}).get("error"), UserError):
        return str(cause)
    # The location also contains list indices and the members of union types.
    components = (str(item) for item in details["loc"] if item not in ("int", "float"))
    key = ".".join(item for item in components if "[" not in item and not item.isdigit())
    if details["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        known_keys = flatten_config(content).keys() - {key}
        return f"There is no setting '{key}'.{format_suggestion(key, known_keys)}"
    if details["type"] == "missing" or details["input"] is None:
        return _MISSING_SETTING_MESSAGES.get(key, f"The setting {key} needs a value.")
    return f"{key}: {details['msg']}, not {details['input']!r}."


def _format_hydra_error(error: Exception, keys: Collection[str]) -> str:
    text = str(error).strip()
    first_line = text.partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return (
            f"Unknown {group} '{name}'. Choose from: {', '.join(error.options)}.\n"
            f"For a custom one, pass --config-dir DIR, which contains {group}/{name}.yaml."
        )
    if isinstance(error, OverrideParseException):
        return f"Cannot read '{error.override}'. Write lists as [a,b]; quote special characters."
    if unknown := re.search(r"Could not override '([^']+)'", text):
        advice = format_suggestion(unknown[1], keys) or " Add --help to list the settings."
        return f"There is no setting '{unknown[1]}'.{advice}"
    if ambiguous := re.search(r"Ambiguous value for argument '\+*(.+)'", first_line):
        may_be_decimal = bool(re.search(r"=\d+,\d+$", ambiguous[1]))
        hint = " For a decimal number, use a point, not a comma." if may_be_decimal else ""
        return f"To sweep over {ambiguous[1]}, add -m.{hint}"
    if swept := re.search(r"Sweep parameters '\+*(.+)' requires --multirun", first_line):
        return f"To sweep over {swept[1]}, add -m."
    if isinstance(error, yaml.YAMLError):
        return f"Invalid YAML: {format_single_line(error)}"
    cause = str(error.__cause__ or "").partition("\n")[0]
    return f"{first_line}: {cause}" if cause and cause != first_line else first_line
