"""Generates a deterministic data set of cartoon faces, which needs no download.

Facial features depend on the identity; pose, lighting and expression vary between its images.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from faceprobe.data.images import Photo, resize
from faceprobe.data.records import Record
from faceprobe.errors import require
from faceprobe.storage.digests import compute_digest

IMAGE_SIZE = 112
_CANVAS_SIZE = 2 * IMAGE_SIZE  # Supersampling smooths the edges.
_RENDERER_VERSION = 1
_LOWER_ARC, _UPPER_ARC = (0, 180), (180, 360)  # In degrees, clockwise from the x axis.


@dataclass(frozen=True)
class SyntheticConfig:
    """The settings of a generated data set of cartoon faces.

    Attributes:
        people: The number of identities.
        images_per_person: The number of images of each identity.
        seed: The random seed, which determines every image.
    """

    people: int = 20
    images_per_person: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        values = f"people={self.people} and images_per_person={self.images_per_person}"
        require(
            min(self.people, self.images_per_person) >= 1,
            f"dataset.synthetic has {values}; both must be at least 1.",
        )
        require(
            self.people * self.images_per_person <= 10**6,
            f"dataset.synthetic has {values}; their product, the total number of images, must be "
            "at most 1,000,000.",
        )
        require(self.seed >= 0, f"dataset.synthetic.seed must be 0 or more, not {self.seed}.")


@dataclass(frozen=True, slots=True)
class SyntheticRecord(Record):
    """A generated cartoon face image, which is rendered on demand instead of read from a file.

    Attributes:
        render_key: The arguments of `render_face`: (seed, identity index, image index).
    """

    render_key: tuple[int, int, int] = (0, 0, 0)

    @property
    def content_digest(self) -> str:
        """A digest that identifies the image, computed from `render_key` without rendering it."""
        return compute_digest("drawn", _RENDERER_VERSION, self.render_key)

    def read_photo(self) -> Photo:
        """Render this record's cartoon face, and return it as a `Photo`."""
        return Photo(render_face(*self.render_key))


def generate_synthetic_records(config: SyntheticConfig) -> list[Record]:
    """Return a labeled `SyntheticRecord` for each image of a generated cartoon face data set.

    There are `config.images_per_person` consecutive records for each of `config.people` identities.
    No image is rendered until it is read.
    """
    return [
        SyntheticRecord(
            Path(),
            f"p{identity_index:03}/{image_index:03}",
            f"p{identity_index:03}",
            render_key=(config.seed, identity_index, image_index),
        )
        for identity_index in range(config.people)
        for image_index in range(config.images_per_person)
    ]


def render_face(seed: int, identity_index: int, image_index: int) -> np.ndarray:
    """Render one face as a (112, 112, 3) uint8 RGB array.

    Args:
        seed: The data set's seed.
        identity_index: Determines the facial traits.
        image_index: Determines the pose, the lighting, the expression and the background.
    """
    # Reordering the random draws changes the pixels, and requires a new _RENDERER_VERSION.
    sample_trait = np.random.default_rng([seed, identity_index]).uniform
    rng = np.random.default_rng([seed, identity_index, image_index + 1])
    background = rng.uniform(120, 190) + rng.uniform(-12, 12, 3)
    canvas = np.full((_CANVAS_SIZE, _CANVAS_SIZE, 3), background).astype(np.uint8)
    draw = partial(_draw_ellipse, canvas)

    skin_color = np.array([250, 210, 180]) * sample_trait(0.42, 1) + sample_trait(-12, 12, 3)
    hair_color = np.array([215, 160, 95]) * sample_trait(0.08, 1) + sample_trait(-25, 25, 3)
    width, height = sample_trait(0.25, 0.34), sample_trait(0.35, 0.42)
    hair_length = sample_trait(0.3, 0.55)
    draw((0, hair_length - 0.47), (width + sample_trait(0.02, 0.09), hair_length), hair_color)
    draw((0, 0.55), (0.42, 0.14), rng.uniform(40, 200, 3))  # Shoulders.
    draw((0, 0.35), (0.12, 0.14), skin_color * 0.85)  # Neck.
    draw((0, 0.02), (width, height), skin_color)
    has_beard = sample_trait() < 0.25
    if has_beard:
        draw((0, 0.14), (width * 0.92, height - 0.11), hair_color, arc=_LOWER_ARC)
    fringe_x, fringe_height = sample_trait(-0.06, 0.06), sample_trait(0.07, 0.16)
    draw((fringe_x, -0.32), (width * 0.9, fringe_height), hair_color, angle=sample_trait(-15, 15))

    yaw, openness, smile = rng.normal(0, 0.025), rng.uniform(0.5, 1.1), rng.uniform(-1, 2)
    eye_offset, eye_y = sample_trait(0.11, 0.16), sample_trait(-0.07, -0.01)
    eye_radius, iris_color = sample_trait(0.045, 0.065), sample_trait(20, 140, 3)
    brow_thickness, brow_angle = sample_trait(0.01, 0.028), sample_trait(-14, 14)
    draw_brow = partial(draw, color=hair_color * 0.7, arc=_UPPER_ARC, thickness=brow_thickness)
    has_glasses = sample_trait() < 0.3
    brow_offset = sample_trait(0.05, 0.075) + rng.uniform(-0.01, 0.015)
    for side in (-1, 1):
        x = yaw + side * eye_offset
        draw((x, eye_y), (eye_radius, eye_radius * 0.55 * openness), (240, 240, 235))
        draw((x + yaw / 3, eye_y), (eye_radius * 0.45, eye_radius * 0.5 * openness), iris_color)
        draw_brow((x, eye_y - brow_offset), (eye_radius * 1.2, 0.015), angle=side * brow_angle)
        if has_glasses:
            draw((x, eye_y), (eye_radius + 0.03, eye_radius + 0.01), (35, 35, 40), thickness=0.012)

    nose_y, mouth_y = sample_trait(0.09, 0.15), sample_trait(0.22, 0.27)
    nose_radii = sample_trait(0.03, 0.06), 0.03
    draw((yaw * 1.4, nose_y), nose_radii, skin_color * 0.68, arc=_LOWER_ARC, thickness=0.015)
    lip_color = skin_color * np.array([0.8, 0.45, 0.45])
    mouth_radii = sample_trait(0.07, 0.13), 0.022 * abs(smile)
    arc = _LOWER_ARC if smile > 0 else _UPPER_ARC
    draw((yaw, mouth_y), mouth_radii, lip_color, arc=arc, thickness=sample_trait(0.015, 0.035))
    return _apply_pose_and_lighting(canvas, rng)


def _draw_ellipse(
    canvas: np.ndarray,
    center: tuple[float, float],
    radii: tuple[float, float],
    color: Any,
    *,
    angle: float = 0,
    arc: tuple[float, float] = (0, 360),
    thickness: float | None = None,
) -> None:
    """Draw an ellipse, or the `arc` of one, on the square image `canvas`, in place.

    `center`, `radii` and `thickness` are fractions of the canvas's side length, and `center` is
    relative to the canvas's center. `angle` and `arc` are in degrees. A `thickness` of None fills
    the shape.
    """
    position = _to_pixels(0.5 + center[0]), _to_pixels(0.5 + center[1])
    axes = _to_pixels(radii[0]), _to_pixels(radii[1])
    stroke = cv2.FILLED if thickness is None else _to_pixels(thickness)
    cv2.ellipse(canvas, position, axes, angle, *arc, np.ravel(color).tolist(), stroke, cv2.LINE_AA)


def _apply_pose_and_lighting(canvas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    center = (_CANVAS_SIZE / 2, _CANVAS_SIZE / 2)
    transform = cv2.getRotationMatrix2D(center, rng.normal(0, 7), rng.uniform(0.9, 1.1))
    transform[:, 2] = transform[:, 2] + rng.normal(0, 0.02 * _CANVAS_SIZE, 2)
    posed = cv2.warpAffine(canvas, transform, canvas.shape[:2], borderMode=cv2.BORDER_REPLICATE)
    y, x = np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j]
    gain = rng.uniform(0.75, 1.15) + rng.normal(0, 0.18) * x + rng.normal(0, 0.1) * y
    noise = rng.normal(0, 4, (IMAGE_SIZE, IMAGE_SIZE, 1))
    pixels = resize(posed, IMAGE_SIZE, IMAGE_SIZE) * gain[..., None] + noise
    return pixels.clip(0, 255).astype(np.uint8)


def _to_pixels(length: float) -> int:
    return max(1, round(length * _CANVAS_SIZE))
