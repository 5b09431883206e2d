"""The fast paths for large photos give the same results as their reference implementations."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from faceprobe.data.images import read_photo, read_regions
from faceprobe.data.preprocessing.cropping import CropConfig, Cropper
from faceprobe.data.preprocessing.detectors import detect_yunet, fetch_yunet_model


@pytest.fixture(scope="module")
def portrait_paths(shared_directory):
    directories = sorted((shared_directory / "data/lfw_sample/lfw").iterdir())
    return [min(directory.iterdir()) for directory in directories]


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def measure_sharpness(crop):
    return cv2.Laplacian(cv2.resize(crop.pixels, (112, 112)), cv2.CV_32F).std()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_regions_match_slices_of_the_upright_photo(tmp_path, orientation):
    noise = np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg", exif=make_exif(orientation))
    interior, padded = read_regions(path, [(5, 10, 30, 50), (-4, -3, 9, 7)])
    pixels = read_photo(path).pixels
    np.testing.assert_array_equal(interior, pixels[10:50, 5:30])
    np.testing.assert_array_equal(padded[3:, 4:], pixels[:7, :9])
    assert not padded[:3].any()


def test_yunet_matches_opencv(shared_directory, portrait_paths):
    model_path = fetch_yunet_model(shared_directory / "models")
    for index, path in enumerate(portrait_paths[:8]):
        pixels = np.ascontiguousarray(read_photo(path).pixels[: 250 - 9 * index, 5 * index :])
        reference = cv2.FaceDetectorYN.create(str(model_path), "", pixels.shape[1::-1], 0.6)
        _, expected = reference.detect(np.ascontiguousarray(pixels[..., ::-1]))
        faces = detect_yunet(pixels, 1280, model_path)
        actual = [[*face.box, *face.landmarks.ravel(), face.score] for face in faces]
        np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_draft_decoding_matches_full_resolution_crops(shared_directory, portrait_paths, tmp_path):
    canvas = Image.new("RGB", (3000, 4000), "gray")
    for index, size in enumerate((1300, 500, 230, 170)):
        face = Image.open(portrait_paths[index + 2]).crop((60, 40, 190, 210))
        canvas.paste(face.resize((size * 130 // 250, size * 170 // 250)), (700, 950 * index + 50))
    canvas.rotate(90, expand=True).save(path := tmp_path / "a.jpg", quality=95, exif=make_exif(6))
    cropper = Cropper(CropConfig("yunet"), shared_directory / "models")
    draft, crops = cropper.crop_all_faces_from_file(path, 56)
    expected_crops = cropper.crop_all_faces(read_photo(path))
    assert (draft.scale, len(crops), len(expected_crops)) == (2, 4, 4)

    draft_crops = cropper.crop_all_faces(draft)
    for crop, expected, draft_crop in zip(crops, expected_crops, draft_crops, strict=True):
        assert crop.box == pytest.approx(expected.box, abs=0.15 * expected.box.width)
        assert np.corrcoef(crop.pixels.ravel(), expected.pixels.ravel())[0, 1] > 0.9
        # Only the faces narrower than 56 pixels in the draft are read again at full resolution.
        is_sharper = measure_sharpness(crop) > 1.1 * measure_sharpness(draft_crop)
        assert is_sharper == (crop.box.width < 112)
