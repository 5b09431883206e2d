"""Detects and embeds the faces in photos, for gallery search and for `faceprobe.load`.

This module does not use the disk cache, so it leaves no copy of a face on disk.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from faceprobe.data.images import ImageSource, UnreadableImageError, as_photo, to_network_input
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.preprocessing.cropping import Crop, Cropper
from faceprobe.data.preprocessing.sharpness import is_blurred
from faceprobe.data.records import Box
from faceprobe.inference.embedder import Embedder, InferenceConfig
from faceprobe.inference.embedder_spec import EmbedderSpec

PHOTO_BATCH_SIZE = 128  # Detection and the network alternate, each using all cores.
_FACE_BATCH_SIZE = 32


class Face(NamedTuple):
    """A detected face: its bounding box, its (D,) float32 embedding and whether it is blurred.

    `box` is in pixels of the full-resolution photo.
    """

    box: Box
    vector: np.ndarray
    is_blurred: bool = False


# A photo's faces with its subject first, or the error from reading it.
type PhotoResult = list[Face] | UnreadableImageError


class PhotoEmbedder:
    """Detects, crops and embeds faces in photos, with the same steps as `faceprobe retrieve`.

    Args:
        spec: The model and its preprocessing.
        model_dir: The directory with the face detector's weights.
        config: The floating-point precision and the device.
    """

    def __init__(self, spec: EmbedderSpec, model_dir: Path, config: InferenceConfig) -> None:
        self.spec, self.config = spec, config
        self.cropper = Cropper(spec.crop, model_dir)

    def __repr__(self) -> str:
        spec = self.spec
        return (
            f"PhotoEmbedder({spec.model.backbone.name}, descriptor={spec.descriptor.name}, "
            f"crop={spec.crop.method}, distance={spec.descriptor.distance})"
        )

    @cached_property
    def embedder(self) -> Embedder:
        """The `Embedder` that maps batches of face crops to embeddings, built on first use."""
        return Embedder(self.spec.model, [self.spec.descriptor], self.config)

    def embed(self, images: ImageSource | Iterable[ImageSource]) -> np.ndarray:
        """Embed one face of each image, the central one by default.

        Args:
            images: Paths, PIL images, or uint8 arrays of (H, W) grayscale or (H, W, 3) RGB. One
                image counts as a list of one, and an (N, H, W, 3) array as a list of N.

        Returns:
            (N, D) float32, a row for each image. An image in which no face is found is used
            whole, with a warning.
        """
        size = self.embedder.input_size
        vectors: list[np.ndarray] = []
        undetected_indices: list[int] = []

        def prepare_input(image: ImageSource) -> tuple[np.ndarray, bool]:
            crop = self.cropper.crop_subject(as_photo(image))
            return self._preprocess_crop(crop, size), crop.is_detected

        remaining = _iter_images(images)
        while batch := list(map_in_threads(prepare_input, islice(remaining, PHOTO_BATCH_SIZE))):
            indexed = enumerate(batch, len(vectors))
            undetected_indices += [index for index, (_, is_detected) in indexed if not is_detected]
            vectors += self._iter_embeddings([pixels for pixels, _ in batch])
        if undetected_indices:
            warnings.warn(
                f"No face was found in {len(undetected_indices)} of {len(vectors)} images, such as "
                f"the one at index {undetected_indices[0]}. Those images were embedded "
                "without cropping.",
                stacklevel=2,
            )
        if not vectors:
            return self.embedder(np.zeros((1, size, size, 3), np.uint8))[0][:0]
        return np.stack(vectors)

    def embed_all_faces(self, paths: Sequence[Path], cropped: bool) -> Iterator[PhotoResult]:
        """Yield, for each photo in `paths`, a list of all its faces with their embeddings.

        For an unreadable file, the `UnreadableImageError` is yielded instead of raised. If
        `cropped` is true, a photo with no detected face is embedded uncropped, as one face.
        """
        if not paths:
            return
        prepare = partial(self._prepare_face_inputs, size=self.embedder.input_size, cropped=cropped)
        stream = map_in_threads(prepare, paths)  # It prefetches while the network runs.
        while photos := list(islice(stream, PHOTO_BATCH_SIZE)):
            readable = (crops for crops in photos if isinstance(crops, list))
            inputs = [pixels for crops in readable for _, pixels, _ in crops]
            vectors = self._iter_embeddings(inputs)
            for crops in photos:
                if isinstance(crops, UnreadableImageError):
                    yield crops
                else:
                    yield [Face(box, next(vectors), blurred) for box, _, blurred in crops]

    def _iter_embeddings(self, inputs: list[np.ndarray]) -> Iterator[np.ndarray]:
        for start in range(0, len(inputs), _FACE_BATCH_SIZE):
            yield from self.embedder(np.stack(inputs[start : start + _FACE_BATCH_SIZE]))[0]

    def _prepare_face_inputs(
        self, path: Path, size: int, cropped: bool
    ) -> list[tuple[Box, np.ndarray, bool]] | UnreadableImageError:
        """Return (bounding box, network input, is_blurred) for each face in the photo at `path`.

        Each input is a (size, size, 3) uint8 crop. If `cropped` is true and no face is detected,
        the entire image is used. For an unreadable file, the error is returned instead of raised.
        """
        try:
            photo, crops = self.cropper.crop_all_faces_from_file(path, min_face_width=size / 2)
        except UnreadableImageError as error:
            return error
        if not crops and cropped:
            crops = [self.cropper.crop_full_frame(photo)]
        # The blur check assumes the scale of a face crop, so it does not apply to a whole image.
        uses_detector = self.spec.crop.method != "none"
        return [
            (
                crop.box,
                self._preprocess_crop(crop, size),
                uses_detector and crop.is_detected and is_blurred(crop.pixels),
            )
            for crop in crops
        ]

    def _preprocess_crop(self, crop: Crop, size: int) -> np.ndarray:
        return to_network_input(self.spec.illumination(crop.pixels), size)


def _iter_images(images: Any) -> Iterator[ImageSource]:
    shape: tuple[int, ...] = getattr(images, "shape", ())
    is_single_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    is_single_image = is_single_array or isinstance(images, str | PathLike | Image.Image)
    return iter([images] if is_single_image else images)
