"""Describes and builds components: objects, such as backbones, that a Hydra `_target_` names.

A saved model contains only each component's config name and keyword arguments. The import path
always comes from the running program's configuration, so opening an untrusted model file cannot
execute code of that file's choice.
"""

import inspect
from annotationlib import Format
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from faceprobe.errors import UserError, format_single_line, require
from faceprobe.runs.code_aliases import resolve_code_alias
from faceprobe.runs.user_code import (
    compute_code_version,
    import_target,
    is_user_code,
    make_importable,
)
from faceprobe.storage.catalog import Catalog, is_built_in
from faceprobe.storage.digests import compute_digest, compute_file_sha256

TARGET_KEY = "_target_"
type StrPath = str | PathLike[str]

# By kind and name, the config node of each component without a YAML file that this process has
# built, such as a class that a notebook defines.
_inline_target_nodes: dict[tuple[str, str], dict[str, Any]] = {}


@dataclass(frozen=True)
class ComponentSpec:
    """Describes how to build a backbone, activation, head or other object from a Hydra config.

    Attributes:
        kind: The Hydra config group, such as `backbone`.
        name: The name of the object's YAML file in that group or, without a file, its import path.
        options: The constructor's keyword arguments, which may contain nested `_target_` configs.
        target: The import path of the class or function to call. If empty, it is read from the
            `_target_` key of faceprobe's built-in file `kind/name.yaml`.
    """

    kind: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    target: str = field(default="", compare=False)

    @classmethod
    def from_node(cls, kind: str, name: str, node: Mapping[str, Any]) -> ComponentSpec:
        """Create a `ComponentSpec` from a Hydra config node of the running program.

        Args:
            kind: The Hydra config group, such as `backbone`.
            name: The name of the node's YAML file or, without a file, the import path in
                `_target_`.
            node: A mapping with the key `_target_` and the keyword arguments for that target.
        """
        require(
            TARGET_KEY in node,
            f"The config of the {kind} {name} has no {TARGET_KEY} key. Add one with the import "
            "path of the class to build.",
        )
        options = drop_hydra_keys(node)
        target = options.pop(TARGET_KEY)
        return cls(kind, name, options, target)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], catalog: Catalog) -> ComponentSpec:
        """Rebuild a `ComponentSpec` from `stored`, the plain data that `to_stored` returned.

        A model file is untrusted, so the import path comes from the YAML configs in `catalog`. A
        stored option that could select code to run, such as a nested `_target_`, raises `UserError`
        unless the config has the same value.
        """
        kind, name, options = stored["kind"], stored["name"], dict(stored["options"])
        trusted_node = _find_trusted_node(kind, name, catalog)
        spec = cls(kind, name, options, trusted_node[TARGET_KEY])
        # A string argument can tell a function such as torch.hub.load which code to run.
        are_strings_safe = inspect.isclass(spec.factory)
        for key, value in options.items():
            can_select_code = (
                any(iter_nested_targets(value))
                or key == TARGET_KEY
                or not (are_strings_safe or _is_numeric_or_none(value))
            )
            if can_select_code:
                require(
                    value == trusted_node.get(key),
                    f"The saved model sets the {kind} option {key} to {value}. This was rejected, "
                    "because the option could select which code runs. If you trust the model "
                    f"file, set {key} to the same value in {kind}/{name}.yaml.",
                )
        return spec

    def to_stored(self) -> dict[str, Any]:
        """Return the config group, name and options as a dictionary to save in a model file."""
        return {"kind": self.kind, "name": self.name, "options": self.options}

    @cached_property
    def import_path(self) -> str:
        """The dotted import path of the class or function that builds the object."""
        return self.target or Catalog().read_config(self.kind, self.name)[TARGET_KEY]

    @cached_property
    def factory(self) -> Any:
        """The imported class or function that the config's `_target_` names."""
        return import_target(self.import_path)

    def has_parameter(self, name: str) -> bool:
        """Return whether the class or function in `_target_` has a parameter called `name`."""
        return name in get_signature(self.factory).parameters

    def build(self, *arguments: Any, **defaults: Any) -> Any:
        """Call the class or function in `_target_`, and return the object that it builds.

        `arguments` are passed by position and `defaults` by keyword. A key in `self.options`
        overrides the same key in `defaults`.
        """
        options = dict(self.options)
        if options.pop("_recursive_", True):
            options = instantiate(options)
        arguments = (*arguments, *options.pop("_args_", ()))
        options = defaults | options
        try:
            get_signature(self.factory).bind(*arguments, **options)
        except TypeError as error:
            raise UserError(f"The {self.kind} {self.name} has invalid options: {error}.") from error
        if self.name == self.import_path:
            _inline_target_nodes[self.kind, self.name] = {TARGET_KEY: self.name, **self.options}
        try:
            return self.factory(*arguments, **options)
        except Exception as error:
            if isinstance(error, UserError) or is_user_code(self.import_path):
                raise  # The traceback shows the failing line of the user's code.
            raise UserError(
                f"Cannot build the {self.kind} {self.name}: {format_single_line(error)}"
            ) from error

    @property
    def code_version(self) -> str | None:
        """The code hash to record: `source_version`, or the running job's `same_as` alias of it."""
        version = self.source_version
        return version and resolve_code_alias(self.kind, self.name, version)

    @cached_property
    def source_version(self) -> str | None:
        """A hash of the custom source code behind the config's `_target_` and any nested ones.

        It is None for a config that faceprobe ships, unless an option has a nested `_target_`.
        """
        nested_targets = list(iter_nested_targets(self.options))
        if is_built_in(self.kind, self.name) and not any(nested_targets):
            return None
        versions = [compute_code_version(path) for path in (self.import_path, *nested_targets)]
        return compute_digest(versions)[:8] if nested_targets else versions[0]

    def compute_fingerprint(self) -> list[Any]:
        """Return the config name, the options and the source code hash, for use in cache keys."""
        return [self.name, self.options, self.code_version]


def require_module(instance: object, spec: ComponentSpec) -> None:
    """Raise `UserError` unless `instance`, which `spec` has built, is a `torch.nn.Module`."""
    from torch import nn

    require(
        isinstance(instance, nn.Module),
        f"The _target_ of {spec.kind}={spec.name} must build a torch.nn.Module, but it returned an "
        f"object of type {type(instance).__name__}.",
    )


def open_catalog(config_dir: StrPath | Sequence[StrPath] | Catalog | None) -> Catalog:
    """Return a `Catalog`, which finds YAML configs in faceprobe and in `config_dir`.

    `config_dir` is one directory or several, whose Python modules also become importable. None
    selects only the built-in configs, and an existing `Catalog` is returned unchanged.
    """
    if isinstance(config_dir, Catalog):
        return config_dir
    paths = [config_dir] if isinstance(config_dir, str | PathLike) else config_dir or ()
    directories = [Path(path).expanduser().absolute() for path in paths]
    for directory in directories:
        require(directory.is_dir(), f"--config-dir {directory} is not a directory.")
    make_importable(directories)
    return Catalog(directories)


def get_signature(factory: Any) -> inspect.Signature:
    """Return the signature of the callable `factory`, allowing undefined names in annotations.

    A name that is imported only under `TYPE_CHECKING` becomes a forward reference.
    """
    return inspect.signature(factory, annotation_format=Format.FORWARDREF)


def drop_hydra_keys(node: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the config `node` without Hydra's `_partial_` and `_convert_` keys.

    They do not apply, because faceprobe calls the node's `_target_` without Hydra.
    """
    return {key: value for key, value in node.items() if key not in ("_partial_", "_convert_")}


def iter_nested_targets(value: Any) -> Iterator[str]:
    """Yield the import path under each `_target_` key in the nested dicts and lists of `value`."""
    if isinstance(value, Mapping):
        if TARGET_KEY in value:
            yield str(value[TARGET_KEY])
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from iter_nested_targets(item)


def instantiate(node: Any) -> Any:
    """Return the config `node` with each `_target_` mapping replaced by the object it describes.

    Hydra builds the objects, and passes them plain dicts and lists instead of OmegaConf containers.
    """
    # `import_target` reloads a custom module that was edited, which Hydra's import would not.
    factories = [import_target(target) for target in iter_nested_targets(node)]
    if not factories:
        return node
    import hydra

    try:
        return hydra.utils.instantiate(node, _convert_="all")
    except hydra.errors.InstantiationException as error:
        raise UserError(format_single_line(error)) from error


def collect_code_versions(components: Iterable[ComponentSpec]) -> dict[str, str]:
    """Return a source code hash for each custom backbone, activation or head in `components`.

    The keys have the form `kind/name`, such as `backbone/my_net`. The result is saved with weights
    or embeddings, so that a later change to the code can be detected.
    """
    return {
        f"{spec.kind}/{spec.name}": spec.code_version for spec in components if spec.code_version
    }


def require_same_code(
    components: Iterable[ComponentSpec],
    stored_versions: Mapping[str, str],
    catalog: Catalog,
    format_version: int,
) -> None:
    """Raise `UserError` if a custom backbone, activation or head was edited since a file was saved.

    Args:
        components: The objects whose code produced the weights or embeddings in the file.
        stored_versions: The source code hashes in the file, from `collect_code_versions`.
        catalog: The available YAML configs. A config's `same_as` key lists earlier hashes that the
            user has declared equivalent to the current code.
        format_version: The version of the file format. Version 1 computed the hashes differently.
    """
    for component in components:
        kind, name = component.kind, component.name
        if (stored_version := stored_versions.get(f"{kind}/{name}")) is None:
            continue
        same_as = _find_trusted_node(kind, name, catalog).get("same_as", [])
        require(
            stored_version in (component.source_version, *map(str, same_as))
            or (format_version == 1 and _matches_format_1(component, stored_version)),
            f"The source code of the {kind} {name} has changed since the model was saved.\n"
            "Restore the earlier code. Or, if the change does not affect its output, this is the "
            f"line to add to {kind}/{name}.yaml: same_as: ['{stored_version}']",
        )


def _matches_format_1(component: ComponentSpec, stored_version: str) -> bool:
    """Return whether `stored_version`, a code hash in file format 1, matches the current code.

    Format 1 hashed only the source file that defines the class. A class from an installed library
    is always accepted.
    """
    if not is_user_code(component.import_path):
        return True
    source_sha256 = compute_file_sha256(Path(inspect.getfile(component.factory)))
    return stored_version == compute_digest(source_sha256, component.factory.__qualname__)[:8]


def _find_trusted_node(kind: str, name: str, catalog: Catalog) -> Mapping[str, Any]:
    """Return the config that defines `name`, a name read from a model file, in the group `kind`.

    The config comes from the running program, so its `_target_` is safe to import. Raises
    `UserError` if there is no such config.
    """
    has_file = name in catalog.list_files(kind)
    config_name = name if has_file else catalog.find_name_by_target(kind, name)
    file_node = catalog.read_config(kind, config_name) if config_name else {}
    active_node = catalog.active_nodes.get(kind, {})
    if TARGET_KEY in active_node and active_node[TARGET_KEY] == file_node.get(TARGET_KEY, name):
        return {**file_node, **active_node}
    if TARGET_KEY in file_node:
        return file_node
    if (kind, name) in _inline_target_nodes:
        return _inline_target_nodes[kind, name]
    if kind == "activation" and _is_torch_activation(name):
        return {TARGET_KEY: name}
    required_file = (
        f"a file in {kind}/ that has {TARGET_KEY}: {name}" if "." in name else f"{kind}/{name}.yaml"
    )
    raise UserError(
        f"The saved model uses the custom {kind} {name}. Pass --config-dir DIR (in Python, "
        f"config_dir=DIR), where the directory DIR contains {required_file}."
    )


def _is_torch_activation(import_path: str) -> bool:
    from torch.nn.modules import activation

    module, _, name = import_path.rpartition(".")
    return module in ("torch.nn", activation.__name__) and name in activation.__all__


def _is_numeric_or_none(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric_or_none, value))
    return value is None or isinstance(value, int | float)
