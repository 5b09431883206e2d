"""Copies the user's YAML files and Python modules into a job's `source` directory.

With `repeat.yaml`, which has the job's settings, that directory repeats the job on any machine.
Nothing reads it unless the user passes it as `--config-dir`.
"""

import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from faceprobe.config.run_schema import REPEAT_CONFIG_NAME, RunConfig
from faceprobe.errors import UserError
from faceprobe.models.components import TARGET_KEY, iter_nested_targets
from faceprobe.runs.git_state import read_faceprobe_git_state, read_git_state
from faceprobe.runs.redaction import redact_settings, redact_text
from faceprobe.runs.user_code import find_source_files
from faceprobe.storage.atomic import write_atomically
from faceprobe.storage.catalog import BUILT_IN_CONFIG_DIRECTORY, read_yaml

SOURCE_DIRECTORY_NAME = "source"
# These cannot change a result, and belong to one user or machine. The logger can have credentials.
_LOCAL_KEYS = (
    *("name", "output_dir", "data_dir", "model_dir", "cache_dir", "cache_limit_gb"),
    *("logger", "hydra"),
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobSources:
    """The user's files that one job depends on.

    Attributes:
        cfg: The job's resolved settings.
        files: The path of each YAML file and Python module, by its relative path in the copy.
        uncopied_targets: The import paths that are defined in a script or a notebook.
    """

    cfg: RunConfig
    files: Mapping[Path, Path]
    uncopied_targets: list[str]

    def describe_origin(self) -> dict[str, Any]:
        """Return the command line and the git commits, for the provenance in `job.json`."""
        paths = list(self.files.values())
        directories = [*(path.parent for path in paths), *self.cfg.context.catalog.config_dirs]
        return {
            "command_line": shlex.join(map(redact_text, self.cfg.context.command_line)) or None,
            "git": read_git_state(next(iter(directories), Path()), paths),
            "faceprobe_git": read_faceprobe_git_state(),
        }

    def save(self, job_directory: Path) -> None:
        """Write the copies and `repeat.yaml` to the directory `source` in `job_directory`."""
        contents = {name: _read_redacted(path) for name, path in self.files.items()}
        contents[Path(f"{REPEAT_CONFIG_NAME}.yaml")] = self._format_repeat_config().encode()
        for name, content in contents.items():
            with write_atomically(job_directory / SOURCE_DIRECTORY_NAME / name) as partial:
                partial.write_bytes(content)
        if self.uncopied_targets:
            log.info(
                "The job keeps no copy of %s, which is in no module.", self.uncopied_targets[0]
            )

    def _format_repeat_config(self) -> str:
        config = {"defaults": ["shared/run", "_self_", {"logger": "wandb"}]}
        # Unlike `to_dict`, this keeps integer keys, such as a schedule's epochs.
        settings = _to_literals(_omit_local_keys(self.cfg.model_dump(by_alias=True)))
        text = OmegaConf.to_yaml(config | redact_settings(settings))
        return (
            f"# faceprobe {self.cfg.command} --config-dir THIS_DIRECTORY --config-name "
            f"{REPEAT_CONFIG_NAME}\n{text}"
        )


def find_job_sources(cfg: RunConfig) -> JobSources:
    """Return the user's YAML files that `cfg` names, and the modules behind their `_target_`s."""
    config = _omit_local_keys(cfg.to_dict())
    stored = cfg.context.stored_model
    components = stored.model.components if stored and stored.model else []
    stored_nodes = [{"name": item.name, TARGET_KEY: item.import_path} for item in components]
    if stored and stored.checkpoint and cfg.trains_model:
        stored_nodes.append({"name": stored.checkpoint.metadata.head["name"]})
    # The command line also names the files that leave no name in `config`, such as a recipe.
    arguments = [
        re.split(r"[][,']", value if has_key else key)
        for key, has_key, value in (item.partition("=") for item in cfg.context.command_line[2:])
        if key.lstrip("+") not in _LOCAL_KEYS
    ]
    nodes: list[Any] = [config, stored_nodes, arguments]
    files, candidates = {}, _list_user_configs(cfg, config)
    for node in nodes:  # The list grows, because a file can name further files.
        names = {text.rpartition("/")[2].casefold() for text in _iter_strings(node)}
        for name in [name for name in candidates if name.stem.casefold() in names]:
            files[name] = candidates.pop(name)
            with suppress(UserError):  # The job does not use a malformed file.
                nodes.append(_omit_local_keys(read_yaml(files[name])))
    targets = sorted(set(iter_nested_targets(nodes)))
    for target in targets:
        with suppress(SyntaxError):  # That module belongs to another job of the sweep.
            modules = find_source_files(target).items()
            files |= {_get_module_path(module, path): path for module, path in modules}
    return JobSources(cfg, files, [item for item in targets if item.startswith("__main__.")])


def _omit_local_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _LOCAL_KEYS}


def _to_literals(value: Any) -> Any:
    """Return the resolved settings `value` as plain data in which Hydra interpolates nothing."""
    if isinstance(value, Mapping):
        return {key: _to_literals(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_literals, value))
    return str(value).replace("${", r"\${") if isinstance(value, str | Path) else value


def _list_user_configs(cfg: RunConfig, config: Mapping[str, Any]) -> dict[Path, Path]:
    """Return the user's primary configs and files of config groups, by their relative path."""
    groups = {*config, *(path.name for path in BUILT_IN_CONFIG_DIRECTORY.iterdir())}
    patterns = ["*.yaml", *(f"{group}/*.yaml" for group in sorted(groups - {*_LOCAL_KEYS}))]
    return {
        path.relative_to(directory): path
        for directory in cfg.context.catalog.config_dirs
        for pattern in patterns
        for path in sorted(directory.glob(pattern))
        if path.is_file()
    }


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_strings(item)


def _get_module_path(module: str, path: Path) -> Path:
    """Return the relative path at which the file `path` is importable as `module`."""
    names = module.split(".")
    return Path(*(names if path.stem == "__init__" else names[:-1]), path.name)


def _read_redacted(path: Path) -> bytes:
    content = path.read_bytes()
    if path.suffix != ".yaml":  # The job hash covers every byte of a module.
        return content
    return redact_text(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")
