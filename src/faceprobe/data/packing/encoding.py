"""Encodes face crops as the square JPEG or PNG images of a packed file."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from faceprobe.data.faces import FaceDataset
from faceprobe.data.images import as_rgb, decode_crop, to_network_input
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.preprocessing.crop_cache import Sample
from faceprobe.data.sources.packed_pairs import PackedRecord

_DEFAULT_JPEG_QUALITY = 95
_JPEG_START = b"\xff\xd8"


@dataclass(frozen=True)
class FaceEncoder:
    """Resizes a face crop as a network's input is resized, and encodes it.

    Attributes:
        size: The height and the width of the result, in pixels.
        image_format: `jpeg`, or the lossless `png`.
        jpeg_quality: From 1 to 100. None means 95, and that a JPEG of that size is copied.
    """

    size: int
    image_format: str = "jpeg"
    jpeg_quality: int | None = None

    def encode(self, pixels: np.ndarray, original: bytes = b"") -> bytes:
        """Return the uint8 `pixels` as an image file's content.

        `original` is the content that `pixels` were decoded from, if they are unaltered. It is
        returned if it qualifies, because encoding it again would lose more detail.
        """
        if original.startswith(_JPEG_START) and self._can_copy(pixels):
            return original
        bgr = cv2.cvtColor(to_network_input(pixels, self.size), cv2.COLOR_RGB2BGR)
        quality = [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality or _DEFAULT_JPEG_QUALITY]
        options = quality if self.image_format == "jpeg" else []
        return cv2.imencode(f".{self.image_format}", bgr, options)[1].tobytes()

    def encode_faces(self, faces: FaceDataset) -> Iterator[bytes]:
        """Yield the encoded crop of each of the `faces`, in order."""

        def encode_sample(sample: Sample) -> bytes:
            pixels = faces.crop_cache.load_crop(sample)
            original = _read_original(sample, pixels) if self._can_copy(pixels) else b""
            return self.encode(pixels, original)

        return map_in_threads(encode_sample, faces.samples)

    def _can_copy(self, pixels: np.ndarray) -> bool:
        is_default = self.image_format == "jpeg" and self.jpeg_quality is None
        return is_default and pixels.shape[:2] == (self.size, self.size)


def _read_original(sample: Sample, crop: np.ndarray) -> bytes:
    """Return the content of the image file of `sample` if it decodes to `crop`, or else nothing."""
    record = sample.record
    if isinstance(record, PackedRecord):
        content = record.content
    elif record.content_digest:  # A generated image has no file.
        return b""
    else:
        content = record.path.read_bytes()
    is_jpeg = content.startswith(_JPEG_START)
    return (
        content if is_jpeg and np.array_equal(as_rgb(decode_crop(content)), as_rgb(crop)) else b""
    )
