"""Measures how much two images differ, apart from size, compression, tone and cropped borders."""

from collections.abc import Iterator

import cv2
import numpy as np

from faceprobe.data.images import as_grayscale, resize, resize_to_max_side

_COMPARISON_SIZE = 112
_MIN_SIDE = 8
_TONE_CURVE_KNOT_COUNT = 9

_ALIGNMENT_SIZE = 56
_ALIGNMENT_MARGIN_FRACTION = 0.1
_ALIGNMENT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-5)
_MIN_ALIGNED_CORRELATION = 0.97
_MIN_OVERLAP_FRACTION = 0.8  # Of the width, and of the height.
_CONTAINMENT_TOLERANCE = 0.004
# If neither image contains the other, aligning them may only have cancelled a movement of the head.
_SHIFT_PENALTY = 2.5


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Downscale `pixels` to at most 224 pixels a side, enough for `compute_dissimilarity`."""
    return resize_to_max_side(pixels, 2 * _COMPARISON_SIZE)


def compute_dissimilarity(first: np.ndarray, second: np.ndarray, sufficient: float = 0) -> float:
    """Return the largest local difference of two images, in multiples of the compression noise.

    The images are compared as they are, and after aligning the region that both show. The result
    is about 0.5 for a re-encoded copy, and usually above 2 for two photos of one session.

    Args:
        first: A uint8 image.
        second: Another one, of any size.
        sufficient: The comparison stops at the first value that is at most this.
    """
    minimum = np.inf
    for value in _iter_residuals(first, second):
        if (minimum := min(minimum, value)) <= sufficient:
            break
    return minimum


def _iter_residuals(first: np.ndarray, second: np.ndarray) -> Iterator[float]:
    if min(_get_common_shape(first, second, _ALIGNMENT_SIZE)) < _MIN_SIDE:
        return
    yield _compute_max_residual(first, second)
    yield _compute_max_residual(second, first)
    if (alignment := _estimate_alignment(first, second)) is None:
        return
    start, end = alignment
    size, overlap_start, overlap_end = end - start, np.maximum(start, 0), np.minimum(end, 1)
    if (overlap_end - overlap_start < _MIN_OVERLAP_FRACTION * np.maximum(size, 1)).any():
        return
    first = _sample_region(first, overlap_start, overlap_end)
    second = _sample_region(second, (overlap_start - start) / size, (overlap_end - start) / size)
    margins = np.concatenate([start, 1 - end])
    is_shifted = min(margins.max(), -margins.min()) > _CONTAINMENT_TOLERANCE
    penalty = _SHIFT_PENALTY if is_shifted else 1
    yield penalty * _compute_max_residual(first, second)
    yield penalty * _compute_max_residual(second, first)


def _get_common_shape(first: np.ndarray, second: np.ndarray, max_side: int) -> tuple[int, int]:
    """Return the shape of the smaller image, reduced so that no side exceeds `max_side`."""
    height, width = min(first.shape[:2], second.shape[:2])
    factor = min(1, max_side / max(height, width))
    return max(1, round(height * factor)), max(1, round(width * factor))


def _estimate_alignment(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return where `second` lies in `first`, or None if the two do not align.

    The result has the top-left and the bottom-right corner, as (x, y) fractions of `first`'s size.
    """
    shape = _get_common_shape(first, second, _ALIGNMENT_SIZE)
    image, template = (
        cv2.GaussianBlur(as_grayscale(resize(pixels, *shape)).astype(np.float32), (0, 0), 1)
        for pixels in (first, second)
    )
    # The template's border would bias the estimate, because `first` may not show it.
    size = np.array(shape[::-1])
    left, top = margin = np.ceil(_ALIGNMENT_MARGIN_FRACTION * size).astype(int)
    warp = np.column_stack([np.eye(2), margin]).astype(np.float32)
    try:
        correlation, warp = cv2.findTransformECC(  # type: ignore[call-overload]
            template[top:-top, left:-left],
            image,
            warp,
            cv2.MOTION_AFFINE,
            _ALIGNMENT_CRITERIA,
            None,
            1,
        )
    except cv2.error:  # It did not converge.
        return None
    if correlation < _MIN_ALIGNED_CORRELATION:
        return None
    # A crop neither rotates nor shears, so only the center and each axis's scale are kept.
    center = (warp @ [*((size - 1) / 2 - margin), 1] + 0.5) / size
    return np.array([center - np.diag(warp) / 2, center + np.diag(warp) / 2])


def _sample_region(pixels: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the part of `pixels` between two (x, y) corners, given as fractions of its size."""
    size = np.array(pixels.shape[1::-1])
    output_size = np.round((end - start) * size).astype(int)
    step = (end - start) * size / output_size
    warp = np.column_stack([np.diag(step), start * size + (step - 1) / 2])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, warp, output_size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _compute_max_residual(source: np.ndarray, target: np.ndarray) -> float:
    """Return the largest pixel difference between two uint8 images, after matching size and tone.

    `source` is fitted to `target` by least squares. Each pixel's residual is divided by the
    expected compression noise (up to three gray levels, and more along edges), so a copy gives a
    low value. Taking the maximum detects a local change, such as a blink, even if the rest is
    identical.
    """
    height, width = _get_common_shape(source, target, _COMPARISON_SIZE)
    design = _build_design_matrix(resize(source, height, width))
    response = _apply_gaussian_blur(as_grayscale(resize(target, height, width)).astype(np.float32))
    gram = design.T @ design + 1e-3 * np.eye(design.shape[1])
    fitted = design @ np.linalg.solve(gram, design.T @ response.ravel())
    edge_strength = cv2.dilate(np.hypot(*np.gradient(response)), np.ones((3, 3)))
    noise = min(3, response.std() / 10) + edge_strength / 2 + 1e-3
    return float((np.abs(response - fitted.reshape(height, width)) / noise).max())


def _build_design_matrix(pixels: np.ndarray) -> np.ndarray:
    """Return (H * W, K) float64 regressors for a least-squares fit of `pixels` to another image.

    The columns are a piecewise linear basis of each channel's intensity, which models a tone
    change, and image derivatives, which model a subpixel shift and a change in sharpness.
    """
    height, width = pixels.shape[:2]
    channels = np.atleast_3d(pixels).astype(np.float32)
    knots = np.linspace(0, 1, _TONE_CURVE_KNOT_COUNT, dtype=np.float32)
    levels = (channels - channels.min()) / max(float(np.ptp(channels)), 1)
    tone_basis = np.maximum(1 - (_TONE_CURVE_KNOT_COUNT - 1) * np.abs(levels[..., None] - knots), 0)
    tone_terms = _apply_gaussian_blur(tone_basis.reshape(height, width, -1))
    # The derivatives absorb a subpixel shift and a difference in sharpness.
    intensity = _apply_gaussian_blur(channels.mean(2))
    terms = [tone_terms, *np.gradient(intensity), cv2.Laplacian(intensity, -1)]
    return np.dstack(terms).reshape(height * width, -1).astype(np.float64)


def _apply_gaussian_blur(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), 1.5)
