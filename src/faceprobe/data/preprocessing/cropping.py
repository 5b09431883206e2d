"""Selection of the faces in a photo, and extraction of their crops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import dist
from pathlib import Path
from typing import Any

import numpy as np

from faceprobe.data.images import (
    MAX_DECODED_SIDE,
    Photo,
    UnreadableImageError,
    read_photo,
    read_regions,
    resize_to_max_side,
)
from faceprobe.data.preprocessing.alignment import align_face
from faceprobe.data.preprocessing.detectors import Detection, detect_viola_jones, fetch_yunet_model
from faceprobe.data.preprocessing.landmarks import MIN_UPRIGHT_SCORE
from faceprobe.data.preprocessing.multiscale_detector import (
    COARSE_SEARCH_SIZE_RATIO,
    MultiscaleDetector,
    is_upright,
)
from faceprobe.data.records import Box, Landmarks
from faceprobe.errors import require, require_choice

CROP_METHODS = ("none", "viola_jones", "yunet")
MAX_CROP_SIDE = 512  # This is over twice the input size of every built-in backbone.
# A face up to this fraction of the selected face's width is assumed to be in the background.
_AMBIGUOUS_WIDTH_RATIO = 0.7
_BOX_OUTSIDE_IMAGE_REASON = "its face box lies outside the image"


@dataclass(frozen=True)
class CropConfig:
    """The `crop` settings, which control how a face is detected and cropped from a photo.

    Attributes:
        method: The face detector: `viola_jones`, `yunet`, or `none` to use the whole image. Only
            `yunet` also aligns the face.
        choose: Which face to crop if a photo has several: the most `central` or the `largest`.
        refine: Whether to improve YuNet's landmarks before alignment, by detecting the face again
            in a small patch around it.
        detection_size: The longest side of the image in the first detection pass, in pixels.
    """

    method: str = "none"
    choose: str = "central"
    refine: bool = True
    detection_size: int = 1280

    def __post_init__(self) -> None:
        require_choice("crop", self.method, CROP_METHODS)
        require_choice("crop.choose", self.choose, ("central", "largest"))
        require(
            64 <= self.detection_size <= 4096,
            f"crop.detection_size must be from 64 to 4096, not {self.detection_size}.",
        )


def upgrade_crop_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the crop settings `stored` with a model, adding `refine` if the key is missing.

    Models saved in file format version 1 lack the key and did not refine landmarks, so it is set to
    false. With `method=none`, where it has no effect, it gets its default value of true.
    """
    return {"refine": stored["method"] == "none", **stored}


@dataclass(frozen=True)
class Crop:
    """One face extracted from a photo.

    Attributes:
        pixels: (H, W) or (H, W, 3) uint8.
        box: The face's bounding box, in pixels of the full-resolution image.
        is_detected: Whether a face was found. If not, `pixels` is the whole image.
        has_other_faces: Whether the photo contains another face, of any size.
        is_ambiguous: Whether another face is of a similar or larger size, so that the photo's
            identity label could refer to that face instead.
    """

    pixels: np.ndarray
    box: Box
    is_detected: bool = True
    has_other_faces: bool = False
    is_ambiguous: bool = False


@dataclass(frozen=True)
class Cropper:
    """Detects the faces in a photo and crops them, with alignment if the detector is YuNet.

    Attributes:
        settings: The detector and its options.
        model_dir: The directory of the YuNet model, which is downloaded if it is missing.
    """

    settings: CropConfig
    model_dir: Path

    def crop_subject(
        self, photo: Photo, box: Box | None = None, landmarks: Landmarks | None = None
    ) -> Crop:
        """Crop the labeled identity's face from `photo`, or use the whole image if none is found.

        Args:
            photo: The image.
            box: That face's bounding box, in pixels of the full-resolution image. If None, the
                central or largest detected face is used, as the `crop.choose` setting specifies.
            landmarks: That face's five landmarks. If given, the face is aligned to them and no
                detector runs. They are ignored if `box` is None.
        """
        if box is None:
            if not (faces := self._detect_subject_first(photo)):
                return self.crop_full_frame(photo)
            return replace(
                self._crop_detection(photo, faces[0]),
                has_other_faces=len(faces) > 1,
                is_ambiguous=is_subject_ambiguous([face.box for face in faces]),
            )
        box = box.scale(1 / photo.scale)
        if landmarks is not None:
            points = np.reshape(landmarks, (5, 2)) / photo.scale
            return self._crop_detection(photo, Detection(box, points))
        faces = self._detect_faces(photo) if self.settings.method == "yunet" else []
        faces_in_box = [face for face in faces if box.contains(*face.box.center)]
        face = min(faces_in_box, key=lambda face: dist(face.box.center, box.center), default=None)
        return self._crop_detection(photo, face or Detection(box))

    def crop_all_faces(self, photo: Photo) -> list[Crop]:
        """Crop all faces in `photo`, ordered by centrality or size as `crop.choose` specifies."""
        return [self._crop_detection(photo, face) for face in self._detect_visible_faces(photo)]

    def crop_all_faces_from_file(
        self, path: Path, min_face_width: float
    ) -> tuple[Photo, list[Crop]]:
        """Read a photo and crop all its faces, decoding a large JPEG at a reduced resolution.

        Args:
            path: The image file.
            min_face_width: The width in pixels, at the reduced resolution, below which a face is
                cropped from the full-resolution image instead.

        Returns:
            The decoded photo and its crops, most central or largest face first (`crop.choose`).
        """
        min_longest_side = MAX_DECODED_SIDE
        if self.settings.method == "yunet":
            min_longest_side = round(COARSE_SEARCH_SIZE_RATIO * self.settings.detection_size) + 1
        photo = read_photo(path, min_longest_side)
        faces = self._detect_visible_faces(photo)
        if photo.is_draft and self._detector.requires_higher_resolution(photo.pixels, faces):
            photo = read_photo(path)
            return photo, self.crop_all_faces(photo)
        crops = [self._crop_detection(photo, face) for face in faces]
        indices = [index for index, face in enumerate(faces) if face.box.width < min_face_width]
        if photo.is_draft and indices:
            boxes = [faces[index].box.scale(photo.scale) for index in indices]
            regions = list(map(_compute_alignment_region, boxes))
            region_pixels = read_regions(path, regions)
            for index, region, pixels in zip(indices, regions, region_pixels, strict=True):
                # The offsets of 0.5 are needed because coordinates refer to pixel centers.
                landmarks = (np.asarray(faces[index].landmarks) + 0.5) * photo.scale - 0.5
                crops[index] = Crop(align_face(pixels, landmarks - region[:2]), crops[index].box)
        return photo, crops

    def crop_full_frame(self, photo: Photo) -> Crop:
        """Return the whole `photo` as a crop, marked as having no detected face."""
        box = _get_frame_box(photo).scale(photo.scale)
        return Crop(resize_to_max_side(photo.pixels, MAX_CROP_SIDE), box, is_detected=False)

    @cached_property
    def _detector(self) -> MultiscaleDetector:
        model_path = fetch_yunet_model(self.model_dir)
        return MultiscaleDetector(model_path, self.settings.detection_size, self.settings.refine)

    def _detect_subject_first(self, photo: Photo) -> list[Detection]:
        """Return all detected faces, with the most central or largest (`crop.choose`) first.

        To save time, YuNet's landmarks are refined only for that first face, provided that it is
        upright and has a high score. Otherwise the full search, in all orientations, runs.
        """
        if self.settings.method == "yunet":
            candidates = self._detector.detect_candidates(photo.pixels)
            if candidates := self._sort_by_priority(photo, candidates):
                face = self._detector.refine_detection(photo.pixels, candidates[0], candidates)
                if face.score >= MIN_UPRIGHT_SCORE and is_upright(face):
                    return [face, *candidates[1:]]
        return self._detect_faces(photo)

    def _detect_visible_faces(self, photo: Photo) -> list[Detection]:
        frame = _get_frame_box(photo)
        return [face for face in self._detect_faces(photo) if _has_area(face.box.clip_to(frame))]

    def _detect_faces(self, photo: Photo) -> list[Detection]:
        if self.settings.method == "none":
            return [Detection(_get_frame_box(photo))]
        if self.settings.method == "yunet":
            faces = self._detector.detect_all_faces(photo.pixels)
        else:
            faces = detect_viola_jones(photo.pixels, self.settings.detection_size)
        return self._sort_by_priority(photo, faces)

    def _sort_by_priority(self, photo: Photo, faces: list[Detection]) -> list[Detection]:
        if self.settings.choose == "largest":
            return sorted(faces, key=lambda face: -face.box.width * face.box.height)
        return sorted(faces, key=lambda face: dist(face.box.center, _get_frame_box(photo).center))

    def _crop_detection(self, photo: Photo, face: Detection) -> Crop:
        box = face.box.clip_to(_get_frame_box(photo))
        if not _has_area(box):
            raise UnreadableImageError(_BOX_OUTSIDE_IMAGE_REASON)
        if face.landmarks is None:
            return Crop(crop_to_box(photo.pixels, box), box.scale(photo.scale))
        return Crop(align_face(photo.pixels, face.landmarks), box.scale(photo.scale))


def is_subject_ambiguous(boxes: Sequence[Box]) -> bool:
    """Return whether a photo's label could refer to a face other than the selected one, `boxes[0]`.

    This is true if another face's box is more than 70% as wide as the selected face's box.
    """
    return any(box.width > _AMBIGUOUS_WIDTH_RATIO * boxes[0].width for box in boxes[1:])


def crop_to_box(pixels: np.ndarray, box: Box) -> np.ndarray:
    """Return the `pixels` inside `box`, downscaled if a side exceeds `MAX_CROP_SIDE`."""
    edges = box.x, box.y, box.x + box.width, box.y + box.height
    left, top, right, bottom = (max(0, round(edge)) for edge in edges)
    crop = pixels[top:bottom, left:right]
    if not crop.size:
        raise UnreadableImageError(_BOX_OUTSIDE_IMAGE_REASON)
    return resize_to_max_side(crop, MAX_CROP_SIDE)


def _compute_alignment_region(box: Box) -> list[int]:
    """Return the left, top, right and bottom of a square region centered on the face in `box`.

    The region is large enough to contain the aligned crop at any in-plane rotation of the face.
    """
    x, y = box.center
    radius = 1.5 * max(box.width, box.height)
    return [round(edge) for edge in (x - radius, y - radius, x + radius, y + radius)]


def _get_frame_box(photo: Photo) -> Box:
    return Box(0, 0, photo.pixels.shape[1], photo.pixels.shape[0])


def _has_area(box: Box) -> bool:
    return min(box.width, box.height) > 0
