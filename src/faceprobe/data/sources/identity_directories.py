"""Labels each image in a directory tree with an identity, taken from a parent directory's name.

If it is ambiguous which directory level has the identities, a `UserError` asks the user to set it.
"""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from faceprobe.data.records import SPLIT_ALIASES, Record
from faceprobe.data.sources.layouts import normalize_name
from faceprobe.errors import UserError, require

_DATE_PATTERN = re.compile(r"(19|20)\d\d(\D|$)")
_COLLECTION_NAME_PATTERN = re.compile(
    r"people|persons|faces|family|friends|named|known", re.IGNORECASE
)


def label_by_directory(
    root: Path, names: list[str], level: int | None, parent_directories: Sequence[str] | None
) -> list[Record]:
    """Return a `Record` for each image, labeled with the name of its identity's directory.

    An image that is not inside an identity's directory gets the identity "".

    Args:
        root: The data set's root directory.
        names: The image paths, relative to `root` and with forward slashes.
        level: The depth of the identity directories, where 1 means directly under `root`. This is
            the setting `dataset.person_level`.
        parent_directories: The directories whose subdirectories are identities. This is the setting
            `dataset.people`. If neither this nor `level` is set, the depth is inferred.
    """
    require(
        not (level and parent_directories),
        f"dataset.people={parent_directories} and dataset.person_level={level} both specify which "
        "directories are identities. Set one of them, not both.",
    )
    if parent_directories:
        return _assign_identities_by_parent(root, names, parent_directories)
    return _assign_identities_by_depth(root, names, level)


def _assign_identities_by_parent(
    root: Path, names: list[str], parent_directories: Sequence[str]
) -> list[Record]:
    """Label each image path in `names` with the subdirectory of `parent_directories` it is in.

    An image gets the identity "" if it is in no such subdirectory, or if the subdirectory's name
    starts with a year, such as `2019-07`.
    """
    prefixes = {
        directory: _normalize_path_parts(PurePosixPath(directory.replace("\\", "/")).parts)
        for directory in parent_directories
    }
    deepest_first = sorted(prefixes.values(), key=len, reverse=True)
    records, used_prefixes = [], set()
    for name in names:
        parts = name.split("/")
        normalized = _normalize_path_parts(parts)
        prefix = next((item for item in deepest_first if normalized[: len(item)] == item), None)
        subdirectories = [] if prefix is None else parts[len(prefix) : -1]
        identity = ""
        if subdirectories and not _DATE_PATTERN.match(subdirectories[0]):
            identity = normalize_name(subdirectories[0])
            used_prefixes.add(prefix)
        records.append(Record(root, name, identity))
    for directory, prefix in prefixes.items():
        require(
            prefix in used_prefixes,
            f"dataset.people lists {root / directory}, which has no identity directory with an "
            "image. Each listed directory must contain one subdirectory of images per identity.",
        )
    return records


def _normalize_path_parts(parts: Sequence[str]) -> tuple[str, ...]:
    return tuple(normalize_name(part).casefold() for part in parts)


def _assign_identities_by_depth(root: Path, names: list[str], level: int | None) -> list[Record]:
    """Label each image path in `names` with the name of its directory at depth `level`.

    Level 1 is directly under `root`. If `level` is None, it is inferred by skipping any single
    directory that only contains the identity directories. Sibling directories named train and val
    or test, or gallery and probe, above the identity directories, also set each image's split.
    """
    require(level is None or level >= 1, f"dataset.person_level must be at least 1, not {level}.")
    paths = [name.split("/") for name in names]
    depth = 0
    while len(_list_directories_at_depth(paths, depth)) == 1 and _is_nested_at_depth(paths, depth):
        depth += 1
    splits = {SPLIT_ALIASES.get(name.lower()) for name in _list_directories_at_depth(paths, depth)}
    has_split_names = splits >= {"gallery", "probe"} or (
        "train" in splits and bool(splits & {"val", "test"})
    )
    is_split = has_split_names and _is_nested_at_depth(paths, depth)
    if level is None:
        identity_depth = depth + 1 if is_split else depth
        _require_unambiguous_layout(root, paths, identity_depth)
    else:
        identity_depth = level - 1
        is_split = is_split and identity_depth > depth
        require(
            not paths or _list_directories_at_depth(paths, identity_depth),
            f"No image under {root} is {level} directories deep. Set dataset.person_level, the "
            "depth of the identity directories, to a smaller value.",
        )

    def make_record(name: str, parts: list[str]) -> Record:
        is_too_shallow = len(parts) <= identity_depth + 1
        if is_too_shallow or (is_split and parts[depth].lower() not in SPLIT_ALIASES):
            return Record(root, name, "")
        split = SPLIT_ALIASES[parts[depth].lower()] if is_split else None
        return Record(root, name, normalize_name(parts[identity_depth]), split)

    return list(map(make_record, names, paths, strict=True))


def _require_unambiguous_layout(root: Path, paths: list[list[str]], depth: int) -> None:
    """Raise `UserError` if the directories at `depth` might not each represent one identity.

    They might instead be dates, capture sessions, or groups of identities such as `family`. `paths`
    has the components of each image's path relative to `root`, and `depth` indexes them.
    """
    directories = _list_directories_at_depth(paths, depth)
    numbered = {name for name in directories if name.isdecimal()}
    dated = {name for name in directories if _DATE_PATTERN.match(name)}
    if numbered - dated:  # If identities are numbered, 2003 is an identity and not a year.
        dated -= numbered
    nested = {(parts[depth], parts[depth + 1]) for parts in paths if len(parts) > depth + 2}
    undated = sorted((outer, inner) for outer, inner in nested if not _DATE_PATTERN.match(inner))
    has_repeated_inner = max(Counter(inner for _, inner in undated).values(), default=0) > 1
    level_override = f"dataset.person_level={depth + 1}"
    if _is_nested_at_depth(paths, depth) and (has_repeated_inner or dated == directories):
        outer, inner = min(nested)
        raise UserError(
            f"Under {root}, the identity in {outer}/{inner} could be either directory. Set "
            f"{level_override} if '{outer}' is the identity, or dataset.person_level={depth + 2} "
            f"if '{inner}' is. To run `faceprobe index` without identity labels, set named=false."
        )

    with_images = {parts[depth] for parts in paths if len(parts) == depth + 2}
    collections = [outer for outer, _ in undated if outer not in with_images | dated]
    ancestors = next((parts[:depth] for parts in paths if len(parts) > depth + 1), [])
    collection = max(
        collections,
        key=lambda name: (bool(_COLLECTION_NAME_PATTERN.fullmatch(name)), collections.count(name)),
        default="",
    )
    if collection and (dated or _COLLECTION_NAME_PATTERN.fullmatch(collection)):
        example = next(inner for outer, inner in undated if outer == collection)
        raise UserError(
            f"Under {root}, the directory '{collection}' could be one identity, or could contain "
            f"identity directories such as '{example}'. "
            f"Set dataset.people={shlex.quote('/'.join([*ancestors, collection]))} if it contains "
            f"identities, or {level_override} if it and each sibling directory is one identity."
        )
    parent = shlex.quote("/".join(ancestors) or "./")
    require(
        not dated,
        f"Under {root}, '{min(dated, default='')}' looks like a date, not an identity's name. "
        "Add one of these settings to the command:\n"
        f"  dataset.people={parent}  (directories not named like dates are identities)\n"
        f"  {level_override}  (every directory is an identity)\n"
        "  named=false  (`faceprobe index` only: use no identity labels)",
    )


def _list_directories_at_depth(paths: list[list[str]], depth: int) -> set[str]:
    return {parts[depth] for parts in paths if len(parts) > depth + 1}


def _is_nested_at_depth(paths: list[list[str]], depth: int) -> bool:
    """Return whether more images are in subdirectories of the level `depth` than directly in it.

    `paths` has the components of each image's relative path, and `depth` indexes them from 0.
    """
    direct_count = sum(len(parts) == depth + 2 for parts in paths)
    return sum(len(parts) > depth + 2 for parts in paths) > direct_count
