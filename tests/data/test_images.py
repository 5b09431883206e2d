"""Image decoding in every supported format, and illumination normalization."""

import bz2
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from scipy.ndimage import gaussian_filter

from faceprobe import UserError
from faceprobe.data.images import UnreadableImageError, read_photo
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.sources.synthetic import render_face
from tests.helpers import load_test_dataset, make_image_directory

RGB = render_face(0, 1, 1)[:, 10:102].copy()
GRAY = RGB[..., 1].copy()


def make_pillow_writer(pixels, mode=None, **options):
    def write_image(path):
        image = Image.fromarray(pixels)
        (image.convert(mode) if mode else image).save(path, **options)

    return write_image


def make_netpbm_writer(pixels, max_value, is_ascii=False, compress=bytes):
    values = np.round(pixels * (max_value / 255)).astype(">u2" if max_value > 255 else "u1")
    header = f"P{pixels.ndim + (0 if is_ascii else 3)}\n# a comment\n92 112\n{max_value}\n".encode()
    body = " ".join(map(str, values.flat)).encode() if is_ascii else values.tobytes()
    return lambda path: path.write_bytes(compress(header + body))


def write_palette_image(path):
    image = Image.fromarray(255 - GRAY)
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    image.save(path)


def write_heic_image(path, pixels=RGB, **options):
    image = Image.fromarray(pixels)
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(path, quality=90, **options)


# By file name: the expected pixels, and a function that writes the file.
LOSSLESS_FILES = {
    "a.png": (RGB, make_pillow_writer(RGB)),
    "alpha.PNG": (RGB, make_pillow_writer(RGB, "RGBA")),
    "a.bmp": (RGB, make_pillow_writer(RGB)),
    "a.TIF": (RGB, make_pillow_writer(RGB, compression="tiff_lzw")),
    "cmyk.tiff": (RGB, make_pillow_writer(RGB, "CMYK")),
    "a.webp": (RGB, make_pillow_writer(RGB, lossless=True)),
    "ascii.ppm": (RGB, make_netpbm_writer(RGB, 255, is_ascii=True)),
    "16bit.ppm": (RGB, make_netpbm_writer(RGB, 65535)),
    "a.ppm.bz2": (RGB, make_netpbm_writer(RGB, 255, compress=bz2.compress)),
    "a.pgm": (GRAY, make_netpbm_writer(GRAY, 255)),
    "ascii.pgm": (GRAY, make_netpbm_writer(GRAY, 1000, is_ascii=True)),
    "10bit.pgm": (GRAY, make_netpbm_writer(GRAY, 1023)),
    "16bit.pgm": (GRAY, make_netpbm_writer(GRAY, 65535)),
    "subject01.happy": (GRAY, make_pillow_writer(GRAY, format="GIF")),
    "16bit.png": (GRAY, make_pillow_writer(GRAY.astype(np.uint16) * 257)),
    "16bit.tif": (GRAY, make_pillow_writer(GRAY.astype(np.uint16) * 257)),
    "float.tif": (GRAY, make_pillow_writer(GRAY / np.float32(255))),
    "gray as rgb.png": (GRAY, make_pillow_writer(GRAY, "RGB")),
    "gray alpha.png": (GRAY, make_pillow_writer(GRAY, "LA")),
    "palette.png": (GRAY, write_palette_image),
}
LOSSY_FILES = {
    "a.JPG": (RGB, make_pillow_writer(RGB, quality=92)),
    "cmyk.jpeg": (RGB, make_pillow_writer(RGB, "CMYK", quality=92)),
    "a.webp": (RGB, make_pillow_writer(RGB, quality=92)),
    "a.HEIC": (RGB, write_heic_image),
    "6bit.pgm": (GRAY, make_netpbm_writer(GRAY, 63)),
}


@pytest.mark.parametrize("filename", LOSSLESS_FILES)
def test_lossless_formats_decode_exactly(filename, tmp_path):
    expected, write_image = LOSSLESS_FILES[filename]
    write_image(tmp_path / filename)
    assert np.array_equal(read_photo(tmp_path / filename).pixels, expected)


@pytest.mark.parametrize("filename", LOSSY_FILES)
def test_lossy_formats_decode_approximately(filename, tmp_path):
    expected, write_image = LOSSY_FILES[filename]
    write_image(tmp_path / filename)
    assert np.abs(read_photo(tmp_path / filename).pixels - expected.astype(int)).mean() < 4


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_decoded_upright(orientation, suffix, tmp_path):
    transposed = RGB.swapaxes(0, 1)
    variants = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1]]
    variants += [transposed, transposed[::-1], transposed[::-1, ::-1], transposed[:, ::-1]]
    pixels, path = variants[orientation - 1], tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if suffix == "heic":
        write_heic_image(path, pixels, exif=exif.tobytes())
    else:
        options = {} if suffix == "tif" else {"quality": 95}
        Image.fromarray(pixels).save(path, exif=exif, **options)
    assert np.abs(read_photo(path).pixels - RGB.astype(int)).mean() < 4


@pytest.mark.parametrize(
    "filename", ["a.JPG", "a.png", "a.pgm", "a.ppm.bz2", "a.bmp", "a.HEIC", "a.webp"]
)
def test_truncated_and_empty_files_are_rejected(filename, tmp_path):
    path = tmp_path / filename
    _, write_image = (LOSSY_FILES | LOSSLESS_FILES)[filename]
    write_image(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableImageError, match=r"cannot be read|damaged"):
        read_photo(path)
    path.write_bytes(b"")
    with pytest.raises(UnreadableImageError, match="empty"):
        read_photo(path)


@pytest.mark.parametrize("filename", ["a.heic", "misnamed.jpg", "no_suffix"])
def test_a_heif_file_without_the_extra_stops_the_command(filename, tmp_path, monkeypatch):
    root = make_image_directory(tmp_path / "photos")
    Image.fromarray(RGB).save(root / "ann/a.avif")
    write_heic_image(tmp_path / filename, GRAY[..., None].repeat(3, 2))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert len(load_test_dataset(root)) == 13
    (tmp_path / filename).rename(root / "bob" / filename)
    with pytest.raises(UserError, match=rf"{filename} is a HEIF image.*\[heif\]"):
        load_test_dataset(root, cache_directory=tmp_path / "cache")


def test_header_that_declares_too_many_pixels_is_rejected(tmp_path):
    Image.fromarray(GRAY).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UnreadableImageError, match="too large"):
        read_photo(path)


def test_decompression_stops_at_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("faceprobe.data.images.MAX_DECOMPRESSED_BYTES", 1000)
    (tmp_path / "a.ppm.bz2").write_bytes(bz2.compress(b"P5 40 40 255 " + bytes(1600)))
    with pytest.raises(UnreadableImageError, match="1,000 bytes unpacked"):
        read_photo(tmp_path / "a.ppm.bz2")


def test_200_megapixel_photo_is_downscaled_and_records_its_scale(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    photo = read_photo(tmp_path / "a.jpg")
    assert (photo.pixels.shape, photo.scale) == ((3060, 4080), 4)


def test_tan_triggs_matches_its_formula_and_is_invariant_to_gain():
    image = GRAY.astype(float) ** 0.2
    image = gaussian_filter(image, 1, mode="mirror") - gaussian_filter(image, 2, mode="mirror")
    image /= np.mean(np.abs(image) ** 0.1) ** 10
    image /= np.mean(np.minimum(np.abs(image), 10) ** 0.1) ** 10
    normalize = Illumination("tan_triggs")
    assert normalize(GRAY) == pytest.approx(127.5 * (1 + np.tanh(image / 10)), abs=1.01)
    assert np.abs(normalize(GRAY // 2).astype(int) - normalize(GRAY // 2 * 2)).max() <= 1
    assert np.ptp(normalize(np.full((20, 20), 7, np.uint8))) == 0
