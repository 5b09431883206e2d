import numpy as np
import pytest

from faceprobe.data.degradations import (
    adjust_exposure,
    apply_gaussian_blur,
    apply_jpeg_compression,
    apply_motion_blur,
    apply_occlusion,
    flip_vertically,
    reduce_resolution,
    rotate_image,
    sample_motion_kernel,
)
from faceprobe.data.records import Box

DEGRADATIONS = {
    "blur": lambda pixels, _: apply_gaussian_blur(pixels, 2),
    "motion": lambda pixels, rng: apply_motion_blur(pixels, sample_motion_kernel(5, rng)),
    "resolution": lambda pixels, _: reduce_resolution(pixels, 0.01),
    "exposure": lambda pixels, rng: adjust_exposure(pixels, 0.5, 3, rng),
    "jpeg": lambda pixels, _: apply_jpeg_compression(pixels, 3),
    "occlusion": lambda pixels, _: apply_occlusion(pixels, Box(-2, 5, 10, 99)),
    "rotation": lambda pixels, _: rotate_image(pixels, 30),
    "flip": lambda pixels, _: flip_vertically(pixels),
}


@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 3)])
@pytest.mark.parametrize("name", DEGRADATIONS)
def test_a_degradation_is_repeatable_and_preserves_its_input_and_format(name, shape):
    original = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    pixels = original.copy()
    first, second = (DEGRADATIONS[name](pixels, np.random.default_rng(1)) for _ in range(2))
    assert (first.shape, first.dtype) == (shape, np.uint8)
    assert np.array_equal(first, second)
    assert not np.array_equal(first, original)
    assert np.array_equal(pixels, original)


@pytest.mark.parametrize(("truncate", "expected"), [(False, [2, 255]), (True, [1, 255])])
def test_exposure_is_clipped_and_then_rounded_or_truncated(truncate, expected):
    pixels, generator = np.array([[1, 200]], np.uint8), np.random.default_rng(0)
    assert adjust_exposure(pixels, 1.75, 0, generator, truncate=truncate).tolist() == [expected]
