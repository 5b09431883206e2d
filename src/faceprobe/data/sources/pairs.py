"""Defines a list of image pairs for face verification, its default folds and its name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from faceprobe.data.records import Landmarks
from faceprobe.errors import require

DEFAULT_FOLD_COUNT = 10  # For a list that defines no folds.
IS_GENUINE_BY_LABEL = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "same"), True),
    **dict.fromkeys(("0", "0.0", "-1", "-1.0", "false", "no", "n", "different"), False),
}
# The keys are the lower-case stems of the files as they are published.
_BENCHMARK_NAMES = {
    "04_final_protocol_30_years": "agedb_30",
    "bfw-v0.1.5-datatable": "bfw",
    "pair_sllfw": "sllfw",
    **{
        stem: name
        for name in ("calfw", "cplfw", "xqlfw")
        for stem in (f"pairs_{name}", f"{name}_pairs")
    },
}


@dataclass(frozen=True)
class PairList:
    """P image pairs for face verification, each labeled as the same or different identities.

    Attributes:
        names: The two relative image paths of each pair.
        is_genuine: A (P,) bool array that is True where both images show the same identity.
        folds: A (P,) array with the number or the name of each pair's cross-validation fold.
        landmarks: For each pair, the five-point facial landmarks of its two images, with None for
            an image that has none. None if the list has no landmarks.
        attributes: The list's other columns, such as a demographic group, by lower-case name. Each
            has the text of P cells.
    """

    names: list[tuple[str, str]]
    is_genuine: np.ndarray
    folds: np.ndarray
    landmarks: list[tuple[Landmarks | None, ...]] | None = None
    attributes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        genuine_count, impostor_count = self.is_genuine.sum(), (~self.is_genuine).sum()
        require(
            min(genuine_count, impostor_count) >= 2,
            "Verification needs at least two genuine pairs (same identity) and two impostor pairs "
            f"(different identities). The pair list has {genuine_count} genuine and "
            f"{impostor_count} impostor pairs.",
        )

    @classmethod
    def with_default_folds(
        cls, names: list[tuple[str, str]], is_genuine: Sequence[bool] | np.ndarray
    ) -> PairList:
        """Return the pairs `names`, labeled by `is_genuine`, in `assign_stratified_folds` folds."""
        labels = np.array(is_genuine, bool)
        return cls(names, labels, assign_stratified_folds(labels))


def assign_stratified_folds(is_genuine: np.ndarray) -> np.ndarray:
    """Return a cross-validation fold index for each verification pair, with up to ten folds.

    Fold k has the k-th tenth of the genuine pairs, as marked by `is_genuine`, and the k-th tenth of
    the impostor pairs. These are the published folds both of a list that has its folds in sequence,
    as LFW's does, and of one that has all genuine pairs first, as CPLFW's does.
    """
    fold_count = min(DEFAULT_FOLD_COUNT, is_genuine.sum(), (~is_genuine).sum())
    folds = np.zeros(len(is_genuine), np.int64)
    for mask in (is_genuine, ~is_genuine):
        folds[mask] = np.arange(mask.sum()) * fold_count // max(mask.sum(), 1)
    return folds


def get_pair_list_name(path: Path) -> str:
    """Return the name under which scores on the verification pairs at `path` are reported.

    It is the benchmark's name for a published list, such as `cplfw` or `cfp_fp`, and otherwise the
    file's stem.
    """
    if path.is_dir() and (directory_name := path.resolve().name) in ("FP", "FF", "txts"):
        return "rfw" if directory_name == "txts" else f"cfp_{directory_name.lower()}"
    return "cfp_fp" if path == Path("cfp") else _BENCHMARK_NAMES.get(path.stem.lower(), path.stem)


def is_bin_format(path: Path) -> bool:
    """Return whether `path` ends in `.bin`, the extension of InsightFace's verification files."""
    return path.suffix.lower() == ".bin"
