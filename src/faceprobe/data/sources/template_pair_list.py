"""Parses a list of template pairs. IJB-C's has 15.7 million lines, so the parser is compiled."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import njit

from faceprobe.data.sources.ijb import MAX_TEMPLATE_ID
from faceprobe.data.sources.tables import check_file_size
from faceprobe.errors import UserError, require

_ZERO, _NINE, _LINE_FEED, _CARRIAGE_RETURN = b"09\n\r"
_SEPARATORS = tuple(b" \t,;")
_MIN_LINE_LENGTH = len("1 2 0\n")


class TemplatePairs(NamedTuple):
    """P pairs of templates.

    Attributes:
        first: (P,) int32, the index of each pair's first template.
        second: (P,) int32, the index of its second template.
        is_genuine: (P,) bool, whether both are of one identity.
    """

    first: np.ndarray
    second: np.ndarray
    is_genuine: np.ndarray


def read_template_pairs(path: Path, template_ids: np.ndarray) -> TemplatePairs:
    """Read lines of two template IDs and a label, 1 for a genuine pair and 0 for an impostor pair.

    The result has indices into `template_ids`, the (T,) distinct IDs of the known templates.
    """
    check_file_size(path)
    content = path.read_bytes().removeprefix(BOM_UTF8)
    indices_by_id = np.full(template_ids.max() + 1, -1, np.int32)
    indices_by_id[template_ids] = np.arange(len(template_ids))
    capacity = len(content) // _MIN_LINE_LENGTH + 1  # Unwritten pages take no memory.
    first, second, labels = (np.empty(capacity, dtype) for dtype in (np.int32, np.int32, bool))
    text = np.frombuffer(content, np.uint8)
    pair_count, end = _parse_lines(text, indices_by_id, first, second, labels)
    if end <= len(content):
        line_number = len(content[:end].splitlines()) + 1
        line = content[end : end + 60].splitlines()[0].decode(errors="replace")
        raise UserError(
            f"{path}, line {line_number}: expected two template IDs that the list of images has, "
            f"and then 1 or 0, but got {line!r}."
        )
    pairs = TemplatePairs(first[:pair_count], second[:pair_count], labels[:pair_count])
    require(
        0 < np.count_nonzero(pairs.is_genuine) < pair_count,
        f"{path} must list both genuine pairs (1) and impostor pairs (0).",
    )
    return pairs


@njit(cache=True)
def _parse_lines(
    text: np.ndarray,
    indices_by_id: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    labels: np.ndarray,
) -> tuple[int, int]:
    """Parse the bytes `text` into the arrays `first`, `second` and `labels`.

    Returns:
        The number of pairs, and the offset of the first invalid line or else `len(text) + 1`.
    """
    pair_count = field_count = line_start = first_id = second_id = label = 0
    number = -1  # The value of the digits so far, or -1 between numbers.
    for offset in range(len(text) + 1):
        byte = text[np.uint64(offset)] if offset < len(text) else _LINE_FEED
        if _ZERO <= byte <= _NINE and number <= MAX_TEMPLATE_ID:
            number = 10 * max(number, 0) + byte - _ZERO
            continue
        if number >= 0:
            first_id, second_id, label, number = second_id, label, number, -1
            field_count += 1
        if byte in (_LINE_FEED, _CARRIAGE_RETURN):
            if field_count:
                if field_count != 3 or label > 1 or max(first_id, second_id) >= len(indices_by_id):
                    break
                first[pair_count] = indices_by_id[first_id]
                second[pair_count] = indices_by_id[second_id]
                labels[pair_count] = label
                if min(first[pair_count], second[pair_count]) < 0:
                    break
                pair_count += 1
            field_count, line_start = 0, offset + 1
        elif byte not in _SEPARATORS:
            break
    return pair_count, line_start
