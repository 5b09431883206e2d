"""Detection of faces of any size and orientation, with several passes of YuNet.

Throughout, `pixels` is a uint8 image, (H, W) or (H, W, 3), and detections are in its coordinates.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from faceprobe.data.images import resize_to_max_side_fast
from faceprobe.data.preprocessing.detectors import YUNET_SCORE_THRESHOLD, Detection, detect_yunet
from faceprobe.data.preprocessing.landmarks import (
    MIN_UPRIGHT_SCORE,
    compute_detection_roll,
    detect_in_box,
    resolve_orientation,
    transform_detection,
)

# An image larger than this multiple of `detection_size` gets a coarse-to-fine search.
COARSE_SEARCH_SIZE_RATIO = 1.5
# The coarse pass runs at this fraction of `detection_size`. At 0.5, a fifth of the smallest faces
# would produce no proposal.
_COARSE_SEARCH_SCALE = 0.625
_MIN_PROPOSAL_SCORE = 0.05
_MAX_PROPOSAL_WIDTH = 32  # In pixels of the coarse pass.
_MAX_PROPOSALS = 50  # With more proposals, one pass at `detection_size` is faster.

_LARGE_FACE_DETECTION_SIZE = 320  # YuNet detects faces of up to about 300 pixels.
# Rotated passes are small, because a photo with no upright face most likely has no face at all.
_ROTATED_DETECTION_SIZE = 480
# Beside a face this many times as wide, a low-scoring detection is usually hair or skin.
_SUPPRESSION_WIDTH_RATIO = 8
# In pixels of the detector's input. If narrower faces are found, still narrower ones are missed.
_SMALL_FACE_WIDTH = 20
_MIN_SMALL_FACE_COUNT = 4


@dataclass(frozen=True)
class MultiscaleDetector:
    """Runs the YuNet face detector at several resolutions and rotations, and merges the results.

    Attributes:
        model_path: The path of YuNet's ONNX file.
        detection_size: The longest side, in pixels, to which the image is downscaled for the first
            pass. While a pass finds very small faces, another pass runs at twice the size.
        should_refine: Whether to refine every face's landmarks by detecting it again in an aligned
            patch. If false, only faces rotated by over 25 degrees get refined landmarks.
    """

    model_path: Path
    detection_size: int
    should_refine: bool

    def detect_candidates(self, pixels: np.ndarray) -> list[Detection]:
        """Detect the roughly upright faces of any size in `pixels`, without refining landmarks."""
        size, longest_side = self.detection_size, max(pixels.shape[:2])
        coarse, faces = pixels, []
        if longest_side > COARSE_SEARCH_SIZE_RATIO * size:
            coarse = resize_to_max_side_fast(pixels, round(_COARSE_SEARCH_SCALE * size))
            faces = self._detect_coarse_to_fine(pixels, coarse)
        faces = latest_faces = faces or detect_yunet(pixels, size, self.model_path)
        while size < longest_side and _count_small_faces(latest_faces, size, longest_side):
            size *= 2
            latest_faces = detect_yunet(pixels, size, self.model_path)
            faces = faces + latest_faces
        if longest_side > 2 * _LARGE_FACE_DETECTION_SIZE:
            large_faces = detect_yunet(coarse, _LARGE_FACE_DETECTION_SIZE, self.model_path)
            faces = faces + _scale_detections(large_faces, coarse, pixels)
        return _suppress_redundant_detections(faces)

    def requires_higher_resolution(self, pixels: np.ndarray, faces: list[Detection]) -> bool:
        """Return whether to search again for faces in a higher-resolution version of `pixels`.

        This is true if several of the detected `faces` are near the smallest size that the detector
        finds, which suggests that it missed smaller ones.
        """
        small_face_count = _count_small_faces(faces, self.detection_size, max(pixels.shape[:2]))
        return small_face_count >= _MIN_SMALL_FACE_COUNT

    def refine_detection(
        self, pixels: np.ndarray, face: Detection, candidates: list[Detection]
    ) -> Detection:
        """Detect `face` again in a small patch, to correct its score, orientation and landmarks.

        If `should_refine` is false, a nearly upright face keeps its original landmarks.

        Args:
            pixels: The image.
            face: The detection to refine.
            candidates: All detections in the image. If the refinement converges on another of
                them, `face` keeps its landmarks, with a score of 0.
        """
        refined = resolve_orientation(pixels, face, self.model_path)
        centroid = np.asarray(refined.landmarks).mean(0)
        has_drifted = not refined.box.contains(*centroid)
        if has_drifted and any(candidate.box.contains(*centroid) for candidate in candidates):
            return replace(face, score=0.0)
        if self.should_refine or abs(compute_detection_roll(refined)) > 25:
            return refined
        return replace(face, score=refined.score)

    def detect_all_faces(self, pixels: np.ndarray) -> list[Detection]:
        """Detect all faces in `pixels`, including sideways and upside-down ones, with landmarks."""
        candidates = self.detect_candidates(pixels)
        faces = [self.refine_detection(pixels, face, candidates) for face in candidates]
        faces = _suppress_redundant_detections(faces)
        confident_faces = [face for face in faces if face.score >= MIN_UPRIGHT_SCORE]
        if confident_faces and all(map(is_upright, confident_faces)):
            return faces
        # YuNet misses many sideways faces, so rotations of the image are searched too.
        rotations = {round(compute_detection_roll(face) / 90) % 4 for face in confident_faces} - {0}
        resized = pixels if rotations else resize_to_max_side_fast(pixels, _ROTATED_DETECTION_SIZE)
        rotated_faces = []
        for quarter_turns in rotations or (1, 2, 3):
            rotated_faces += self._detect_rotated(resized, quarter_turns)
        for face in _scale_detections(rotated_faces, resized, pixels):
            if not any(_is_same_face(face, other) for other in confident_faces):
                refined = self.refine_detection(pixels, face, candidates)
                if refined.score >= MIN_UPRIGHT_SCORE and not is_upright(refined):
                    faces.append(refined)
        return _suppress_redundant_detections(faces)

    def _detect_coarse_to_fine(self, pixels: np.ndarray, coarse: np.ndarray) -> list[Detection]:
        """Detect faces in `coarse`, a downscaled copy of `pixels`, and recheck the tiny ones.

        A tiny face gets only a low score in `coarse`, so each small, low-scoring detection is
        checked in a patch of `pixels`. This takes under half the time of a pass at
        `detection_size`. If there are too many to check, the result is empty, and the caller runs
        that pass instead.
        """
        size, longest_side = max(coarse.shape[:2]), max(pixels.shape[:2])
        detections = detect_yunet(coarse, size, self.model_path, _MIN_PROPOSAL_SCORE)
        detections = _scale_detections(detections, coarse, pixels)
        faces = [face for face in detections if face.score >= YUNET_SCORE_THRESHOLD]
        proposals = [
            face.box
            for face in detections[len(faces) :]
            if face.box.width * size < _MAX_PROPOSAL_WIDTH * longest_side
        ]
        if len(proposals) > _MAX_PROPOSALS:
            return []
        verified = (detect_in_box(pixels, box, 0, self.model_path) for box in proposals)
        return faces + [face for face in verified if face]

    def _detect_rotated(self, pixels: np.ndarray, quarter_turns: int) -> list[Detection]:
        """Detect faces in `pixels` rotated counterclockwise by `quarter_turns` times 90 degrees.

        Returns the high-scoring detections, in the coordinates of the unrotated image.
        """
        right, bottom = pixels.shape[1] - 1, pixels.shape[0] - 1
        inverse_rotations = {
            1: [[0, -1, right], [1, 0, 0]],
            2: [[-1, 0, right], [0, -1, bottom]],
            3: [[0, 1, 0], [-1, 0, bottom]],
        }
        matrix = np.array(inverse_rotations[quarter_turns], float)
        faces = self.detect_candidates(np.ascontiguousarray(np.rot90(pixels, quarter_turns)))
        return [transform_detection(face, matrix) for face in faces if face.score > 0.8]


def is_upright(face: Detection) -> bool:
    """Return whether the landmarks of `face` show an in-plane rotation of less than 45 degrees."""
    return abs(compute_detection_roll(face)) < 45


def _count_small_faces(faces: list[Detection], detection_size: int, longest_side: int) -> int:
    return sum(face.box.width * detection_size < _SMALL_FACE_WIDTH * longest_side for face in faces)


def _scale_detections(
    faces: list[Detection], source: np.ndarray, target: np.ndarray
) -> list[Detection]:
    """Map `faces` from the image `source` to `target`, the same image at another resolution."""
    matrix = np.eye(2, 3) * max(target.shape[:2]) / max(source.shape[:2])
    return [transform_detection(face, matrix) for face in faces]


def _is_same_face(face: Detection, other: Detection) -> bool:
    return other.box.contains(*face.box.center) and face.box.contains(*other.box.center)


def _suppress_redundant_detections(faces: list[Detection]) -> list[Detection]:
    """Apply non-maximum suppression, and drop false positives inside or beside a large face."""
    boxes, scores = [list(face.box) for face in faces], [face.score + 1e-6 for face in faces]
    maxima = [faces[index] for index in cv2.dnn.NMSBoxes(boxes, scores, 0, 0.3)]

    def is_false_positive(face: Detection) -> bool:
        suppressor_scores = (
            other.score
            for other in maxima
            if other.box.contains(*face.box.center)
            or other.box.width > _SUPPRESSION_WIDTH_RATIO * face.box.width
        )
        is_low_scoring = face.score < MIN_UPRIGHT_SCORE
        return is_low_scoring and any(score > face.score for score in suppressor_scores)

    return [face for face in maxima if not is_false_positive(face)]
