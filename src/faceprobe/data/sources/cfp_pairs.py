"""Reads the verification pairs of the Celebrities in Frontal-Profile (CFP) data set.

Both its frontal-profile (FP) and frontal-frontal (FF) protocols are read from the original files.
"""

from pathlib import Path, PurePosixPath

import numpy as np

from faceprobe.data.sources.layouts import list_files
from faceprobe.data.sources.pairs import PairList
from faceprobe.data.sources.tables import read_text
from faceprobe.errors import UserError, require


def find_cfp_protocol(root: Path) -> Path:
    """Find the CFP data set's `Protocol/Split/FP` directory, at any depth under `root`.

    That directory defines the frontal-profile verification pairs. Raises `UserError` if it is
    absent.
    """
    matches = sorted(root.glob("**/Protocol/Split/FP"))
    require(
        matches,
        f"There is no Protocol/Split/FP directory under {root}. Set dataset.root to the directory "
        "that contains the extracted CFP (Celebrities in Frontal-Profile) data set.",
    )
    return matches[0]


def read_cfp_pairs(directory: Path) -> tuple[PairList, Path]:
    """Read the verification pairs of the Celebrities in Frontal-Profile (CFP) data set.

    Args:
        directory: CFP's `Protocol/Split/FP` (frontal-profile) or `Protocol/Split/FF`
            (frontal-frontal) directory.

    Returns:
        The pairs, and the directory to which their image paths are relative.
    """
    directory = directory.resolve()
    require(
        directory.name in ("FP", "FF"),
        f"Cannot read verification pairs from the directory {directory}. Specify a pair list "
        "file, CFP's Protocol/Split/FP or Protocol/Split/FF directory, or RFW's txts directory.",
    )
    protocol_directory, root = directory.parents[1], directory.parents[2]
    files_by_key = {_get_path_key(name): name for name in list_files(root)}
    first_images, second_images = (
        _read_numbered_image_list(protocol_directory / f"Pair_list_{view}.txt", files_by_key)
        for view in directory.name
    )
    names, is_genuine, folds = [], [], []
    for fold_directory in sorted(path.parent for path in directory.glob("[0-9]*/same.txt")):
        for filename in ("same.txt", "diff.txt"):
            path = fold_directory / filename
            for line in read_text(path).split():
                first, _, second = line.partition(",")
                require(
                    first in first_images and second in second_images,
                    f"{path}: '{line}' must be two comma-separated image numbers that are listed "
                    f"in the Pair_list_*.txt files in {protocol_directory}.",
                )
                names.append((first_images[first], second_images[second]))
                is_genuine.append(filename == "same.txt")
                folds.append(int(fold_directory.name))
    return PairList(names, np.array(is_genuine, bool), np.array(folds)), root


def _read_numbered_image_list(
    path: Path, files_by_key: dict[tuple[str, ...], str]
) -> dict[str, str]:
    lines = (line.split(maxsplit=1) for line in read_text(path).splitlines() if line.strip())
    try:
        return {number: files_by_key[_get_path_key(name.strip())] for number, name in lines}
    except KeyError as error:
        raise UserError(
            f"{path} lists the image {'/'.join(error.args[0])}, which is missing from the CFP "
            "data set's directory."
        ) from error
    except ValueError as error:
        raise UserError(
            f"{path} must have an image number and an image path on each line."
        ) from error


def _get_path_key(name: str) -> tuple[str, ...]:
    """Return the last three components of a CFP image path: (identity, pose, file name).

    They identify the image even in copies of the data set that have other parent directories.
    """
    return PurePosixPath(name.replace("\\", "/")).parts[-3:]
