"""Imports custom classes, and hashes their source code so that an edit invalidates saved results.

Only "user code" is hashed: modules outside the standard library, faceprobe and site-packages, and
packages that pip installed from a local directory or a version control repository.
"""

import ast
import csv
import importlib
import importlib.util
import inspect
import json
import pkgutil
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

from faceprobe.errors import UserError
from faceprobe.storage.digests import compute_digest, compute_file_sha256

_DYNAMIC_IMPORT_FUNCTIONS = {"import_module", "__import__", "spec_from_file_location", "run_path"}
_JSON_TYPES = (bool, int, float, str, tuple, list, dict, type(None))

_added_directories: list[str] = []
# By module name, the file and its digest at the time of the import.
_imported_versions: dict[str, tuple[Path, str]] = {}


def make_importable(directories: Sequence[Path]) -> None:
    """Append `directories` to `sys.path`, so that the Python modules in them can be imported.

    They take precedence over directories that earlier calls added, but not over other entries.
    """
    base_entries = [entry for entry in sys.path if entry not in _added_directories]
    new_entries = [str(directory.absolute()) for directory in directories]
    entries = dict.fromkeys(new_entries + _added_directories)
    _added_directories[:] = [entry for entry in entries if entry not in base_entries]
    sys.path[:] = base_entries + _added_directories


def import_target(target: str) -> Any:
    """Import and return the object at the dotted path `target`, such as `package.module.Name`.

    If its module, or a custom module that it imports, was edited since it was imported, these
    modules are reloaded. Installed libraries are never reloaded.
    """
    _invalidate_modified_modules(find_source_files(target))
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {target}: {error}. Check the import path. If the module is your own, "
            "put its file in a directory that you pass with --config-dir."
        ) from error


def compute_code_version(target: str) -> str:
    """Return an 8-digit hex digest of the code of the class or function at import path `target`.

    It covers the object's name, its module and the modules that it imports transitively, except the
    standard library, faceprobe and packages from a package index. For an object in `__main__`, its
    bytecode and the globals that it references are hashed instead of its module's file.
    """
    definition = import_target(target)
    # A notebook has no source file, and a script's file contains unrelated code.
    if target.startswith("__main__."):
        sources = list(_iter_definitions(definition, set()))
    else:
        sources = sorted(map(compute_file_sha256, set(find_source_files(target).values())))
    return compute_digest(*sources, getattr(definition, "__qualname__", target))[:8]


def is_user_code(target: str) -> bool:
    """Return whether the dotted import path `target` refers to the user's own code.

    That is code in `__main__`, in a package installed from a local directory or a repository, or in
    any module outside the standard library, faceprobe and site-packages.
    """
    return target.startswith("__main__.") or bool(find_source_files(target))


def find_source_files(target: str) -> dict[str, Path]:
    """Return the source files that the import path `target` depends on, by module name.

    Imports are followed transitively by parsing the files, without executing them. The standard
    library, faceprobe and packages that were installed from a package index are excluded.
    """
    source_files: dict[str, Path] = {}
    pending, visited = [target], set()
    if not _is_reserved_package(target.partition(".")[0]):
        importlib.invalidate_caches()
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            for module, path in _iter_user_modules(name):
                if module not in source_files:
                    source_files[module] = path
                    pending += _iter_imports(module, path)
    return source_files


def _is_reserved_package(package: str) -> bool:
    return package in sys.stdlib_module_names or package in ("faceprobe", "torch", "__main__", "")


def _iter_user_modules(name: str) -> Iterator[tuple[str, Path]]:
    """Yield (module name, file) for each module in the dotted path `name`, parent packages first.

    Nothing is yielded for the standard library, faceprobe or a package from a package index.
    """
    package, *submodules = name.split(".")
    if _is_reserved_package(package):
        return
    spec: ModuleSpec | None = PathFinder.find_spec(package)
    with suppress(ValueError):  # An editable install has a separate finder.
        spec = spec or importlib.util.find_spec(package)
    while spec and not _is_library(spec):
        if spec.origin and spec.has_location:
            yield spec.name, Path(spec.origin)
        if not submodules or not spec.submodule_search_locations:
            return
        submodule = submodules.pop(0)
        name = f"{spec.name}.{submodule}"
        # Given the dotted name, the finder would expect the parent to be imported already.
        if spec := PathFinder.find_spec(submodule, list(spec.submodule_search_locations)):
            spec.name = name


def _is_library(spec: ModuleSpec) -> bool:
    location = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    is_installed = any(part in ("site-packages", "dist-packages") for part in location.parts)
    return is_installed and spec.name.partition(".")[0] not in _find_locally_installed_modules()


@cache
def _find_locally_installed_modules() -> set[str]:
    """Return the top-level modules that pip installed from a local directory or a repository.

    They are recognized by their distribution's `direct_url.json` file (PEP 610).
    """
    names = set()
    for directory in (*site.getsitepackages(), site.getusersitepackages()):
        for origin in Path(directory).glob("*.dist-info/direct_url.json"):
            if json.loads(origin.read_bytes()).keys() & {"dir_info", "vcs_info"}:
                rows = csv.reader(origin.with_name("RECORD").read_text("utf-8").splitlines())
                names |= {row[0].partition("/")[0].removesuffix(".py") for row in rows}
    return names


def _iter_imports(module: str, path: Path) -> Iterator[str]:
    """Yield the absolute dotted name of each import in `module`, whose source file is `path`.

    Imports inside functions are included. For a dynamic import whose name is not a literal, every
    module in the file's directory and its immediate subdirectories is yielded.
    """
    if path.suffix != ".py":
        return
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # The import is relative, but outside a package.
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and _get_callee_name(node) in _DYNAMIC_IMPORT_FUNCTIONS:
            argument = node.args[0] if node.args else None
            if isinstance(argument, ast.Constant) and "import" in _get_callee_name(node):
                literal = str(argument.value)
                yield package + literal if literal.startswith(".") else literal
            else:  # The name is known only at run time, so every neighboring file is included.
                files = (file.relative_to(path.parent) for file in _list_python_files(path.parent))
                names = (".".join(file.with_suffix("").parts) for file in files)
                yield from (f"{package}.{name}".lstrip(".") for name in names)


def _list_python_files(directory: Path) -> list[Path]:
    return sorted([*directory.glob("[!.]*.py"), *directory.glob("[!.]*/[!.]*.py")])


def _get_callee_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _invalidate_modified_modules(files: dict[str, Path]) -> None:
    """Remove the modules in `files` from `sys.modules` if any was edited since it was imported.

    `files` maps module names to source files. The next import then loads the current source.
    """
    current = {name: (path, compute_file_sha256(path)) for name, path in files.items()}
    if any(_is_outdated(name, *version) for name, version in current.items()):
        for name in files:
            sys.modules.pop(name, None)
    for name, path in files.items():
        if name not in sys.modules:
            # Python reuses cached bytecode after an edit of the same size in the same second.
            with suppress(OSError, ValueError):
                Path(importlib.util.cache_from_source(str(path))).unlink()
    _imported_versions.update(current)


def _is_outdated(name: str, path: Path, digest: str) -> bool:
    if name not in sys.modules:
        return False
    if Path(getattr(sys.modules[name], "__file__", None) or path) != path:
        return True
    if name in _imported_versions:
        return _imported_versions[name] != (path, digest)
    # The user imported it, which wrote its bytecode, so a newer source file means an edit.
    bytecode_path = Path(importlib.util.cache_from_source(str(path)))
    return bytecode_path.exists() and bytecode_path.stat().st_mtime < path.stat().st_mtime


def _iter_definitions(value: Any, visited: set[int]) -> Iterator[str]:
    """Yield strings to hash in order to detect edits to `value` or to anything that it references.

    A class or a function defined in `__main__` yields its bytecode and constants, plain data yields
    its JSON, and an object from another custom module yields digests of source files. `visited` has
    the ids of the objects already processed, which prevents infinite recursion.
    """
    if id(value) in visited:
        return
    module = getattr(value, "__module__", None) or getattr(value, "__name__", "")
    if isinstance(value, _JSON_TYPES):
        yield json.dumps(value, default=lambda item: type(item).__name__, skipkeys=True)
    elif module != "__main__":
        yield from sorted(map(compute_file_sha256, find_source_files(str(module)).values()))
    elif inspect.isclass(value):
        visited.add(id(value))
        yield repr(value.__bases__)
        members = [item for name, item in vars(value).items() if name != "__firstlineno__"]
        for member in (*value.__bases__, *members):
            unwrapped = getattr(member, "__func__", getattr(member, "fget", member))
            yield from _iter_definitions(unwrapped, visited)
    elif inspect.isfunction(value := inspect.unwrap(value)):
        visited.add(id(value))
        yield from _iter_definitions(value.__defaults__, visited)
        for code in _iter_code_objects(value.__code__):
            constants = [item for item in code.co_consts if not isinstance(item, CodeType)]
            yield f"{code.co_code.hex()} {code.co_names} {constants}"
            for name in (name for name in code.co_names if name in value.__globals__):
                yield from _iter_definitions(value.__globals__[name], visited)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)
