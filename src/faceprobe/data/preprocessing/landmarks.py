"""Refinement of facial landmarks, by detecting a face again in a small, upright patch.

The YuNet face detector is most accurate on an upright face of a known size, and its confidence
score is also highest there. Comparing the scores of rotated patches thus finds a face's
orientation.
"""

from dataclasses import replace
from math import dist
from pathlib import Path

import cv2
import numpy as np

from faceprobe.data.preprocessing.alignment import (
    ARCFACE_TEMPLATE,
    compute_roll_degrees,
    estimate_similarity_transform,
    transform_points,
    warp_image,
)
from faceprobe.data.preprocessing.detectors import Detection, detect_yunet
from faceprobe.data.records import Box

CERTAIN_UPRIGHT_SCORE = 0.915  # No upside-down face was measured to score this high.
MIN_UPRIGHT_SCORE = 0.89
_MIN_SCORE_GAIN = 0.015
_PATCH_SIZE = 96
_PATCH_CENTER = ((_PATCH_SIZE - 1) / 2,) * 2
_PATCH_TEMPLATE = (ARCFACE_TEMPLATE - 55.5) * 0.6 + _PATCH_CENTER
_PATCH_BOX_SIZE = 64  # The approximate box size of a face that is aligned to `_PATCH_TEMPLATE`.
_MIRRORED_LANDMARK_ORDER = [1, 0, 2, 4, 3]
_MAX_ITERATIONS = 4
_ROLL_TOLERANCE_DEGREES = 2.5
_ROLL_GAIN = 2.2  # YuNet's landmarks show less than half of a face's true roll.


def refine_landmarks(pixels: np.ndarray, face: Detection, model_path: Path) -> Detection:
    """Return `face` with more accurate landmarks, found by detecting it again in an aligned patch.

    The landmarks and scores from the patch and from its mirror image are averaged. A tilted face
    takes several iterations. If no face is detected in the patch, `face` keeps its landmarks and
    gets a score of 0.

    Args:
        pixels: The uint8 image.
        face: A detection in `pixels`, with landmarks.
        model_path: The path of the YuNet face detector's ONNX file.
    """
    assert face.landmarks is not None
    landmarks, estimate, score = face.landmarks, face.landmarks, 0.0
    for _ in range(_MAX_ITERATIONS):
        to_patch = estimate_similarity_transform(estimate, _PATCH_TEMPLATE)
        patch = warp_image(pixels, to_patch, _PATCH_SIZE)
        unflipped = _detect_central_face(patch, model_path)
        flipped = _detect_central_face(cv2.flip(patch, 1), model_path)
        predictions = [unflipped.landmarks] if unflipped else []
        if flipped and flipped.landmarks is not None:
            mirrored_landmarks = flipped.landmarks * [-1, 1] + [_PATCH_SIZE - 1, 0]
            predictions.append(mirrored_landmarks[_MIRRORED_LANDMARK_ORDER])
        if not predictions:
            break
        patch_landmarks = np.mean(predictions, axis=0)  # type: ignore[arg-type]
        to_image = cv2.invertAffineTransform(to_patch)
        landmarks = transform_points(to_image, patch_landmarks)
        score = sum(detection.score for detection in (unflipped, flipped) if detection) / 2
        roll = compute_roll_degrees(patch_landmarks)
        if abs(roll) < _ROLL_TOLERANCE_DEGREES:
            break
        correction = cv2.getRotationMatrix2D(_PATCH_CENTER, roll * (1 - _ROLL_GAIN), 1)
        estimate = transform_points(to_image, transform_points(correction, patch_landmarks))
    return replace(face, landmarks=landmarks, score=score)


def resolve_orientation(pixels: np.ndarray, face: Detection, model_path: Path) -> Detection:
    """Return `face` with refined landmarks, corrected if the face is sideways or upside down.

    Unless the refined detection has a very high score, the face is also detected in rotated
    patches. A rotated detection is returned if its score is clearly higher.

    Args:
        pixels: The uint8 image.
        face: A detection in `pixels`, with landmarks.
        model_path: The path of the YuNet face detector's ONNX file.
    """
    refined = refine_landmarks(pixels, face, model_path)
    if refined.score >= CERTAIN_UPRIGHT_SCORE:
        return refined
    angles = 45, 90, 180, 270, 315
    candidates = (detect_in_box(pixels, face.box, angle, model_path) for angle in angles)
    rotated = max(filter(None, candidates), key=lambda candidate: candidate.score, default=None)
    if rotated is None or rotated.score < refined.score - 0.05:
        return refined
    rotated = refine_landmarks(pixels, rotated, model_path)
    roll_difference = compute_detection_roll(rotated) - compute_detection_roll(refined)
    is_reoriented = abs((roll_difference + 180) % 360 - 180) > 15
    is_better = rotated.score >= max(MIN_UPRIGHT_SCORE, refined.score + _MIN_SCORE_GAIN)
    return rotated if is_reoriented and is_better else refined


def detect_in_box(pixels: np.ndarray, box: Box, angle: float, model_path: Path) -> Detection | None:
    """Detect the face in `box` by running YuNet on a small patch around it, rotated by `angle`.

    Returns the detection in the coordinates of `pixels`, or None if the patch has no central face.

    Args:
        pixels: The uint8 image.
        box: The approximate position and size of the face.
        angle: The counterclockwise rotation of the patch, in degrees.
        model_path: The path of the YuNet face detector's ONNX file.
    """
    scale = _PATCH_BOX_SIZE / max(box.width, box.height, 1)
    to_patch = cv2.getRotationMatrix2D(box.center, angle, scale)
    to_patch[:, 2] += np.subtract(_PATCH_CENTER, box.center)
    face = _detect_central_face(warp_image(pixels, to_patch, _PATCH_SIZE), model_path)
    return face and transform_detection(face, cv2.invertAffineTransform(to_patch))


def transform_detection(face: Detection, matrix: np.ndarray) -> Detection:
    """Return `face` with its box and landmarks mapped by the (2, 3) similarity transform `matrix`.

    `face` must have landmarks. The box stays axis-aligned: its rotation is rounded to a multiple of
    90 degrees.
    """
    assert face.landmarks is not None
    cosine, sine = np.abs(matrix[0, :2])
    width, height = face.box.width, face.box.height
    size = np.array((width, height) if cosine > sine else (height, width)) * np.hypot(cosine, sine)
    corner = transform_points(matrix, np.array(face.box.center)) - size / 2
    box = Box(*corner.tolist(), *size.tolist())
    return Detection(box, transform_points(matrix, face.landmarks), face.score)


def compute_detection_roll(face: Detection) -> float:
    """Return the clockwise in-plane rotation of `face` in degrees, computed from its landmarks."""
    assert face.landmarks is not None
    return compute_roll_degrees(face.landmarks)


def _detect_central_face(patch: np.ndarray, model_path: Path) -> Detection | None:
    central_faces = [
        face
        for face in detect_yunet(patch, _PATCH_SIZE, model_path)
        if dist(face.box.center, _PATCH_CENTER) < _PATCH_SIZE / 4
        and face.box.height > _PATCH_SIZE / 3
    ]
    return max(central_faces, key=lambda face: face.score, default=None)
