"""Image degradations: blur, low resolution, bad exposure, compression, occlusion and rotation.

Each function takes uint8 `pixels` of shape (H, W) or (H, W, 3), and returns a new array of the same
shape and dtype. Those that are random draw only from the `generator` that they are passed.
"""

import io

import cv2
import numpy as np
from PIL import Image

from faceprobe.data.records import Box

type RandomGenerator = np.random.Generator | np.random.RandomState

_OCCLUSION_COLOR = 30, 30, 30


def apply_gaussian_blur(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Blur `pixels` with a Gaussian whose standard deviation is `sigma` pixels."""
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def apply_motion_blur(pixels: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Simulate camera shake by filtering `pixels` with the 2-D `kernel`, normalized to sum to 1."""
    return cv2.filter2D(pixels, -1, kernel / kernel.sum())


def sample_motion_kernel(length: int, generator: RandomGenerator) -> np.ndarray:
    """Return a (`length`, `length`) float32 motion blur kernel: a line at a random angle."""
    center = length // 2
    line = np.zeros((length, length), np.float32)
    line[center] = 1
    rotation = cv2.getRotationMatrix2D((center, center), generator.uniform(0, 180), 1)
    return cv2.warpAffine(line, rotation, (length, length))


def reduce_resolution(
    pixels: np.ndarray, scale: float, interpolation: int = cv2.INTER_CUBIC
) -> np.ndarray:
    """Downsample an image, then upsample it to its original size.

    Args:
        pixels: The image.
        scale: The factor by which each side is downsampled, up to 1.
        interpolation: OpenCV's method for upsampling. `cv2.INTER_NEAREST` pixelates.
    """
    height, width = pixels.shape[:2]
    reduced_size = max(1, round(scale * width)), max(1, round(scale * height))
    reduced = cv2.resize(pixels, reduced_size, interpolation=cv2.INTER_AREA)
    return cv2.resize(reduced, (width, height), interpolation=interpolation)


def adjust_exposure(
    pixels: np.ndarray,
    gain: float,
    noise_deviation: float,
    generator: RandomGenerator,
    *,
    truncate: bool = False,
) -> np.ndarray:
    """Scale the brightness, add Gaussian noise, and clip to the range of uint8.

    Args:
        pixels: The image.
        gain: The factor on each value. Below 1 it underexposes, and above 1 it overexposes.
        noise_deviation: The standard deviation of the noise, in gray levels.
        generator: The source of the noise.
        truncate: If true, round the output values down instead of to the nearest integer.
    """
    values = generator.normal(pixels * float(gain), noise_deviation).clip(0, 255)
    return (values if truncate else values.round()).astype(np.uint8)


def apply_jpeg_compression(pixels: np.ndarray, quality: int) -> np.ndarray:
    """Encode `pixels` as a JPEG of `quality`, from 0 to 100, and decode it."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def apply_occlusion(pixels: np.ndarray, box: Box) -> np.ndarray:
    """Fill the part of `pixels` that lies inside `box` with dark gray."""
    rectangle = [round(value) for value in box]
    return cv2.rectangle(pixels.copy(), rectangle, _OCCLUSION_COLOR, cv2.FILLED)


def rotate_image(pixels: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate `pixels` counterclockwise by `degrees` about the center, padding with black."""
    return np.asarray(Image.fromarray(pixels).rotate(degrees, Image.Resampling.BICUBIC))


def flip_vertically(pixels: np.ndarray) -> np.ndarray:
    """Reverse the order of the rows of `pixels`."""
    return pixels[::-1].copy()
