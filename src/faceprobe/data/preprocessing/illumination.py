"""Illumination normalization of a crop (Tan and Triggs 2010)."""

from dataclasses import dataclass, fields

import cv2
import numpy as np

from faceprobe.data.images import as_grayscale
from faceprobe.errors import require, require_choice


@dataclass(frozen=True)
class Illumination:
    """The `illumination` settings. Calling an instance normalizes the lighting of a face crop.

    Attributes:
        method: `none` or `tan_triggs`. The other attributes apply only to `tan_triggs`.
        gamma: The exponent of the gamma correction.
        inner_sigma: The smaller standard deviation of the difference of Gaussians, in pixels.
        outer_sigma: The larger standard deviation of the difference of Gaussians, in pixels.
        exponent: The exponent of the contrast equalization.
        limit: The magnitude at which the contrast equalization truncates values.
    """

    method: str = "none"
    gamma: float = 0.2
    inner_sigma: float = 1.0
    outer_sigma: float = 2.0
    exponent: float = 0.1
    limit: float = 10.0

    def __post_init__(self) -> None:
        require_choice("illumination", self.method, ("none", "tan_triggs"))
        if self.method == "none":
            for field in fields(self):
                value = getattr(self, field.name)
                require(
                    value == field.default,
                    f"illumination.{field.name}={value} is only for illumination=tan_triggs. Set "
                    f"illumination=tan_triggs, or remove illumination.{field.name}.",
                )
        for name in ("gamma", "exponent", "limit", "inner_sigma"):
            value = getattr(self, name)
            require(value > 0, f"illumination.{name} must be above 0, not {value}.")
        require(
            self.inner_sigma < self.outer_sigma,
            f"illumination.inner_sigma={self.inner_sigma} must be below "
            f"illumination.outer_sigma={self.outer_sigma}.",
        )

    @property
    def zero_point(self) -> float:
        """The uint8 pixel value that represents 0 in a normalized crop.

        It is 127.5 for `tan_triggs`, whose signed output is mapped to [0, 255], and 0 for `none`.
        """
        return 0.0 if self.method == "none" else 127.5

    def __call__(self, crop: np.ndarray) -> np.ndarray:
        """Return the uint8 `crop` with normalized lighting, as (H, W) uint8 grayscale.

        If `method` is `none`, `crop` is returned unchanged.
        """
        if self.method == "none":
            return crop
        image = as_grayscale(crop).astype(np.float32) ** self.gamma
        background = cv2.GaussianBlur(image, (0, 0), self.outer_sigma)
        image = cv2.GaussianBlur(image, (0, 0), self.inner_sigma) - background
        if np.abs(image).max() < 1e-5:  # Equalizing a flat image would amplify rounding errors.
            return np.full(image.shape, 128, np.uint8)
        for limit in (np.inf, self.limit):
            magnitudes = np.minimum(np.abs(image), limit)
            image /= np.mean(magnitudes**self.exponent) ** (1 / self.exponent)
        return (self.zero_point * (1 + np.tanh(image / self.limit))).round().astype(np.uint8)
