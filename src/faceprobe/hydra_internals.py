"""Wrappers for Hydra's private API. No other faceprobe module uses that API.

The public API cannot run a sweep and then return to the caller, preserve the global Hydra state of
a calling application, cache parsed and merged configs, or tell which groups were given a list.
pyproject.toml caps Hydra's version, and tests/test_private_apis.py fails when a private name that
is used here changes.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, cast, override

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import (
    Overrides,
    _create_defaults_tree,
    _create_root,
    create_defaults_list,
)
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import ConfigDefault, ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import ConfigCompositionException
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

type ConfigReader = Callable[[str], dict[str, Any]]

# Both caches are keyed by content, so an edited file is never served from them.
_parsed_files: dict[Hashable, ConfigResult | None] = {}
_merged_configs: dict[Hashable, DictConfig] = {}
_MAX_CACHE_ENTRIES = 128
_UNION_GROUP, _UNION_PACKAGE = "dataset", "datasets"
_CHOICELESS_GROUPS = ("", "hydra", "shared")  # Their files are included by path.


@contextmanager
def create_hydra(task_name: str, config_dirs: Sequence[Path]) -> Iterator[Hydra]:
    """Yield a `Hydra` instance that composes configs from faceprobe's built-in YAML files.

    It replaces the global Hydra instance, and the previous global state is restored on exit.

    Args:
        task_name: The value of `hydra.job.name`.
        config_dirs: The user's `--config-dir` directories, which are added to the search path.
    """
    previous_hydra, previous_config = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    previous_version = version.getbase()
    search_path = create_config_search_path("pkg://faceprobe.conf")
    for directory in config_dirs:
        search_path.prepend("command-line", f"file://{directory}", SearchPathQuery("schema"))
    version.setbase("1.3")
    try:
        hydra = GlobalHydra.instance().hydra = Hydra(task_name, _ListAwareLoader(search_path))
        yield hydra
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = previous_hydra, previous_config
        version.VersionBase.instance().version_base = previous_version


def create_launcher(hydra: Hydra, cfg: DictConfig, task: Callable[[DictConfig], Any]) -> Launcher:
    """Return the launcher that `cfg.hydra.launcher` selects, set up to run `task` for each job.

    Args:
        hydra: The Hydra instance that composes each job's configuration.
        cfg: The configuration of the whole sweep, composed in multirun mode.
        task: The function that runs one job.
    """
    context = HydraContext(hydra.config_loader, Callbacks(cfg))
    return Plugins.instance().instantiate_launcher(context, task, cfg)


def compose_within_group(name: str, names: Collection[str], read: ConfigReader) -> dict[str, Any]:
    """Return the YAML config `name`, merged with the configs that its `defaults` list extends.

    Only configs of the same Hydra config group are merged. `defaults` entries that select from
    other groups are ignored, because they have a meaning only in a command's top-level config.

    Args:
        name: The config's file name, without its extension.
        names: The names of all the configs in the group.
        read: A function that returns the parsed content of a config, given its name.
    """
    repository = _GroupRepository(names, read)
    defaults = create_defaults_list(repository, name, [], prepend_hydra=False, skip_missing=False)
    loader = _MemoizedLoader(ConfigSearchPathImpl())
    composed = loader._compose_config_from_defaults_list(defaults.defaults, repository)
    return cast(dict[str, Any], OmegaConf.to_container(composed))


def build_hydra_parser() -> ArgumentParser:
    """Return the argparse parser for Hydra's command-line flags, such as `--multirun`.

    Hydra 1.3 gives `--shell-completion` a help text that is not a string, which argparse rejects
    since Python 3.14. That check is disabled while the parser is built.
    """
    ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]
    try:
        return get_args_parser()
    finally:
        del ArgumentParser._check_help  # type: ignore[attr-defined]


class _MemoizedLoader(ConfigLoaderImpl):
    """A Hydra config loader that caches the result of merging each distinct list of configs.

    Command-line overrides are applied to a copy of the cached result, so the jobs of a sweep do not
    repeat the merge.
    """

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _MemoizedRepository(search_path)

    @override
    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        results = (repo.load_config(str(default.config_path)) for default in defaults)
        key = tuple(
            (default.package, repr(result and result.config))
            for default, result in zip(defaults, results, strict=True)
        )
        merge = super()._compose_config_from_defaults_list
        # Merging moves nodes out of the loaded configs, and overrides then modify the result.
        merged = _get_memoized(_merged_configs, key, lambda: merge(defaults, deepcopy(repo)))
        return deepcopy(merged)


class _ListAwareLoader(_MemoizedLoader):
    """A config loader that records in `hydra.runtime.choices` the groups that were given a list.

    Hydra merges a list's files into one node and records nothing. The files of `dataset=[a,b]` are
    not merged, but composed as `datasets.a` and `datasets.b`.
    """

    @override
    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        load = partial(
            super().load_configuration,
            config_name,
            run_mode=run_mode,
            from_shell=from_shell,
            validate_sweep_overrides=validate_sweep_overrides,
        )
        # Finding the lists takes a second pass, so it is done only if a group has no recorded
        # choice, or if Hydra fails, as it does for two members that extend the same file.
        with suppress(ConfigCompositionException):
            cfg = load(overrides)
            if self._merged_groups <= {*cfg.hydra.runtime.choices, *_CHOICELESS_GROUPS}:
                return cfg
        lists = self._find_list_choices(config_name, overrides)
        added = [f"{group}={names[0]}" for group, names in lists.items() if len(names) == 1]
        lists = {group: names for group, names in lists.items() if len(names) > 1}
        if members := lists.get(_UNION_GROUP):
            added.append(f"{_UNION_GROUP}=[]")
            added += [f"+{_UNION_GROUP}@{_UNION_PACKAGE}.{name}={name}" for name in members]
        cfg = load([*overrides, *added])
        cfg.hydra.overrides.task = [item for item in cfg.hydra.overrides.task if item in overrides]
        with open_dict(cfg.hydra):
            cfg.hydra.runtime.choices.update(lists)
        return cfg

    @override
    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        self._merged_groups = {str(item.config_path).rpartition("/")[0] for item in defaults}
        # The members come first, so that an experiment's file can override their settings.
        prefix = f"{_UNION_PACKAGE}."
        ordered = sorted(defaults, key=lambda item: not str(item.package).startswith(prefix))
        return super()._compose_config_from_defaults_list(ordered, repo)

    def _find_list_choices(
        self, config_name: str | None, overrides: list[str]
    ) -> dict[str, list[str]]:
        """Return the distinct names in each list that `overrides` or a YAML file gives a group."""
        parsed, repo = self._parse_overrides_and_create_caching_repo(config_name, overrides)
        selection = Overrides(repo, [item for item in parsed if not item.is_sweep_override()])
        _create_defaults_tree(
            repo=repo,
            root=_create_root(config_name, with_hydra=True),
            is_root_config=True,
            skip_missing=True,
            interpolated_subtree=False,
            overrides=selection,
        )
        choices = selection.override_choices.items()
        return {
            key: list(dict.fromkeys(names)) for key, names in choices if isinstance(names, list)
        }


class _MemoizedRepository(ConfigRepository):
    """A Hydra config repository that parses a YAML file again only if its content has changed."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Hydra copies the repository for each composition only in order to rebind `sources`. A
        # deep copy would also duplicate the whole ConfigStore.
        return copy(self)

    @override
    def load_config(self, config_path: str) -> ConfigResult | None:
        load = super().load_config
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or source.scheme() not in ("file", "pkg"):
            return load(config_path)
        root = files(source.path) if source.scheme() == "pkg" else Path(source.path)
        content = root.joinpath(source._normalize_file_name(config_path)).read_bytes()
        key = source.provider, source.path, config_path, content
        return _get_memoized(_parsed_files, key, lambda: load(config_path))


class _GroupRepository(ConfigRepository):
    """A Hydra config repository that contains only the configs `names` of one config group.

    Each is loaded by calling `read`, and its keys are merged at the top level of the composed
    config.
    """

    def __init__(self, names: Collection[str], read: ConfigReader) -> None:
        super().__init__(ConfigSearchPathImpl())
        self._names, self._read = names, read

    @override
    def config_exists(self, config_path: str) -> bool:
        return config_path in self._names

    @override
    def load_config(self, config_path: str) -> ConfigResult:
        content = self._read(config_path)
        entries = dict.fromkeys(map(str, [*content.pop("defaults", ()), "_self_"]))
        supported = {"_self_", *self._names} - {config_path}
        return ConfigResult(
            provider="faceprobe",
            path=config_path,
            config=OmegaConf.create(content),
            header={"package": None},
            defaults_list=[ConfigDefault(path=entry) for entry in entries if entry in supported],
            is_schema_source=True,  # Skips the lookup of a schema with the same name.
        )


def _get_memoized[T](cache: dict[Hashable, T], key: Hashable, compute: Callable[[], T]) -> T:
    """Return the value for `key` in the LRU `cache`, calling `compute` on a miss."""
    cache[key] = cache.pop(key) if key in cache else compute()
    if len(cache) > _MAX_CACHE_ENTRIES:
        del cache[next(iter(cache))]
    return cache[key]
