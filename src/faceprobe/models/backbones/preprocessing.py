"""The input settings of a backbone network, and the layer that normalizes its input pixels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from faceprobe.errors import UserError, format_single_line, require, require_choice

CHANNEL_ORDERS = ("rgb", "bgr")
# The network attribute for each field of `Preprocessing`. Many networks have their own `channels`.
PREPROCESSING_ATTRIBUTES = ("size", "mean", "deviation", "aligned", "mirrored", "channel_order")


@dataclass(frozen=True)
class Preprocessing:
    """Describes how images must be prepared for a backbone network.

    Attributes:
        size: The side length of the square images, in pixels.
        mean: The value that is subtracted from each RGB value (0 to 255). Either one number, or one
            for each channel.
        deviation: The standard deviation that each RGB value is divided by after the subtraction.
            Either one number, or one for each channel.
        aligned: Whether the backbone was trained on faces aligned by five landmarks.
        mirrored: Whether an image's embedding is summed with that of its horizontal flip.
        channels: The order in which the network receives the color channels: `rgb` or `bgr`. None
            means `rgb`. `mean` and `deviation` are in RGB order in both cases.
    """

    size: int
    mean: float | Sequence[float]
    deviation: float | Sequence[float]
    aligned: bool
    mirrored: bool
    channels: str | None = None

    def __post_init__(self) -> None:
        if self.channels is not None:
            require_choice("backbone.preprocessing.channels", self.channels, CHANNEL_ORDERS)
        require(
            1 <= self.size <= 4096,
            f"backbone.preprocessing.size must be from 1 to 4096, not {self.size}.",
        )
        for name in ("mean", "deviation"):
            values = np.ravel(getattr(self, name)).astype(float)
            require(
                len(values) in (1, 3),
                f"backbone.preprocessing.{name} must have 1 value, or 3 values (one for each RGB "
                f"channel), but is {values.tolist()}.",
            )
            object.__setattr__(self, name, np.broadcast_to(values, 3).tolist())
        require(
            np.min(self.deviation) >= 1,
            f"backbone.preprocessing.deviation={self.deviation} has a value below 1. The mean and "
            "deviation apply to pixel values of 0 to 255. If yours are for pixel values of 0 "
            "to 1, multiply both by 255.",
        )


class Normalize(nn.Module):
    """Computes `(images - mean) / deviation` for (B, H, W, 3) uint8 images.

    The output is a (B, 3, H, W) float tensor in the channels-last memory format. Its channels are
    in the order that `preprocessing.channels` gives.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.is_bgr = preprocessing.channels == "bgr"
        for name in ("mean", "deviation"):
            values = torch.tensor(getattr(preprocessing, name), dtype=torch.float32, device="cpu")
            self.register_buffer(name, values, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # Broadcasting over only three values is slow, so the constants are repeated along a row.
        row_shape = images.shape[2], 3
        mean, deviation = (
            item.expand(row_shape).contiguous() for item in (self.mean, self.deviation)
        )
        normalized = images.to(mean.dtype, copy=True).sub_(mean).div_(deviation)
        return (normalized.flip(3) if self.is_bgr else normalized).permute(0, 3, 1, 2)


@contextmanager
def translate_input_size_errors(size: int) -> Iterator[None]:
    """Convert a failed forward pass in the `with` block to a `UserError` about the image size.

    `size` is the height and width of the input in pixels. A wrong size is the usual reason for a
    network's first forward pass to raise `RuntimeError` or `AssertionError`.
    """
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"The backbone fails on images of {size} x {size} pixels: {format_single_line(error)}\n"
            "Check backbone.preprocessing.size."
        ) from error
