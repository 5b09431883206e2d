"""Reads user-supplied text and CSV files, including those exported from spreadsheets.

A byte order mark, title rows above the header, and several column separators are accepted.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from faceprobe.errors import UserError, require

# Memory depends on the numbers of lines and cells more than on the size, so all three are limited.
MAX_TEXT_FILE_BYTES = 500_000_000
MAX_LINE_COUNT = 5_000_000
MAX_CELL_COUNT = 30_000_000
_SEPARATORS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 50
_BLOCK_LENGTH = 2**20

type TableRow = tuple[int, dict[str, str]]  # The line number, and the cells by column name.


def check_file_size(path: Path) -> None:
    """Raise `UserError` if the text file at `path` has more than `MAX_TEXT_FILE_BYTES`."""
    require(
        path.stat().st_size <= MAX_TEXT_FILE_BYTES,
        f"{path} is above the size limit of 500 MB for a text or CSV file.",
    )


def read_text(path: Path) -> str:
    """Return the UTF-8 text in `path`. Raises `UserError` if it is unreadable or too large."""
    with _open_text(path) as file:
        _count_lines(path, file)
        return file.read()


def read_table(path: Path, required: Sequence[str]) -> list[TableRow]:
    """Return the rows that `iter_table` yields for `path` and the `required` columns, as a list."""
    return list(iter_table(path, required))


def iter_table(path: Path, required: Sequence[str]) -> Iterator[TableRow]:
    """Yield (line number, cells by column name) for each row of the CSV file at `path`.

    Column names are converted to lower case, and cells are strings. The header is the first row
    that has all the `required` column names, separated by commas, semicolons, tabs or `|`. Rows
    above the header, empty rows and repeated header rows are skipped.
    """
    with _open_text(path) as file:
        line_count = _count_lines(path, file)
        separator, header, header_index = _find_header(path, file.read(_BLOCK_LENGTH), required)
        file.seek(0)
        separator_count = sum(block.count(separator) for block in _iter_blocks(file))
        require(
            max(line_count * len(header), separator_count) <= MAX_CELL_COUNT,
            f"{path} is above the limit of {MAX_CELL_COUNT:,} cells for a CSV file. Remove the "
            "columns that are not needed.",
        )
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        for cells in islice(reader, header_index + 1, None):
            if row := _parse_row(cells, header, required, f"{path}, line {reader.line_num}"):
                yield reader.line_num, row


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as UTF-8 text, and translate errors in reading it to `UserError`."""
    try:
        check_file_size(path)
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise UserError(f"{path} is not a valid CSV: {error}.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _iter_blocks(file: TextIO) -> Iterator[str]:
    """Yield the text of `file` in blocks, and then rewind it."""
    yield from iter(partial(file.read, _BLOCK_LENGTH), "")
    file.seek(0)


def _count_lines(path: Path, file: TextIO) -> int:
    """Return the number of line breaks in `file`, or raise if it has too many or is binary."""
    line_count = 0
    for block in _iter_blocks(file):
        if "\0" in block:
            raise UnicodeError
        line_count += block.count("\n")
        require(
            line_count <= MAX_LINE_COUNT,
            f"{path} is above the limit of {MAX_LINE_COUNT:,} lines for a text or CSV file.",
        )
    return line_count


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, list[str], int]:
    """Return the separator, the column names and the header's row index, from the leading text."""
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for index, cells in enumerate(islice(reader, _MAX_HEADER_SEARCH_ROWS)):
            header = list(map(_normalize_column_name, cells))
            if set(required) <= set(header):
                repeated = sorted(name for name, n in Counter(header).items() if name and n > 1)
                require(
                    not repeated, f"{path} has two columns named {', '.join(repeated)}. Remove one."
                )
                return separator, header, index
    raise UserError(f"{path} needs a header row with the columns {' and '.join(required)}.")


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _parse_row(
    raw_cells: list[str], header: list[str], required: Sequence[str], location: str
) -> dict[str, str] | None:
    """Return the stripped cells by column name, or None for an empty row or a repeated header."""
    cells = [cell.strip() for cell in raw_cells]
    is_header = len(cells) == len(header) and all(
        _normalize_column_name(cell) == name for cell, name in zip(cells, header, strict=True)
    )
    if is_header or not any(cells):
        return None
    named_cells = zip(header, raw_cells, strict=False)
    require(
        not any("\n" in cell for name, cell in named_cells if name in required),
        f"{location}: a quoted cell that starts on an earlier line continues to this line. "
        "Add the missing closing quote, or remove the line break from the cell.",
    )
    require(
        not any(cells[len(header) :]),
        f"{location}: more cells than the {len(header)} columns in the header row. Put double "
        "quotes around any cell that contains the column separator, such as a comma.",
    )
    return dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
