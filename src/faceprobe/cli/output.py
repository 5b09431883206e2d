"""Prints command results, tables and errors to the terminal.

Text is never parsed as Rich markup, so names that contain square brackets are printed unchanged.
"""

import os
import sys
import traceback

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from faceprobe.commands.result import Result
from faceprobe.errors import describe_error, is_user_error
from faceprobe.reporting.tables import Table


def print_result(result: Result, *, show_caption: bool = True) -> None:
    """Print the tables and text lines in `result.summary` to standard output.

    If `show_caption` is true, each table is preceded by its caption.
    """
    for item in result.summary:
        if isinstance(item, Table):
            print_table(item, show_caption=show_caption)
        else:
            print(item)


def print_error(error: Exception) -> None:
    """Print the message of `error` to standard error, after its traceback if it is unexpected.

    For an error caused by invalid user input, the traceback is printed only if the environment
    variable HYDRA_FULL_ERROR is 1.
    """
    if not is_user_error(error) or os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exception(error)
    print(f"error: {describe_error(error)}", file=sys.stderr)


def print_table(table: Table, *, show_caption: bool = True) -> None:
    """Print `table` to standard output, truncated to `table.max_printed_row_count` rows.

    If `show_caption` is true, the table's caption is printed above it.
    """
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in table.columns:
        is_numeric = table.is_numeric(column)
        grid.add_column(Text(column), justify="right" if is_numeric else "left", overflow="fold")
    for cells in table.format_cells()[: table.max_printed_row_count]:
        grid.add_row(*(Text(cell.text, "bold" if cell.is_best else "") for cell in cells))
    console = Console()
    console.width = console.width if console.is_terminal else 1000
    if show_caption:
        print(f"\n{table.caption}" if table.caption else "")
    console.print(grid)
    if omitted_count := len(table.rows) - grid.row_count:
        print(f"... and {omitted_count:,} more rows, in the files below")
