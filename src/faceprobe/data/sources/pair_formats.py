"""Reads a verification pair list in any supported format, and locates its images."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from faceprobe.data.records import Landmarks, Record
from faceprobe.data.sources.agedb_pairs import read_agedb_pairs
from faceprobe.data.sources.cfp_pairs import find_cfp_protocol, read_cfp_pairs
from faceprobe.data.sources.datasets import DatasetConfig, find_records
from faceprobe.data.sources.landmark_columns import compute_landmark_box
from faceprobe.data.sources.layouts import list_files, resolve_unicode_path
from faceprobe.data.sources.packed_pairs import read_packed_pairs
from faceprobe.data.sources.pair_images import (
    find_image_directory,
    find_image_file,
    match_dataset_records,
)
from faceprobe.data.sources.pairs import PairList, get_pair_list_name, is_bin_format
from faceprobe.data.sources.rfw_pairs import find_rfw_protocol, is_rfw_list, read_rfw_pairs
from faceprobe.data.sources.table_pairs import find_pair_columns, read_table_pairs
from faceprobe.data.sources.text_pairs import read_text_pairs
from faceprobe.errors import require
from faceprobe.storage.downloads import Download

LFW_PAIRS_DOWNLOAD = Download(
    "https://ndownloader.figshare.com/files/5976006",
    "sha256:ea42330c62c92989f9d7c03237ed5d591365e89b3e649747777b70e692dc1592",
    "pairs.txt",
)
DATASETS_WITH_PAIRS = ("lfw", "cfp", "rfw")
# These benchmarks have images of their own, and all but AgeDB reuse the names of LFW's files.
_BENCHMARKS_WITH_IMAGES = ("agedb_30", "calfw", "cplfw", "xqlfw")
_LFW_NAME_PATTERN = re.compile(r"_\d{4}(\.\w+)?$")
log = logging.getLogger(__name__)

type RecordPairs = list[list[Record]]


def locate_default_pairs(dataset: DatasetConfig, data_dir: Path) -> Path:
    """Return the path of the official verification pair list of `dataset`: LFW, CFP or RFW.

    LFW's list is downloaded into `data_dir` if it is not in the data set's directory.
    """
    require(
        dataset.name in DATASETS_WITH_PAIRS,
        f"dataset={dataset.name} has no default list of verification pairs; only LFW, CFP and RFW "
        "do. To name a file that lists the image pairs to compare, set pairs=FILE.",
    )
    root = dataset.resolve_root(data_dir)
    if dataset.name != "lfw":
        return find_cfp_protocol(root) if dataset.name == "cfp" else find_rfw_protocol(root)
    names = [name for name in list_files(root) if Path(name).name == LFW_PAIRS_DOWNLOAD.filename]
    return root / names[0] if names else LFW_PAIRS_DOWNLOAD.fetch(data_dir / "lfw_pairs")


def is_self_contained(path: Path) -> bool:
    """Return whether the pair list at `path` locates its images without `dataset.root`.

    That holds for a `.bin` file and for the protocols of CFP and RFW.
    """
    return is_bin_format(path) or path.is_dir() or is_rfw_list(path)


def may_refer_to_dataset(path: Path, dataset: DatasetConfig) -> bool:
    """Return whether the images of the pair list at `path` may be looked up in `dataset`."""
    return not is_self_contained(path) and (
        dataset.layout == "manifest" or not find_pair_columns(path)
    )


def is_lfw_pairs_file(path: Path) -> bool:
    """Return whether `path` has the name and the format of LFW's `pairs.txt`."""
    has_name = path.name == LFW_PAIRS_DOWNLOAD.filename
    return has_name and not find_pair_columns(path) and read_text_pairs(path)[1]


def read_pair_list(
    path: Path, dataset: DatasetConfig, data_dir: Path
) -> tuple[PairList, RecordPairs]:
    """Read the verification pair list at `path`, without decoding any image.

    Args:
        path: A text, CSV, `.mat` or `.bin` file, or a protocol directory of CFP or RFW.
        dataset: The data set in which to look for the images of a text, CSV or `.mat` file.
        data_dir: The directory that contains the data set if `dataset.root` is not set.

    Returns:
        The pairs, and the `Record` of both images of each pair.
    """
    require(path.exists(), f"There is no pair list at {path}.")
    require(
        path.suffix.lower() not in (".pkl", ".pickle"),
        f"{path} is a pickle, which is not loaded because it could execute code. Use the CSV "
        "version of this pair list.",
    )
    if is_bin_format(path):
        return read_packed_pairs(path)
    if is_self_contained(path):
        pairs, root = read_rfw_pairs(path) if is_rfw_list(path) else read_cfp_pairs(path)
        return _attach_records(pairs, lambda name: Record(root, name, ""))
    if path.suffix.lower() == ".mat":
        pairs, is_lfw_format = read_agedb_pairs(path), False
    elif columns := find_pair_columns(path):
        pairs = read_table_pairs(path, columns)
        if dataset.layout != "manifest":
            return _attach_records(pairs, _locate_table_images(pairs, path, dataset))
        is_lfw_format = False
    else:
        pairs, is_lfw_format = read_text_pairs(path)
    return _attach_records(pairs, _locate_images(pairs, path, dataset, data_dir, is_lfw_format))


def _list_image_names(pairs: PairList) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(pairs.names)))


def _list_search_directories(path: Path, dataset: DatasetConfig) -> list[Path]:
    if not dataset.root:
        return [path.parent]
    root = Path(dataset.root).expanduser()
    require(root.exists(), f"There is no directory or file at dataset.root={dataset.root}.")
    return [root, path.parent]


def _find_image_root(names: list[str], directories: list[Path], path: Path) -> Path | None:
    root = find_image_directory(names, directories)
    if root and root != directories[0]:
        log.info("Reading the images of %s from %s.", path.name, root)
    return root


def _locate_table_images(
    pairs: PairList, path: Path, dataset: DatasetConfig
) -> Callable[[str], Record]:
    """Return a function from a path in a CSV file to its record. The path must be exact."""
    directories = _list_search_directories(path, dataset)
    root = _find_image_root(_list_image_names(pairs), directories, path) or directories[0]
    return lambda name: Record(root, resolve_unicode_path(root, name), "")


def _locate_images(
    pairs: PairList, path: Path, dataset: DatasetConfig, data_dir: Path, is_lfw_format: bool
) -> Callable[[str], Record]:
    """Return a function from an image's name in the list at `path` to its record.

    The images are under `dataset.root`, beside the list, or else in the data set. A list in LFW's
    format is looked up only in the data set, as is any list if the data set is a manifest. A
    benchmark that has images of its own is looked up beside its list first, and never in LFW.
    """
    names, directories = _list_image_names(pairs), _list_search_directories(path, dataset)
    has_images = get_pair_list_name(path) in _BENCHMARKS_WITH_IMAGES
    if dataset.layout == "manifest" or (is_lfw_format and not has_images):
        directories = []
    elif has_images:
        # If it is ambiguous beside the list, `dataset.root` selects one of the subdirectories.
        is_nested = directories[0].resolve().is_relative_to(path.parent.resolve())
        directories = directories if is_nested else directories[::-1]
    if root := _find_image_root(names, directories, path):
        return lambda name: Record(root, find_image_file(root, name) or name, "")
    # LFW is the default data set, which must not be downloaded for a list of other images.
    is_foreign = dataset.name == "lfw" and not _LFW_NAME_PATTERN.search(names[0])
    require(
        not (directories and (has_images or is_foreign)),
        f"The images of {path}, such as {names[0]}, are not beside it or in a subdirectory there. "
        "Move the list to its images, or set dataset.root to their directory.",
    )
    return match_dataset_records(names, find_records(dataset, data_dir)[0], path).__getitem__


def _attach_records(
    pairs: PairList, locate_image: Callable[[str], Record]
) -> tuple[PairList, RecordPairs]:
    """Return `pairs` with the paths of the located files as its names, and each pair's records."""

    @cache
    def make_record(name: str, landmarks: Landmarks | None) -> Record:
        record = replace(locate_image(name), split=None, group=None)
        if landmarks is None:
            return record
        return replace(record, box=compute_landmark_box(landmarks), landmarks=landmarks)

    landmark_pairs = pairs.landmarks or [(None, None)] * len(pairs.names)
    record_pairs = [
        list(map(make_record, names, landmarks, strict=True))
        for names, landmarks in zip(pairs.names, landmark_pairs, strict=True)
    ]
    names = [(first.name, second.name) for first, second in record_pairs]
    return replace(pairs, names=names), record_pairs
