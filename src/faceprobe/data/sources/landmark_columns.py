"""Parses and validates five-point facial landmarks in a CSV row of a manifest or a pair list."""

import re

import numpy as np

from faceprobe.data.preprocessing.alignment import (
    ARCFACE_TEMPLATE,
    estimate_similarity_transform,
    transform_points,
)
from faceprobe.data.records import Box, Landmarks
from faceprobe.errors import UserError, require

# These are CelebA's names. Left and right refer to the image, not to the subject.
_LANDMARK_NAMES = ("lefteye", "righteye", "nose", "leftmouth", "rightmouth")
_LANDMARK_COLUMNS = [point + axis for point in _LANDMARK_NAMES for axis in "xy"]
# In pixels of the 112 x 112 template. Shuffled points have a mean error of about 23.
_MAX_ALIGNMENT_ERROR = 19


def is_landmark_column(name: str) -> bool:
    """Return whether `read_landmarks` reads the column `name` of a manifest."""
    return name.replace("_", "") in ("landmarks", *_LANDMARK_COLUMNS)


def read_landmarks(row: dict[str, str], location: str, suffix: str = "") -> Landmarks | None:
    """Parse the five facial landmarks (eyes, nose and mouth corners) in one CSV row.

    They are either ten numbers in a `landmarks` column, or ten columns such as `lefteye_x`.

    Args:
        row: The row's cells, by lower-case column name.
        location: The file name and line number, for error messages.
        suffix: Appended to each column name. In a list of image pairs, "1" or "2" selects the
            image.

    Returns:
        The ten pixel coordinates (x1, y1, ..., x5, y5), or None if the row has no landmarks.
    """
    cells = {name.replace("_", ""): cell for name, cell in row.items()}
    if text := cells.get(f"landmarks{suffix}"):
        # A comma is tried as a decimal mark first, and then as a separator.
        tokens = re.findall(r"[^][\s;()]*\d", text)
        tokens = tokens if len(tokens) == 10 else re.findall(r"[^][\s;,()]+", text)
    else:
        tokens = [cells.get(column + suffix, "") for column in _LANDMARK_COLUMNS]
    if not any(tokens):
        return None
    try:
        points = np.reshape([float(token.strip(",").replace(",", ".")) for token in tokens], (5, 2))
    except ValueError as error:
        raise UserError(
            f"{location}: the landmarks must be ten numbers: x and y of the left eye, the right "
            "eye, the nose and the left and right corners of the mouth."
        ) from error
    require(
        np.isfinite(points).all() and np.ptp(points, axis=0).max() >= 2,
        f"{location}: the landmarks must be finite and span at least 2 pixels. Specify them in "
        "pixels, not as fractions of the image size.",
    )
    require(
        _matches_template(points),
        f"{location}: the landmarks form no face: their positions do not match the expected "
        "order. List x and y of the left eye, right eye, nose, left mouth corner and right mouth "
        "corner, where left means the left side of the image.",
    )
    return tuple(points.ravel().tolist())


def compute_landmark_box(landmarks: Landmarks) -> Box:
    """Return a square face bounding box, centered on the mean of the five facial `landmarks`.

    Its side is twice the larger of the landmarks' horizontal and vertical ranges.
    """
    points = np.reshape(landmarks, (5, 2))
    side = 2 * float(np.ptp(points, axis=0).max())
    left, top = (points.mean(0) - side / 2).tolist()
    return Box(left, top, side, side)


def _matches_template(points: np.ndarray) -> bool:
    """Return whether the (5, 2) landmark `points` are arranged like those of a face.

    After a similarity transform, they must be close to ArcFace's reference landmarks, and their
    left and right must not be swapped.
    """
    aligned = transform_points(estimate_similarity_transform(points, ARCFACE_TEMPLATE), points)
    mean_error = np.linalg.norm(aligned - ARCFACE_TEMPLATE, axis=1).mean()
    eye_axis, vertical_axis = points[1] - points[0], points[3:].mean(0) - points[:2].mean(0)
    cross_product = eye_axis[0] * vertical_axis[1] - eye_axis[1] * vertical_axis[0]
    is_mirrored = cross_product < -0.25 * (vertical_axis @ vertical_axis)
    return mean_error < _MAX_ALIGNMENT_ERROR and not is_mirrored
