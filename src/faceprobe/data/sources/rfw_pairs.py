"""Reads the verification pairs of Racial Faces in-the-Wild (RFW): one list for each race."""

from pathlib import Path

import numpy as np

from faceprobe.data.sources.pairs import PairList
from faceprobe.data.sources.text_pairs import read_text_pairs
from faceprobe.errors import require

RFW_SUBGROUP_COLUMN = "race"
_RACES = ("African", "Asian", "Caucasian", "Indian")


def find_rfw_protocol(root: Path) -> Path:
    """Return RFW's directory `txts`, which is in `root` or in its subdirectory `test`."""
    matches = [path for path in (root / "txts", root / "test/txts") if path.is_dir()]
    require(
        matches,
        f"There is no directory txts or test/txts under {root}. Set dataset.root to the directory "
        "that contains the extracted RFW (Racial Faces in-the-Wild) test set.",
    )
    return matches[0]


def is_rfw_list(path: Path) -> bool:
    """Return whether `path` is RFW's directory `txts`, or the list of one race inside it."""
    path = path.resolve()
    if path.is_dir():
        return path.name == "txts"
    return any(path.match(f"txts/{race}/{race}_pairs.txt") for race in _RACES)


def read_rfw_pairs(path: Path) -> tuple[PairList, Path]:
    """Read the lists of all races in RFW's directory `path`, or the single list `path`.

    Returns:
        The pairs, and the directory to which their image paths are relative. Each pair has the
        attribute `race`, and fold k consists of fold k of each race.
    """
    path = path.resolve()
    directory = path if path.is_dir() else path.parents[1]
    races = _RACES if path.is_dir() else [path.parent.name]
    lists = {race: read_text_pairs(directory / race / f"{race}_pairs.txt")[0] for race in races}
    pairs = PairList(
        [(f"{race}/{a}", f"{race}/{b}") for race in races for a, b in lists[race].names],
        np.concatenate([item.is_genuine for item in lists.values()]),
        np.concatenate([item.folds for item in lists.values()]),
        attributes={RFW_SUBGROUP_COLUMN: [race for race in races for _ in lists[race].names]},
    )
    return pairs, directory.parent / "data"
