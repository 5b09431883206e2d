"""Reads a manifest: a CSV file that lists a data set's images, one in each row.

The columns `path` and `identity` are required. Optional columns give the split, a group of images
to keep in the same split, the face's bounding box, its landmarks, and attributes such as `sex`.
"""

import math
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from faceprobe.data.records import (
    SPLIT_ALIASES,
    Box,
    ExcludedImage,
    Record,
    make_distractor_identity,
)
from faceprobe.data.sources.landmark_columns import (
    compute_landmark_box,
    is_landmark_column,
    read_landmarks,
)
from faceprobe.data.sources.layouts import normalize_name, resolve_unicode_path
from faceprobe.data.sources.tables import iter_table
from faceprobe.errors import UserError, require

_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"[1-9]\d?[.,]\d{3}")
_SIZE_COLUMNS = (
    ("x", "y", "width", "height"),
    ("x", "y", "w", "h"),
    ("left", "top", "width", "height"),
)
_CORNER_COLUMNS = (
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    ("xmin", "ymin", "xmax", "ymax"),
)
_BOX_MARKER_COLUMNS = {"x", "x0", "x1", "xmin", "x_min", "left", "box", "bbox", "bbox_x"}
_SPLIT_NAMES = "train, val, test, gallery or probe"


class _Columns(NamedTuple):
    """The roles of a manifest's optional columns. `box` is empty if it has no bounding boxes."""

    box: tuple[str, ...]
    has_landmarks: bool
    attributes: tuple[str, ...]


def read_manifest(manifest: Path) -> tuple[list[Record], list[ExcludedImage]]:
    """Read the image paths and identity labels of a data set from a CSV file.

    Args:
        manifest: The CSV file, or a directory that contains exactly one CSV or TSV file.

    Returns:
        A `Record` for each image, sorted by its path relative to the CSV file's directory, and an
        `ExcludedImage` for each row that lacks a path or an identity. A gallery image needs no
        identity: without one it is a distractor.
    """
    path = _find_manifest_file(manifest)
    root = path.parent
    records, excluded = [], []
    first_spellings: dict[str, str] = {}
    columns = None
    intern = lru_cache(4096)(str)  # Repeated cells then share one string.
    for line_number, row in iter_table(path, ("path", "identity")):
        location = f"{path}, line {line_number}"
        columns = columns or _classify_columns(list(row), location)
        name, identity = resolve_unicode_path(root, row["path"]), normalize_name(row["identity"])
        split_name = row.get("split", "").lower()
        split = SPLIT_ALIASES.get(split_name)
        if name and not identity and split == "gallery":
            identity = make_distractor_identity(name)
        if not name or not identity:
            reason = f"no {'identity' if name else 'path'} in the manifest"
            excluded.append(ExcludedImage(name or f"line {line_number}", reason))
            continue
        first_spelling = first_spellings.setdefault(identity.casefold(), identity)
        require(
            first_spelling == identity,
            f"{location}: '{identity}' and '{first_spelling}' differ only in letter case. Use one "
            "spelling for one identity, or distinct names for two.",
        )
        require(
            split or not split_name, f"{location}: the split '{split_name}' is not {_SPLIT_NAMES}."
        )
        landmarks = read_landmarks(row, location) if columns.has_landmarks else None
        box = _parse_box([row[column] for column in columns.box], columns.box, location)
        box = box or (compute_landmark_box(landmarks) if landmarks else None)
        values = tuple(intern(row[column]) for column in columns.attributes)
        group = intern(row.get("group", "")) or None
        records.append(
            Record(
                root, name, first_spelling, split, group, box, landmarks, columns.attributes, values
            )
        )
    unassigned = next((record.name for record in records if record.split is None), None)
    require(
        not (unassigned and any(record.split for record in records)),
        f"{path} has no split for {unassigned}, but has one for other images. Fill in the "
        f"'split' column ({_SPLIT_NAMES}) in every row, or remove the column.",
    )
    # NUL sorts first, so this orders the paths component by component.
    records.sort(key=lambda record: record.name.replace("/", "\0"))
    return records, excluded


def _find_manifest_file(manifest: Path) -> Path:
    if not manifest.is_dir():
        return manifest
    tables = [path for path in manifest.glob("[!.]*") if path.suffix.lower() in (".csv", ".tsv")]
    require(
        len(tables) == 1,
        f"{manifest} contains {len(tables)} CSV files, but exactly one was expected. Set "
        "dataset.root to the CSV file that lists the image paths and identities.",
    )
    return tables[0]


def _classify_columns(header: list[str], location: str) -> _Columns:
    matches = (names for names in _SIZE_COLUMNS + _CORNER_COLUMNS if set(names) <= set(header))
    box = next(matches, ())
    require(
        box or _BOX_MARKER_COLUMNS.isdisjoint(header),
        f"{location}: the face bounding box columns are incomplete. Provide either the four "
        "columns x, y, width, height or the four columns x0, y0, x1, y1.",
    )
    landmarks = list(filter(is_landmark_column, header))
    attributes = tuple(name for name in header if name not in ("", "path", *box, *landmarks))
    return _Columns(box, bool(landmarks), attributes)


def _parse_box(cells: list[str], columns: tuple[str, ...], location: str) -> Box | None:
    if not any(cells):
        return None
    non_digit_cells = [cell for cell in cells if not cell.isdigit()]
    require(
        not (non_digit_cells and all(map(_THOUSANDS_SEPARATOR_PATTERN.fullmatch, non_digit_cells))),
        f"{location}: the commas or dots in the face bounding box {cells} could mark thousands or "
        "decimals. Write the pixel coordinates as integers without separators.",
    )
    try:
        x, y, width, height = (float(cell.replace(",", ".")) for cell in cells)
    except ValueError as error:
        raise UserError(
            f"{location}: the face bounding box {cells} is not four numbers."
        ) from error
    if columns in _CORNER_COLUMNS:
        width, height = width - x, height - y
    require(
        math.isfinite(x + y + width + height) and min(width, height) >= 2,
        f"{location}: the face bounding box {cells} must be finite and at least 2 pixels wide and "
        "high. Specify it in pixels, not as fractions of the image size.",
    )
    return Box(x, y, width, height)
