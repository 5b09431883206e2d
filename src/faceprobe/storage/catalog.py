"""Finds and reads Hydra YAML configs, both built-in ones and those in the user's directories."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from faceprobe.errors import UserError, format_single_line, require, require_choice
from faceprobe.storage.digests import compute_digest

BUILT_IN_CONFIG_DIRECTORY = Path(str(files("faceprobe.conf")))
_PACKAGE_LINE = re.compile(r"^\ufeff?\s*#\s*@package\b", re.MULTILINE)


@dataclass(frozen=True)
class Catalog:
    """Finds and reads YAML configs by Hydra config group, such as `backbone`, and file name.

    The group "" contains the top-level config of each command, such as `train`.

    Attributes:
        config_dirs: The user's `--config-dir` directories, searched in addition to the built-in
            one.
        active_nodes: By config group, the settings that the running command composed for that
            group, including its command-line overrides.
    """

    config_dirs: Sequence[Path] = ()
    active_nodes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def list_files(self, group: str) -> dict[str, Path]:
        """Return the YAML files of the config group `group`, as paths by name without extension.

        The built-in files come first. A user's file replaces a built-in one with the same name.
        """
        paths = dict(_list_built_in_files(group))
        for directory in self.config_dirs:
            paths |= _list_yaml_files(directory / group)
        return paths

    def list_groups(self, command: str) -> list[str]:
        """Return the Hydra config groups in the `defaults` list of the YAML file of `command`."""
        defaults = self.read_config("", command)["defaults"]
        return [group for entry in defaults if isinstance(entry, dict) for group in entry]

    def read_config(self, group: str, name: str) -> dict[str, Any]:
        """Return the content of the YAML config `name` in the Hydra config group `group`.

        Any configs of the same group that its `defaults` list names are merged into the result.
        """
        paths = self.list_files(group)
        require_choice(group, name, paths)
        content = read_yaml(paths[name])
        other_names = paths.keys() - {name}
        if not any(str(entry) in other_names for entry in content.get("defaults", ())):
            return content
        # Importing Hydra is slow, and loading a checkpoint or a gallery rarely needs it.
        from faceprobe.hydra_internals import compose_within_group

        merged = compose_within_group(name, paths, lambda stem: read_yaml(paths[stem]))
        if not group:  # A command that extends another also has its config groups.
            bases = (entry for entry in content["defaults"] if str(entry) in other_names)
            merged["defaults"] = self.read_config(group, next(bases))["defaults"]
        return merged

    def find_name_by_target(self, group: str, target: str) -> str | None:
        """Return the name of the first config in `group` whose `_target_` is `target`, or None.

        `group` is a Hydra config group, and `target` is the import path of a class or a function.
        """
        for name in self.list_files(group):
            if self.read_config(group, name).get("_target_") == target:
                return name
        return None

    def hash_config(self, group: str, name: str) -> str:
        """Return a 6-digit hex digest of the content of the YAML config `name` in `group`.

        Reports use it to distinguish results from before and after an edit of that file. If no such
        file exists, the name itself is hashed.
        """
        content = self.read_config(group, name) if name in self.list_files(group) else name
        return compute_digest(content)[:6]


def is_built_in(group: str, name: str) -> bool:
    """Return whether faceprobe ships a file `name` in the config group `group`."""
    return name in _list_built_in_files(group)


def read_yaml(path: Path) -> dict[str, Any]:
    """Parse the YAML config file at `path` and return its top-level mapping.

    Raises:
        UserError: If the file is not a UTF-8 YAML mapping, or if it has a `# @package` directive in
            a position where Hydra would ignore it.
    """
    try:
        text = path.read_text(encoding="utf-8")
        content = deepcopy(_parse_yaml(text))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {format_single_line(error)}") from error
    if package_line := _PACKAGE_LINE.search(text):
        preceding_text = text[: package_line.end()].partition("@package")[0]
        require(
            not preceding_text.strip().lstrip("#").strip(),
            f"In {path}, Hydra reads '# @package' only as the first line, with no comment and no "
            "byte order mark before it. Move that line to the top of the file.",
        )
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain a YAML mapping, with lines of 'key: value'.")
    return {str(key): value for key, value in content.items()}


@lru_cache(maxsize=512)
def _parse_yaml(text: str) -> Any:
    return OmegaConf.to_container(OmegaConf.create(text))


def _list_yaml_files(directory: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _list_built_in_files(group: str) -> Mapping[str, Path]:
    directory = BUILT_IN_CONFIG_DIRECTORY / group
    return _list_unmodified(directory, directory.stat().st_mtime_ns) if directory.is_dir() else {}


@lru_cache
def _list_unmodified(directory: Path, modified_ns: int) -> Mapping[str, Path]:
    """Return the YAML files in `directory` by name, from a cache if it is unmodified.

    `modified_ns`, the directory's modification time, serves only as part of the cache key.
    """
    return _list_yaml_files(directory)
