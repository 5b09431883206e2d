"""Five-point face alignment, by the similarity transform from the landmarks to a template."""

import cv2
import numpy as np

ALIGNED_CROP_SIZE = 224
# The x and y of the eyes, nose and mouth corners in the 112 x 112 input of ArcFace models.
ARCFACE_TEMPLATE = np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
)


def estimate_similarity_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the (2, 3) similarity transform that best maps the (N, 2) points `source` to `target`.

    It combines rotation, uniform scaling and translation, and minimizes the squared error.
    """
    # In the complex plane, rotation and scaling together are a multiplication by one factor.
    source, target = source @ [1, 1j], target @ [1, 1j]
    centered_source, centered_target = source - source.mean(), target - target.mean()
    factor = np.vdot(centered_source, centered_target) / np.vdot(centered_source, centered_source)
    shift = target.mean() - factor * source.mean()
    return np.array(
        [[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]]
    )


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the (2, 3) affine `matrix` to the (..., 2) `points`."""
    return points @ matrix[:, :2].T + matrix[:, 2]


def compute_roll_degrees(landmarks: np.ndarray) -> float:
    """Return the clockwise in-plane rotation, -180 to 180 degrees, of (5, 2) face `landmarks`."""
    cosine, sine = estimate_similarity_transform(ARCFACE_TEMPLATE, landmarks)[:, 0]
    return float(np.degrees(np.arctan2(sine, cosine)))


def warp_image(pixels: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    """Warp an image to a square, with antialiasing. Pixels outside the input are black.

    Args:
        pixels: (H, W) or (H, W, 3) uint8.
        matrix: The (2, 3) similarity transform from input to output coordinates.
        size: The height and width of the output.
    """
    scale = np.hypot(*matrix[0, :2])
    if scale < 0.5:  # The warp would alias, so the source region is downsampled first.
        corners = np.array([[0, 0], [0, size], [size, 0], [size, size]])
        source_corners = transform_points(cv2.invertAffineTransform(matrix), corners)
        # A region that starts at a multiple of `step` is downsampled as the whole image would be.
        step = 2 ** int(-np.log2(scale))
        start = np.maximum(source_corners.min(0) // step - 4, 0).astype(int) * step
        end = np.maximum(source_corners.max(0).astype(int) + 5 * step, 0)
        pixels = pixels[start[1] : end[1], start[0] : end[0]]
        if not pixels.size:
            return np.zeros((size, size, *pixels.shape[2:]), np.uint8)
        matrix = np.column_stack([matrix[:, :2], transform_points(matrix, start)])
        while np.hypot(*matrix[0, :2]) < 0.5:
            pixels, matrix = cv2.pyrDown(pixels), matrix * [2, 2, 1]
    return cv2.warpAffine(pixels, matrix, (size, size))


def align_face(pixels: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return an aligned 224 x 224 uint8 crop of the face in the image `pixels`.

    The image is rotated, scaled and shifted so that the face's (5, 2) `landmarks` best match the
    standard landmark positions of ArcFace models.
    """
    # The offsets of 0.5 are needed because coordinates refer to pixel centers.
    target = (ARCFACE_TEMPLATE + 0.5) * (ALIGNED_CROP_SIZE / 112) - 0.5
    return warp_image(pixels, estimate_similarity_transform(landmarks, target), ALIGNED_CROP_SIZE)
