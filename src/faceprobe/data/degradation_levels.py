"""Defines the degradations of a robustness evaluation, and applies them to a data set's crops."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from typing import NamedTuple

import numpy as np

from faceprobe.data.degradations import (
    adjust_exposure,
    apply_gaussian_blur,
    apply_jpeg_compression,
    apply_occlusion,
    reduce_resolution,
)
from faceprobe.data.faces import FaceDataset
from faceprobe.data.records import Box
from faceprobe.errors import UserError, require, require_choice
from faceprobe.storage.digests import compute_digest

_REFERENCE_WIDTH = 112  # Strengths in pixels refer to a crop of this width.
_SENSOR_NOISE_DEVIATION = 3  # In gray levels. Without noise, darkening is nearly reversible.


class Degradation(NamedTuple):
    """One kind of image degradation.

    Attributes:
        apply: Maps (uint8 pixels, strength, random generator) to degraded pixels of the same shape.
        strength_label: The meaning and the unit of a strength, for a chart's axis.
        default_strengths: The strengths to evaluate unless others are named, mildest first.
        strength_range: The lowest and the highest valid strength.
    """

    apply: Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
    strength_label: str
    default_strengths: tuple[float, ...]
    strength_range: tuple[float, float]


def _blur_crop(pixels: np.ndarray, sigma: float, _: np.random.Generator) -> np.ndarray:
    return apply_gaussian_blur(pixels, sigma * pixels.shape[1] / _REFERENCE_WIDTH)


def _downsample_crop(pixels: np.ndarray, width: float, _: np.random.Generator) -> np.ndarray:
    return reduce_resolution(pixels, min(1, width / pixels.shape[1]))


def _occlude_crop(
    pixels: np.ndarray, fraction: float, generator: np.random.Generator
) -> np.ndarray:
    size = np.array(pixels.shape[1::-1])
    box_size = size * sqrt(fraction)
    return apply_occlusion(pixels, Box(*generator.random(2) * (size - box_size), *box_size))


def _compress_crop(pixels: np.ndarray, quality: float, _: np.random.Generator) -> np.ndarray:
    return apply_jpeg_compression(pixels, round(quality))


def _darken_crop(pixels: np.ndarray, gain: float, generator: np.random.Generator) -> np.ndarray:
    return adjust_exposure(pixels, gain, _SENSOR_NOISE_DEVIATION, generator)


DEGRADATIONS = {
    "blur": Degradation(_blur_crop, "Gaussian sigma (pixels)", (1, 2, 4, 6), (0.1, 56)),
    "low_resolution": Degradation(_downsample_crop, "width (pixels)", (28, 20, 14, 10), (1, 512)),
    "occlusion": Degradation(_occlude_crop, "occluded fraction", (0.05, 0.1, 0.2, 0.4), (0, 1)),
    "jpeg": Degradation(_compress_crop, "JPEG quality", (20, 10, 5, 2), (1, 100)),
    "darkness": Degradation(_darken_crop, "brightness gain", (0.4, 0.2, 0.1, 0.05), (0, 1)),
}


class DegradationLevel(NamedTuple):
    """A degradation at one strength.

    Attributes:
        name: A key of `DEGRADATIONS`.
        strength: The degradation's parameter, such as the JPEG quality.
        severity: The rank of `strength` among the evaluated ones, where 1 is the mildest.
    """

    name: str
    strength: float
    severity: int


def parse_degradation_levels(items: Iterable[str]) -> list[DegradationLevel]:
    """Return the levels that the items of the setting `degradations` select.

    An item is `NAME`, for that degradation's default strengths, or `NAME:STRENGTH`.
    """
    strengths_by_name: dict[str, set[float]] = {}
    for item in items:
        name, has_strength, text = item.partition(":")
        require_choice("degradations", name, DEGRADATIONS)
        strengths_by_name.setdefault(name, set()).update(
            [_parse_strength(name, text)] if has_strength else DEGRADATIONS[name].default_strengths
        )
    levels = []
    for name, strengths in strengths_by_name.items():
        mildest, *_, strongest = DEGRADATIONS[name].default_strengths
        ordered = enumerate(sorted(strengths, reverse=mildest > strongest), 1)
        levels += [DegradationLevel(name, float(value), severity) for severity, value in ordered]
    return levels


def _parse_strength(name: str, text: str) -> float:
    lowest, highest = DEGRADATIONS[name].strength_range
    message = (
        f"In degradations, the strength of {name}:{text} must be a number from {lowest} to "
        f"{highest}: the {DEGRADATIONS[name].strength_label}."
    )
    try:
        strength = float(text)
    except ValueError as error:
        raise UserError(message) from error
    require(lowest <= strength <= highest, message)
    return strength


@dataclass(frozen=True, kw_only=True)
class DegradedFaces(FaceDataset):
    """Face crops that are degraded when loaded, before their illumination is normalized.

    An image's random draws depend only on `seed`, the degradation's name and the image's content.
    Every model therefore sees the same occlusion and noise, in any list that has the image.

    Attributes:
        level: The degradation and its strength.
        seed: The seed of the random draws.
        source: The undegraded data set of which `samples` are a subset.
    """

    level: DegradationLevel
    seed: int
    source: FaceDataset

    @cached_property
    def crops_fingerprint(self) -> str:
        """A digest that changes whenever `load_input` would return different pixels."""
        degradation = self.level.name, self.level.strength, self.seed
        return compute_digest(super().crops_fingerprint, degradation, self.median_crop_shape)

    @cached_property
    def median_crop_shape(self) -> tuple[int, int]:
        """The shape of `source`, so that the raw-pixel features of both have equal lengths."""
        return self.source.median_crop_shape

    def load_crop(self, index: int) -> np.ndarray:
        """Return the degraded face crop at `index`, as (H, W) or (H, W, 3) uint8."""
        sample, (name, strength, _) = self.samples[index], self.level
        generator = np.random.default_rng(
            int(compute_digest(self.seed, name, sample.pixel_digest), 16)
        )
        pixels = self.crop_cache.load_crop(sample)
        return self.illumination(DEGRADATIONS[name].apply(pixels, strength, generator))


def degrade_faces(
    faces: FaceDataset, indices: Iterable[int], level: DegradationLevel, seed: int
) -> DegradedFaces:
    """Return a data set of degraded copies of some of the `faces`.

    Args:
        faces: The undegraded face crops.
        indices: The indices into `faces` of the crops to degrade, in the order of the result.
        level: The degradation and its strength.
        seed: The seed of the random draws.
    """
    samples = [faces.samples[index] for index in indices]
    return DegradedFaces(
        samples, faces.crop_cache, faces.illumination, level=level, seed=seed, source=faces
    )
