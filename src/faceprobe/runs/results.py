"""Builds, writes and reads a job's CSV tables, such as `results.csv` (one row per metric value).

Text that a spreadsheet would execute as a formula is escaped on writing and restored on reading.
"""

import re
from collections.abc import Callable
from io import BytesIO
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd

from faceprobe.errors import CorruptFileError
from faceprobe.storage.atomic import write_text

RESULTS_FILENAME = "results.csv"
QUERY_SCORES_FILENAME = "queries.csv"  # The scores of each query, from retrieve.
OUTCOMES_FILENAME = "outcomes.csv"  # The scores of each tested image, from train and classify.
CONFUSIONS_FILENAME = "confusions.csv"  # True and predicted identities, from train.
LEADING_COLUMNS = ["dataset", "method", "metric", "value"]
TEXT_COLUMNS = ["dataset", "method", "subset", "identity", "path", "predicted", "subgroup"]
# The results of a job that also scores subgroups or degraded images have one of these columns.
SUBSET_KIND_COLUMNS = ("subgroup", "degradation")
# Per-sample scores may have a second column for a rate at an estimated threshold. Its values have
# the rate as their mean, and their variance includes the sampling error of the threshold.
PSEUDOVALUE_SUFFIX = "_pseudovalue"
# These settings vary within one job, so they are columns of its results instead of record entries.
ROW_SETTINGS = (
    *("method", "distance", "dimensions", "dct_fraction", "training_images"),
    *("spread", "sigma", "centres"),
)

type Row = dict[str, Any]

# Leading apostrophes are matched too, so that unescaping is the exact inverse of escaping.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r\n]")
_NUMBER_PATTERN = re.compile(r"[+-]?[\d.]+(e[+-]?\d+)?")


def escape_formula(cell: Any) -> Any:
    """Return `cell`, with a leading apostrophe if a spreadsheet would execute it as a formula."""
    cell = fspath(cell) if isinstance(cell, PathLike) else cell
    is_formula = isinstance(cell, str) and _FORMULA_PATTERN.match(cell)
    return f"'{cell}" if is_formula and not _NUMBER_PATTERN.fullmatch(cell) else cell


def _unescape_formula(cell: Any) -> Any:
    is_escaped = isinstance(cell, str) and cell.startswith("'") and _FORMULA_PATTERN.match(cell)
    return cell[1:] if is_escaped else cell


def _map_text_cells(table: pd.DataFrame, transform: Callable[[Any], Any]) -> pd.DataFrame:
    table = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        cells = table[column].astype(object)
        # Few columns need a change, and checking the unique values is faster than mapping them.
        if any(transform(cell) is not cell for cell in cells.unique()):
            table[column] = cells.map(transform)
    return table.rename(columns=transform)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Atomically write `table` to `path` as CSV, without its index.

    Text that a spreadsheet would execute as a formula, such as `=A1`, is prefixed with an
    apostrophe.
    """
    escaped = _map_text_cells(table, escape_formula)
    write_text(path, escaped.to_csv(index=False, lineterminator="\n"))


def read_csv(path: Path) -> pd.DataFrame:
    """Read a CSV file that `write_csv` wrote, and undo its escaping of spreadsheet formulas.

    Raises:
        CorruptFileError: If the file at `path` is missing, truncated or malformed.
    """
    try:
        content = path.read_bytes()
        if not content.endswith(b"\n") or b"\0" in content:
            raise CorruptFileError(path)
        dtypes = dict.fromkeys(TEXT_COLUMNS, str)
        table = pd.read_csv(BytesIO(content), dtype=dtypes, keep_default_na=False, na_values=[""])
    except (FileNotFoundError, ValueError) as error:
        raise CorruptFileError(path) from error
    return _map_text_cells(table, _unescape_formula)


def is_overall_score(results: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows of `results` that score neither a subgroup nor degraded images."""
    if "subset" in results and any(column in results for column in SUBSET_KIND_COLUMNS):
        return results.subset.isna()
    return pd.Series(True, results.index)


def build_results_table(rows: list[Row], constant_columns: Row) -> pd.DataFrame:
    """Return the DataFrame for a job's `results.csv`, with one row for each dict in `rows`.

    `constant_columns` has the values that all rows share, such as the data set's name. The columns
    `dataset`, `method`, `metric` and `value` come first.
    """
    table = pd.DataFrame([constant_columns | row for row in rows], dtype=object)
    table = table.astype({"value": float})
    return table[LEADING_COLUMNS + [name for name in table if name not in LEADING_COLUMNS]]
