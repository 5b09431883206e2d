"""Reads verification pairs from a CSV file with a header row, in faceprobe's or BFW's columns."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from faceprobe.data.sources.landmark_columns import is_landmark_column, read_landmarks
from faceprobe.data.sources.pairs import IS_GENUINE_BY_LABEL, PairList, assign_stratified_folds
from faceprobe.data.sources.tables import iter_table
from faceprobe.errors import UserError

_COLUMN_SETS = (("path1", "path2", "same"), ("p1", "p2", "label"))
_HEADER_SEARCH_BYTES = 2**14

type PairColumns = tuple[str, str, str]  # The names of the two paths' columns, and of the label's.


def find_pair_columns(path: Path) -> PairColumns | None:
    """Return the path and label columns that a header in the file at `path` names, or None."""
    with path.open("rb") as file:
        text = file.read(_HEADER_SEARCH_BYTES).decode(errors="replace").lower()
    cells = {cell.strip("\ufeff \"'") for cell in re.split(r"[,;|\t\r\n]", text)}
    return next((columns for columns in _COLUMN_SETS if set(columns[:2]) <= cells), None)


def read_table_pairs(path: Path, columns: PairColumns) -> PairList:
    """Read the verification pairs in the CSV file at `path`, which has the required `columns`.

    The columns `fold`, `landmarks1` and `landmarks2` are optional. Any other becomes an attribute.
    """
    names, labels, landmarks, line_numbers = [], [], [], []
    attributes: dict[str, list[str]] = defaultdict(list)
    attribute_names, has_landmarks = None, False
    for line_number, row in iter_table(path, columns):
        first, second, label = (sys.intern(row[column]) for column in columns)
        if not (first and second and label.lower() in IS_GENUINE_BY_LABEL):
            raise UserError(
                f"{path}, line {line_number}: expected two paths in the columns '{columns[0]}' and "
                f"'{columns[1]}', and 1 (same identity) or 0 (different identities) in the column "
                f"'{columns[2]}'. Got '{first}', '{second}' and '{label}'."
            )
        if attribute_names is None:
            landmark_names = {name for name in row if is_landmark_column(name[:-1])}
            attribute_names = [name for name in row if name not in {"", *columns, *landmark_names}]
            has_landmarks = bool(landmark_names)
        names.append((first, second))
        labels.append(IS_GENUINE_BY_LABEL[label.lower()])
        line_numbers.append(line_number)
        for name in attribute_names:
            attributes[name].append(sys.intern(row[name]))
        if has_landmarks:
            location = f"{path}, line {line_number}"
            landmarks.append(tuple(read_landmarks(row, location, suffix) for suffix in "12"))
    is_genuine = np.array(labels, bool)
    folds = np.array([fold.removesuffix(".0") for fold in attributes.get("fold", ())], object)
    if len(fold_names := set(folds)) < 2:
        folds = assign_stratified_folds(is_genuine)
    elif "" in fold_names:
        raise UserError(
            f"{path}, line {line_numbers[np.argmax(folds == '')]}: the 'fold' column is empty. "
            "Give every pair a cross-validation fold, or remove the column to have the folds "
            "assigned automatically."
        )
    elif all(map(str.isdecimal, fold_names)):
        folds = folds.astype(int)
    return PairList(names, is_genuine, folds, landmarks or None, dict(attributes))
