"""Decoding of image files to uint8 arrays with EXIF rotation applied, and resizing of arrays.

Throughout, `pixels` is uint8: (H, W) for grayscale, or (H, W, 3) for RGB.
"""

import bz2
import io
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from math import ceil
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from faceprobe.data.heif import has_heif_header, register_heif_decoder
from faceprobe.errors import UserError, require

# This is an allowlist, because Pillow passes some other formats, such as EPS, to external programs.
SUPPORTED_FORMATS = ("JPEG", "PNG", "PPM", "GIF", "BMP", "TIFF", "WEBP", "AVIF")
IMAGE_SUFFIX_REGEX = r"(?:jpe?g|jpe|jfif|png|p[bgpn]m(?:\.bz2)?|gif|bmp|tiff?|webp|avif|hei[cf])"
MAX_PIXELS = 250_000_000  # The largest phone cameras produce 200 million.
MAX_DECOMPRESSED_BYTES = 200_000_000  # For a .bz2 file. Those of FERET contain about a million.
MAX_DECODED_SIDE = 4096  # Larger images are downscaled while they are decoded.

type ImageSource = str | PathLike[str] | Image.Image | np.ndarray

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SMALL_JPEG_BYTES = 100_000
_LARGE_IMAGE_PIXELS = 50_000_000
_large_image_lock = threading.Lock()


class UnreadableImageError(UserError):
    """Raised if an image cannot be decoded or used. The message is a reason, like "empty file"."""


@dataclass(frozen=True)
class Photo:
    """A decoded image, with its EXIF rotation applied.

    Attributes:
        pixels: uint8, (H, W) if no pixel has color, and otherwise (H, W, 3) in RGB.
        scale: The factor that converts coordinates in `pixels` to full-resolution coordinates. It
            is above 1 if the image was downscaled during decoding.
        is_draft: Whether a JPEG was decoded at reduced resolution for speed, so that decoding it
            again with the default arguments of `read_photo` would give more pixels.
    """

    pixels: np.ndarray
    scale: float = 1.0
    is_draft: bool = False


def read_photo(source: Path | bytes, min_longest_side: int = MAX_DECODED_SIDE) -> Photo:
    """Decode an image file, or raise `UnreadableImageError`.

    Args:
        source: The path of the file, or its content.
        min_longest_side: A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its longest side then
            still has this many pixels.
    """
    with _open_image(source) as image:
        return _decode_image(image, min_longest_side)


def read_regions(path: Path, regions: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Return the full-resolution uint8 pixels of each of the rectangular `regions` of a JPEG file.

    This is much faster than applying the EXIF rotation and color conversion to the whole image.

    Args:
        path: The image file.
        regions: The left, top, right and bottom of each region, in pixels after EXIF rotation.
    """
    with _open_image(path) as image:
        orientation = _read_exif_orientation(image)
        crops = []
        for left, top, right, bottom in regions:
            if orientation in (5, 6, 7, 8):  # These orientations swap the axes.
                left, top, right, bottom = top, left, bottom, right
            if orientation in (2, 3, 7, 8):
                left, right = image.width - right, image.width - left
            if orientation in (3, 4, 6, 7):
                top, bottom = image.height - bottom, image.height - top
            crop = _convert_to_uint8(image.crop((left, top, right, bottom)))
            crops.append(_to_upright_array(crop, orientation))
        return crops


@contextmanager
def _open_image(source: Path | bytes) -> Iterator[Image.Image]:
    """Open an image, and translate any exception in the `with` block to `UnreadableImageError`.

    The error messages are written to the `reason` column of `left_out.csv`, the report of excluded
    images.
    """
    try:
        if not (len(source) if isinstance(source, bytes) else source.stat().st_size):
            raise UnreadableImageError("empty file")
        with (
            _open_binary_stream(source) as file,
            Image.open(file, formats=_select_formats(file, source)) as image,
        ):
            pixel_count = image.width * image.height
            if pixel_count > MAX_PIXELS:
                raise Image.DecompressionBombError
            with _large_image_lock if pixel_count > _LARGE_IMAGE_PIXELS else nullcontext():
                yield image
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"too large: the limit is {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image, or its header is damaged") from error
    except Exception as error:  # A decoder may raise any exception on a corrupt file.
        cause = getattr(error, "strerror", None) or error
        if str(cause).startswith("image file is truncated"):
            cause = "the file is cut short"
        raise UnreadableImageError(f"cannot be read: {cause}") from error


def decode_crop(content: bytes) -> np.ndarray:
    """Decode `content`, the encoded bytes of an already cropped face image, to uint8 pixels.

    A JPEG below 100 kB is decoded by OpenCV for speed, always to RGB and ignoring its EXIF
    orientation. Any other image is decoded by `read_photo`.
    """
    # OpenCV decodes a small JPEG in less time than Pillow takes to set up. The end marker shows
    # that the file is not truncated.
    has_jpeg_markers = content[:2] + content[-2:] == b"\xff\xd8\xff\xd9"
    is_small_jpeg = has_jpeg_markers and len(content) < _SMALL_JPEG_BYTES
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags) if is_small_jpeg else None
    return read_photo(content).pixels if pixels is None else pixels


def as_photo(source: ImageSource) -> Photo:
    """Convert `source`, a file path, PIL image or uint8 array, to a `Photo` (a decoded image).

    In-memory images get the same conversions as files, such as downscaling if they are very large.
    """
    if isinstance(source, str | PathLike):
        try:
            return read_photo(Path(source).expanduser())
        except UnreadableImageError as error:
            raise UnreadableImageError(f"{source}: {error}.") from error
    if isinstance(source, Image.Image):
        return _decode_image(source.copy())
    pixels = np.asarray(source)
    has_image_shape = pixels.size and pixels.ndim in (2, 3) and pixels.shape[2:] <= (4,)
    require(
        pixels.dtype == np.uint8 and has_image_shape,
        "An image must be a path, a PIL image, or a uint8 array of shape (H, W) or (H, W, 3) in "
        f"RGB, not {pixels.dtype} of shape {pixels.shape}.",
    )
    return _decode_image(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def has_image_header(path: Path) -> bool:
    """Return whether the file at `path` starts with the header of a supported image format."""
    try:
        with path.open("rb") as file:
            return has_heif_header(file) or bool(Image.open(file, formats=SUPPORTED_FORMATS))
    except Image.DecompressionBombError:
        return True
    except Exception:  # A decoder may raise any exception on a corrupt file.
        return False


def _select_formats(file: BinaryIO, source: Path | bytes) -> tuple[str, ...]:
    if not has_heif_header(file):
        return SUPPORTED_FORMATS
    register_heif_decoder(source if isinstance(source, Path) else "An encoded image")
    return ("HEIF",)


def _open_binary_stream(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if source.suffix.lower() != ".bz2":
        return source.open("rb")
    # From the stream itself, Pillow would read only as many bytes as the compressed file has.
    with bz2.open(source) as file:
        content = file.read(MAX_DECOMPRESSED_BYTES + 1)
    if len(content) > MAX_DECOMPRESSED_BYTES:
        reason = f"too large: the limit is {MAX_DECOMPRESSED_BYTES:,} bytes unpacked"
        raise UnreadableImageError(reason)
    return io.BytesIO(content)


def _decode_image(image: Image.Image, min_longest_side: int = MAX_DECODED_SIDE) -> Photo:
    longest_side = max(image.size)
    min_reduction = ceil(longest_side / MAX_DECODED_SIDE)
    reduction = max(min_reduction, longest_side // min_longest_side)
    if reduction > 1:
        image.draft(None, (ceil(image.width / reduction), ceil(image.height / reduction)))
    image.load()  # For a TIFF, this applies the orientation and clears its tag.
    orientation = _read_exif_orientation(image)
    image = _convert_to_uint8(image)
    if max(image.size) > MAX_DECODED_SIDE:
        image = image.reduce(ceil(max(image.size) / MAX_DECODED_SIDE))
    pixels = _to_upright_array(image, orientation)
    if pixels.ndim == 3 and _is_grayscale(pixels[::16, ::16]) and _is_grayscale(pixels):
        pixels = np.ascontiguousarray(pixels[..., 0])
    scale = longest_side / max(image.size)
    return Photo(pixels, scale, is_draft=reduction > min_reduction and scale > 1.5 * min_reduction)


def _read_exif_orientation(image: Image.Image) -> int:
    # Pillow's `exif_transpose` also rewrites every other tag, and fails if one has the wrong type.
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError, ValueError, TypeError, struct.error:
        return 1


def _to_upright_array(image: Image.Image, orientation: int) -> np.ndarray:
    method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return np.asarray(image if method is None else image.transpose(method))


def _is_grayscale(rgb: np.ndarray) -> bool:
    return np.array_equal(rgb[..., 0], rgb[..., 1]) and np.array_equal(rgb[..., 0], rgb[..., 2])


def _convert_to_uint8(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these modes to white.
        values = np.asarray(image, np.float32)
        max_value = float(values.max())
        if image.mode == "F":
            white_level = 1 if max_value <= 1 else max(max_value, 255)
        else:
            white_level = 255 if max_value <= 255 else max(max_value, 65535)
        return Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        # Compositing on white, as a viewer does, hides the colors of transparent pixels.
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize each axis independently: down by area averaging, and up by bicubic interpolation.

    Args:
        pixels: The image, whose aspect ratio is not preserved.
        height: The output height.
        width: The output width.
    """
    reduced_shape = min(height, pixels.shape[0]), min(width, pixels.shape[1])
    if reduced_shape != pixels.shape[:2]:
        pixels = cv2.resize(pixels, reduced_shape[::-1], interpolation=cv2.INTER_AREA)
    if (height, width) != pixels.shape[:2]:
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)
    return pixels


def resize_to_max_side(pixels: np.ndarray, max_side: float) -> np.ndarray:
    """Downscale `pixels` so that neither side exceeds `max_side`, preserving the aspect ratio."""
    height, width = pixels.shape[:2]
    factor = min(1.0, max_side / max(height, width))
    return resize(pixels, max(1, round(height * factor)), max(1, round(width * factor)))


def resize_to_max_side_fast(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Downscale `pixels` so that neither side exceeds `max_side`, by repeated halving.

    The result approximates that of `resize_to_max_side`, and is ten times as fast on a large photo.
    """
    height, width = pixels.shape[:2]
    if max(height, width) < 2 * max_side or min(height, width) < max_side / 4:
        return resize_to_max_side(pixels, max_side)
    factor = max_side / max(height, width)
    while max(pixels.shape[:2]) >= 2 * max_side:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, (round(width * factor), round(height * factor)))


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Return grayscale or RGB `pixels` as (H, W, 3) RGB."""
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def as_grayscale(pixels: np.ndarray) -> np.ndarray:
    """Return grayscale or RGB `pixels` as (H, W) grayscale."""
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def to_network_input(crop: np.ndarray, size: int) -> np.ndarray:
    """Return `crop` as (`size`, `size`, 3) uint8 RGB, the input format of every backbone."""
    return as_rgb(resize(crop, size, size))
