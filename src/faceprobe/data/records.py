"""Types that describe a data set's image files without decoding them: paths, labels and boxes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from faceprobe.data.images import Photo, read_photo

# These are values of the `reason` column of `left_out.csv`.
NO_FACE_REASON = "no face found"
UNKNOWN_FORMAT_REASON = "not an image of a known format"
IDENTITY_MISMATCH_REASON = "no face in it matches its identity"
EXCLUDE_PATTERN_REASON = "matches dataset.exclude"

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "gallery": "gallery",
    **dict.fromkeys(("probe", "probes", "query"), "probe"),
}

type Landmarks = tuple[float, ...]  # The x and y of the eyes, the nose and the mouth corners.


class Box(NamedTuple):
    """An axis-aligned rectangle with top-left corner (x, y), in pixels after EXIF rotation."""

    x: float
    y: float
    width: float
    height: float

    def scale(self, factor: float) -> Box:
        """Return the box with its position and size multiplied by `factor`."""
        return Box(*(value * factor for value in self))

    @property
    def center(self) -> tuple[float, float]:
        """The (x, y) coordinates of the box's center."""
        return self.x + self.width / 2, self.y + self.height / 2

    def clip_to(self, frame: Box) -> Box:
        """Return the part of this box inside `frame`, an image's bounds with its corner at (0, 0).

        If the two do not overlap, the width or the height of the result is 0 or negative.
        """
        left, top = max(self.x, 0), max(self.y, 0)
        right = min(self.x + self.width, frame.width)
        bottom = min(self.y + self.height, frame.height)
        return Box(left, top, right - left, bottom - top)

    def contains(self, x: float, y: float) -> bool:
        """Return whether the point (`x`, `y`) is inside the box or on its border."""
        return self.x <= x <= self.x + self.width and self.y <= y <= self.y + self.height


@dataclass(frozen=True, slots=True)
class Record:
    """The path and annotations of one labeled image of a data set, without its pixels.

    Attributes:
        root: The data set's directory.
        name: The path relative to `root`, with forward slashes.
        identity: The name of the person in the image, which is its class label.
        split: `train`, `val`, `test`, `gallery` or `probe`, if the data set has a predefined split.
        group: An identifier of related images, such as one video's frames, or None. Images with the
            same group are never divided between the training and validation sets.
        box: The face's bounding box, if the data set supplies one.
        landmarks: The x and y of the eyes, nose and mouth corners, if the data set supplies them.
            `box` is then set too.
        attribute_names: The names of a manifest's columns, such as `sex`, apart from the path, the
            box and the landmarks. All its records share one tuple.
        attribute_values: This image's cells in those columns.
    """

    root: Path
    name: str
    identity: str
    split: str | None = None
    group: str | None = None
    box: Box | None = None
    landmarks: Landmarks | None = None
    attribute_names: tuple[str, ...] = ()
    attribute_values: tuple[str, ...] = ()

    @property
    def attributes(self) -> dict[str, str]:
        """The image's cells in a manifest, by column name. Empty for any other data set."""
        return dict(zip(self.attribute_names, self.attribute_values, strict=True))

    @property
    def path(self) -> Path:
        """The path of the image file."""
        return self.root / self.name

    @property
    def content_digest(self) -> str | None:
        """None for an image file, which is identified by hashing the file.

        A subclass whose image has no file, such as a synthetic image, returns the image's digest.
        """
        return None

    def read_photo(self) -> Photo:
        """Decode the image file to uint8 pixels, or raise `UnreadableImageError`."""
        return read_photo(self.path)


class ExcludedImage(NamedTuple):
    """A file in a data set's directory that is left out of the data set, with the reason.

    Attributes:
        path: The path relative to the data set's root.
        reason: Why it is excluded.
        is_data_loss: Whether it counts toward `dataset.max_left_out`, the largest fraction of the
            images that may be excluded. False for a non-image file or a duplicate of a kept image.
    """

    path: str
    reason: str
    is_data_loss: bool = True


def make_distractor_identity(name: str) -> str:
    """Return an identity for the unlabeled gallery image `name`, which no other image has."""
    return f"distractor {name}"


def get_exclusion_category(reason: str) -> str:
    """Remove the file-specific details from an exclusion `reason`, so that reasons can be counted.

    For example, "duplicate of a.jpg" becomes "duplicate".
    """
    return re.sub(r":.*|(?<=duplicate) of .*|(?<=version) of .*", "", reason)
