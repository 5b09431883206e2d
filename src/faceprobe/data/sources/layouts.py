"""Lists the image files under a directory, and labels them by matching a regex to their paths."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from faceprobe.data.images import IMAGE_SUFFIX_REGEX, has_image_header
from faceprobe.data.records import (
    EXCLUDE_PATTERN_REASON,
    UNKNOWN_FORMAT_REASON,
    ExcludedImage,
    Record,
)
from faceprobe.errors import UserError, require

_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
IMAGE_NAME_PATTERN = re.compile(rf"\.{IMAGE_SUFFIX_REGEX}$", re.IGNORECASE)
_DISABLED_NAME_PATTERN = re.compile(
    rf"\.{IMAGE_SUFFIX_REGEX}\.(?:bad|bak|old|orig|part|crdownload|tmp)$", re.IGNORECASE
)


def list_files(root: Path, excluded: list[ExcludedImage] | None = None) -> list[str]:
    """Return the sorted relative paths of the files under `root`, following symbolic links.

    Hidden files and metadata such as `Thumbs.db` are omitted. If the list `excluded` is given,
    unreadable subdirectories and special files, such as named pipes, are appended to it.
    """
    skipped = [] if excluded is None else excluded

    def walk_directory(directory: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        real_path = os.path.realpath(directory)
        if real_path in ancestors:  # A symbolic link forms a cycle.
            return
        with os.scandir(directory) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
                continue
            name = prefix + entry.name
            try:
                if entry.is_dir():
                    yield from walk_directory(entry.path, f"{name}/", ancestors | {real_path})
                elif entry.is_file() or not Path(entry).exists():
                    yield name  # A broken link is reported when it is read.
                else:
                    skipped.append(ExcludedImage(name, UNKNOWN_FORMAT_REASON, is_data_loss=False))
            except OSError as error:
                skipped.append(ExcludedImage(name, f"cannot be read: {error.strerror}"))

    try:
        return list(walk_directory(str(root), "", frozenset()))
    except OSError as error:
        raise UserError(f"Cannot list the directory {error.filename}: {error.strerror}.") from error


def list_images(root: Path) -> tuple[list[str], list[ExcludedImage]]:
    """Return the relative paths of the image files under `root`, and a list of the skipped files.

    A file counts as an image if it has an image format's extension or header bytes, unless its
    name marks it as a damaged, partial or backup file, as `a.pgm.bad` does.
    """
    images: list[str] = []
    excluded: list[ExcludedImage] = []
    for name in list_files(root, excluded):
        if _DISABLED_NAME_PATTERN.search(name):
            reason = "its suffix marks a damaged, partial or backup file"
            excluded.append(ExcludedImage(name, reason, is_data_loss=False))
        elif IMAGE_NAME_PATTERN.search(name) or has_image_header(root / name):
            images.append(name)
        else:
            excluded.append(ExcludedImage(name, UNKNOWN_FORMAT_REASON, is_data_loss=False))
    return images, excluded


def resolve_unicode_path(root: Path, name: str) -> str:
    """Return the relative path `name` with forward slashes, spelled as it is on disk under `root`.

    An accented character can be stored composed (Unicode NFC) or decomposed (NFD). Each path
    component is converted to the form that exists, and is left unchanged if neither does.
    """
    name = name.replace("\\", "/")
    if name.isascii() or os.path.lexists(root / name):
        return name
    parts: list[str] = []
    for part in name.split("/"):
        candidates = (unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
        existing = (item for item in candidates if os.path.lexists(root / "/".join([*parts, item])))
        parts.append(next(existing, part))
    return "/".join(parts)


def normalize_name(text: str) -> str:
    """Return `text` with its whitespace collapsed, in Unicode normalization form NFC.

    Names then compare equal even if they come from macOS, which stores accents decomposed.
    """
    return unicodedata.normalize("NFC", " ".join(text.split()))


def is_excluded(name: str, exclude: str | None) -> bool:
    """Return whether the regex `exclude` occurs in the path `name`, ignoring case."""
    try:
        return bool(exclude and re.search(exclude, name, re.IGNORECASE))
    except re.error as error:
        raise UserError(f"dataset.exclude='{exclude}' is not a valid regex: {error}.") from error


def find_records_by_pattern(
    root: Path, pattern: str, exclude: str | None
) -> tuple[list[Record], list[ExcludedImage]]:
    """Label the files under `root` with identities, by matching the regex `pattern` to each path.

    Args:
        root: The directory to search.
        pattern: A case-insensitive regex for the last components of a path, in which `{image}`
            matches any image suffix. Its group `identity` is the label. An identity's files with
            equal values of the optional group `photo` are versions of one photograph, and only
            the first is used.
        exclude: A regex for the paths to omit, or None.

    Returns:
        A `Record` (path and label) for each selected file, and the skipped files, each with a
        reason.
    """
    expanded_pattern = pattern.replace("{image}", IMAGE_SUFFIX_REGEX)
    try:
        regex = re.compile(rf"(?:^|/)(?:{expanded_pattern})$", re.IGNORECASE)
    except re.error as error:
        raise UserError(f"dataset.pattern='{pattern}' is not a valid regex: {error}.") from error
    require(
        "identity" in regex.groupindex,
        f"dataset.pattern='{pattern}' needs a named group (?P<identity>...) that captures the "
        "identity label from an image's path.",
    )
    records: list[Record] = []
    excluded: list[ExcludedImage] = []
    first_spellings: dict[str, str] = {}
    first_versions: dict[tuple[str, str], str] = {}
    for name in list_files(root, excluded):
        match = regex.search(name)
        if not match or is_excluded(name, exclude):
            reason = EXCLUDE_PATTERN_REASON if match else "not named as the data set's images are"
            excluded.append(ExcludedImage(name, reason, is_data_loss=False))
            continue
        identity = normalize_name(match["identity"])
        identity = first_spellings.setdefault(identity.casefold(), identity)
        photo = match.groupdict().get("photo")
        first = first_versions.setdefault((identity, photo.casefold()), name) if photo else name
        if first == name:
            records.append(Record(root, name, identity))
        else:
            excluded.append(ExcludedImage(name, f"another version of {first}", is_data_loss=False))
    return records, excluded
