"""Reads the lists of images, templates and galleries in InsightFace's packaging of IJB-B and IJB-C.

A template is a set of images of one identity. A medium is one photo, or the frames of one video.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from faceprobe.data.records import Record
from faceprobe.data.sources.landmark_columns import compute_landmark_box
from faceprobe.data.sources.tables import iter_table, read_text
from faceprobe.errors import UserError, require

MAX_TEMPLATE_ID = 10**8  # Template IDs index a lookup table.


@dataclass(frozen=True)
class IJBFiles:
    """The paths of one IJB set.

    Attributes:
        root: The directory that contains `meta` and `loose_crop`.
        prefix: The start of each list's file name, such as `ijbc`.
    """

    root: Path
    prefix: str

    @classmethod
    def locate(cls, root: Path, name: str) -> IJBFiles:
        """Find the set `name` in `root`, or in a subdirectory such as `IJBC`."""
        for directory in (root, root / name.upper()):
            if (directory / "meta").is_dir() and (directory / "loose_crop").is_dir():
                return cls(directory, name)
        raise UserError(
            f"{root} does not contain the directories meta and loose_crop. Set dataset.root to "
            f"the directory {name.upper()} of InsightFace's packaging."
        )

    def get_list_path(self, suffix: str) -> Path:
        """Return the path of the list whose name ends in `suffix`, such as `face_tid_mid.txt`."""
        return self.root / "meta" / f"{self.prefix}_{suffix}"

    def find_gallery_paths(self) -> list[Path]:
        """Return the paths of the two 1:N gallery lists: G1 and G2, or S1 and S2."""
        pattern = self.get_list_path("1N_gallery_[GS][12].csv")
        paths = sorted(pattern.parent.glob(pattern.name))
        require(
            len(paths) == 2,
            f"Identification needs two gallery lists, but {len(paths)} files match {pattern}.",
        )
        return paths


@dataclass(frozen=True)
class ImageList:
    """The N images of an IJB set, in the order of its lists.

    Attributes:
        names: (N,) each image's file name in `loose_crop`.
        landmarks: (N, 10) the x and y of the eyes, the nose and the mouth corners.
        detector_scores: (N,) the face detector's confidence.
        template_ids: (N,) int64, the ID of each image's template.
        media_ids: (N,) int64, the ID of each image's medium.
    """

    names: np.ndarray
    landmarks: np.ndarray
    detector_scores: np.ndarray
    template_ids: np.ndarray
    media_ids: np.ndarray

    def select(self, mask: np.ndarray) -> ImageList:
        """Return the images where the (N,) bool `mask` is true."""
        return ImageList(*(column[mask] for column in vars(self).values()))

    def build_records(self, root: Path, identities: Sequence[str]) -> list[Record]:
        """Return a `Record` for each image under `root`, labeled with its item of `identities`."""
        directory, points = root / "loose_crop", map(tuple, self.landmarks.tolist())
        return [
            Record(directory, name, identity, box=compute_landmark_box(xy), landmarks=xy)
            for name, identity, xy in zip(self.names, identities, points, strict=True)
        ]


def read_image_list(files: IJBFiles) -> ImageList:
    """Read the landmark list and the template list of `files`, and join them by row number."""
    landmark_path = files.get_list_path("name_5pts_score.txt")
    template_path = files.get_list_path("face_tid_mid.txt")
    names, numbers = _read_columns(landmark_path, 11, "ten landmark coordinates and a score")
    template_names, ids = _read_columns(template_path, 2, "a template ID and a media ID")
    require(
        len(names) == len(ids),
        f"{landmark_path} lists {len(names):,} images, but {template_path.name} lists "
        f"{len(ids):,}. They must list the same images.",
    )
    require(
        np.array_equal(names, template_names) or set(names) != set(template_names),
        f"{landmark_path} and {template_path.name} list the images in different orders. They "
        "are joined by row number, so restore their original order.",
    )
    require(
        (ids == ids.round()).all() and ids[:, 0].min() >= 0 and ids[:, 0].max() <= MAX_TEMPLATE_ID,
        f"{template_path}: IDs must be integers, and template IDs from 0 to {MAX_TEMPLATE_ID:,}.",
    )
    return ImageList(names, numbers[:, :10], numbers[:, 10], *ids.T.astype(np.int64, order="C"))


def read_template_subjects(path: Path) -> dict[int, str]:
    """Return the subject ID of each template ID in a 1:N gallery or probe list."""
    subjects: dict[int, str] = {}
    for line_number, row in iter_table(path, ("template_id", "subject_id")):
        template, subject = row["template_id"], row["subject_id"]
        if not (template.isdecimal() and subject.isdecimal()):
            raise UserError(f"{path}, line {line_number}: the IDs must be integers.")
        if subjects.setdefault(int(template), subject) != subject:
            raise UserError(f"{path}, line {line_number}: template {template} has two subjects.")
    require(subjects, f"{path} lists no templates.")
    return subjects


def _read_columns(path: Path, number_count: int, description: str) -> tuple[np.ndarray, np.ndarray]:
    """Read lines of a file name and `number_count` numbers, as (N,) and (N, number_count) arrays.

    `description` names the numbers in error messages.
    """
    message = f"{path} needs a file name, {description} on each line, separated by spaces"
    dtypes = {0: object} | dict.fromkeys(range(1, number_count + 1), float)
    content = io.BytesIO(read_text(path).encode())
    try:
        table = pd.read_csv(content, sep=r"\s+", header=None, dtype=dtypes)
    except ValueError as error:
        raise UserError(f"{message}: {str(error).strip()}.") from error
    require(table.shape[1] == number_count + 1, f"{message}, but has {table.shape[1]} columns.")
    names, numbers = table[0].to_numpy(), table.iloc[:, 1:].to_numpy()
    is_complete = np.isfinite(numbers).all(axis=1)
    require(is_complete.all(), f"{message}. See the line of {names[is_complete.argmin()]}.")
    return names, numbers
