"""Reads verification pairs from text files without named columns, as most benchmarks publish them.

| Format | A pair | Benchmarks |
|---|---|---|
| LFW's | `NAME I J`, or `NAME1 I NAME2 J` | LFW, XQLFW, RFW |
| One pair a line | `PATH1 PATH2 LABEL` | Many repackaged lists |
| Labeled images | Two lines of `PATH LABEL` | CPLFW, CALFW |
| Unlabeled images | Two lines of `IDENTITY/FILE` | SLLFW |
"""

import csv
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import batched, dropwhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from faceprobe.data.sources.layouts import IMAGE_NAME_PATTERN
from faceprobe.data.sources.pairs import IS_GENUINE_BY_LABEL, PairList
from faceprobe.data.sources.tables import read_text
from faceprobe.errors import UserError, require

_SEPARATORS = ",;|\t"


class _Line(NamedTuple):
    number: int
    fields: list[str]


class _LineFormat(NamedTuple):
    description: str
    matches: Callable[[list[str]], bool]
    parse: Callable[[Path, list[_Line]], PairList]


def read_text_pairs(path: Path) -> tuple[PairList, bool]:
    """Read the pair list at `path`, in the format that most of its lines have.

    Returns:
        The pairs, whose images are named as in the list, and whether the format is LFW's.
    """
    lines = _split_lines(path)
    counts = [sum(item.matches(line.fields) for line in lines) for item in _LINE_FORMATS]
    require(
        2 * max(counts) > len(lines),
        f"{path} is not a pair list in a known format. It needs a header row with the columns "
        "path1, path2 and same, or lines such as "
        f"{'; '.join(item.description for item in _LINE_FORMATS)}.",
    )
    line_format = _LINE_FORMATS[counts.index(max(counts))]
    is_lfw_format = line_format.parse is _parse_lfw_lines
    lines = list(dropwhile(lambda line: _is_title(line.fields, line_format), lines))
    header = lines.pop(0) if is_lfw_format and _is_lfw_header(lines[0].fields) else None
    if invalid := next((line for line in lines if not line_format.matches(line.fields)), None):
        raise UserError(
            f"{path}, line {invalid.number}: expected {line_format.description}, as on the other "
            f"lines. Got '{' '.join(invalid.fields)}'."
        )
    pairs = line_format.parse(path, lines)
    return _apply_lfw_header(path, header.fields, pairs) if header else pairs, is_lfw_format


def _split_lines(path: Path) -> list[_Line]:
    """Split the non-empty lines at the separator that most of them have, or else at whitespace."""
    texts = read_text(path).replace("\\", "/").splitlines()
    text_count = sum(bool(text.strip()) for text in texts)
    separators = (
        item for item in _SEPARATORS if 2 * sum(item in text for text in texts) > text_count
    )
    separator, lines = next(separators, " "), []
    for number, text in enumerate(texts, 1):
        try:
            cells = next(csv.reader([text], delimiter=separator))
        except csv.Error as error:
            raise UserError(f"{path}, line {number}: {error}.") from error
        if len(cells) == 1 and separator != " ":  # Such as a header line typed with a space.
            cells = text.split()
        if fields := [cell.strip() for cell in cells if cell.strip(f" {_SEPARATORS}")]:
            lines.append(_Line(number, fields))
    return lines


def _is_title(fields: list[str], line_format: _LineFormat) -> bool:
    """Return whether a line is a title or column names, as opposed to a valid or damaged pair."""
    has_image = any(map(IMAGE_NAME_PATTERN.search, fields))
    return not (line_format.matches(fields) or has_image or fields[-1].isdecimal())


def _is_lfw_header(fields: list[str]) -> bool:
    return len(fields) <= 2 and all(map(str.isdecimal, fields))


def _apply_lfw_header(path: Path, fields: list[str], pairs: PairList) -> PairList:
    """Check the line `[FOLD_COUNT] GENUINE_PAIRS_PER_FOLD`, and return `pairs` in its folds."""
    fold_count, fold_size = int(fields[0]) if len(fields) == 2 else 1, 2 * int(fields[-1])
    require(
        len(pairs.names) == fold_count * fold_size,
        f"The first line of {path} declares {fold_count * fold_size} pairs, but "
        f"{len(pairs.names)} lines of pairs follow it.",
    )
    if fold_count == 1:
        return pairs
    return replace(pairs, folds=np.arange(len(pairs.names)) // fold_size)


def _parse_lfw_lines(path: Path, lines: list[_Line]) -> PairList:
    def format_name(identity: str, number: str) -> str:
        return f"{identity}/{identity}_{number:0>4}.jpg"

    names = [
        (format_name(*fields[:2]), format_name(fields[0 if len(fields) == 3 else 2], fields[-1]))
        for _, fields in lines
    ]
    return PairList.with_default_folds(names, [len(fields) == 3 for _, fields in lines])


def _parse_pair_lines(path: Path, lines: list[_Line]) -> PairList:
    names = [(fields[0], fields[1]) for _, fields in lines]
    labels = [IS_GENUINE_BY_LABEL[fields[2].lower()] for _, fields in lines]
    return PairList.with_default_folds(names, labels)


def _parse_labeled_image_lines(path: Path, lines: list[_Line]) -> PairList:
    """Parse pairs whose label is 0 for an impostor pair, and else 1 or, in CALFW, the fold."""
    names, numbers = [], []
    for first, second in _iter_line_pairs(path, lines):
        require(
            first.fields[1] == second.fields[1],
            f"{path}: lines {first.number} and {second.number} form a pair, but have the different "
            f"labels {first.fields[1]} and {second.fields[1]}. Check for a missing line above.",
        )
        names.append((first.fields[0], second.fields[0]))
        numbers.append(int(first.fields[1]))
    labels = np.array(numbers)
    pairs = PairList.with_default_folds(names, is_genuine := labels > 0)
    fold_labels, genuine_folds = np.unique(labels[is_genuine], return_inverse=True)
    if len(fold_labels) == 1:
        return pairs
    folds, impostor_count = np.empty(len(labels), np.int64), (~is_genuine).sum()
    folds[is_genuine] = genuine_folds
    folds[~is_genuine] = np.arange(impostor_count) * len(fold_labels) // impostor_count
    return replace(pairs, folds=folds)


def _parse_unlabeled_image_lines(path: Path, lines: list[_Line]) -> PairList:
    names = [(first.fields[0], second.fields[0]) for first, second in _iter_line_pairs(path, lines)]
    labels = [PurePosixPath(a).parent == PurePosixPath(b).parent for a, b in names]
    return PairList.with_default_folds(names, labels)


def _iter_line_pairs(path: Path, lines: list[_Line]) -> Iterator[tuple[_Line, ...]]:
    require(
        len(lines) % 2 == 0,
        f"{path} has one image on each line, so each two lines form a pair, but it has an odd "
        f"number of them ({len(lines):,}).",
    )
    return batched(lines, 2, strict=True)


# A tie goes to the earlier format: `7 8 1` is a pair of images named 7 and 8.
_LINE_FORMATS = (
    _LineFormat(
        "'PATH1 PATH2 LABEL' with the label 1 (same identity) or 0",
        lambda fields: len(fields) == 3 and fields[2].lower() in IS_GENUINE_BY_LABEL,
        _parse_pair_lines,
    ),
    _LineFormat(
        "'NAME I J' or 'NAME1 I NAME2 J' with the image numbers I and J",
        lambda fields: len(fields) in (3, 4) and (fields[1] + fields[-1]).isdecimal(),
        _parse_lfw_lines,
    ),
    _LineFormat(
        "'PATH LABEL' with an integer label, twice for each pair",
        lambda fields: len(fields) == 2 and fields[1].removeprefix("-").isdecimal(),
        _parse_labeled_image_lines,
    ),
    _LineFormat(
        "'IDENTITY/FILE', twice for each pair",
        lambda fields: len(fields) == 1 and "/" in fields[0],
        _parse_unlabeled_image_lines,
    ),
)
