"""Altered copies of a photo are detected, and distinct photos from one session are kept."""

import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from faceprobe.data.copy_detection import HASH_BITS, find_candidate_pairs
from faceprobe.data.images import read_photo
from faceprobe.runs.results import read_csv
from tests.helpers import (
    list_job_directories,
    load_test_dataset,
    make_image_directory,
    read_mean_score,
    save_synthetic_face,
)

ALTERATIONS = [
    lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 4)),
    lambda image: image,
    lambda image: ImageEnhance.Brightness(image).enhance(1.1),
    lambda image: ImageEnhance.Color(image.convert("RGB")).enhance(1.2),
    lambda image: image.convert("L"),
    lambda image: image.point(lambda value: 255 * (value / 255) ** 0.85),
]
DIRECTORY_OVERRIDES = "dataset=folder", "crop=none", "logger=csv"


def save_altered_copies(paths, output_root=None):
    """Save a JPEG copy of each image, in its identity's directory under `output_root`."""
    for index, path in enumerate(paths):
        target = Path(output_root or path.parents[1], path.parent.name, f"altered {path.stem}.jpg")
        target.parent.mkdir(parents=True, exist_ok=True)
        ALTERATIONS[index % len(ALTERATIONS)](Image.open(path)).save(target, quality=80)


def read_job_table(run_name, filename):
    return read_csv(list_job_directories(run_name)[0] / filename)


@pytest.mark.slow
def test_altered_copies_are_grouped_with_their_originals_on_att(tmp_path, shared_directory):
    for path in (shared_directory / "data/att/att_faces").glob("s*/[1-4].pgm"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        shutil.copyfile(path, tmp_path / path.parent.name / path.name)
    save_altered_copies(sorted(tmp_path.glob("*/*.pgm")))
    samples = {sample.record.name: sample for sample in load_test_dataset(tmp_path).samples}
    assert len(samples) == 320
    for name, sample in samples.items():
        original = samples[name.replace("altered ", "").replace(".jpg", ".pgm")]
        assert sample.similarity_group == original.pixel_digest


@pytest.mark.parametrize(
    ("name", "pattern", "expected_count"),
    [
        ("att", None, 400),
        pytest.param(
            "yale", r"(?P<identity>subject\d+)\.(?P<photo>[a-z]+)(\.gif)?", 156, id="yale"
        ),
        ("exyaleb_sample", None, None),
        ("lfw_sample", None, None),
    ],
)
def test_distinct_photos_of_one_session_are_not_grouped(
    shared_directory, name, pattern, expected_count
):
    faces = load_test_dataset(shared_directory / "data" / name, pattern=pattern)
    assert (len(faces) == expected_count) if expected_count else (len(faces) > 100)
    assert faces.similarity_groups is None
    assert not [image for image in faces.excluded if "two names" in image.reason]


def test_a_copy_under_another_identity_is_excluded_with_its_original(tmp_path):
    make_image_directory(tmp_path)
    Image.open(tmp_path / "bob/0.png").save(tmp_path / "cy/mislabeled.jpg")
    excluded_paths = [image.path for image in load_test_dataset(tmp_path).excluded]
    assert excluded_paths == ["bob/0.png", "cy/mislabeled.jpg"]


def test_stored_models_recognize_copies_of_their_training_images(run_cli):
    root = make_image_directory(Path("photos"), images_per_identity=8)
    save_altered_copies(sorted(root.glob("*/*")), "copies")
    overrides = "backbone=vgg_mini", "trainer.precision=32-true", "trainer.max_epochs=1"
    run_cli("train", *DIRECTORY_OVERRIDES, "dataset.root=photos", *overrides, "name=model")
    run_cli("export", "checkpoint=outputs/model", "file=model.onnx")

    def list_queries(run_name, *overrides):
        run_cli("retrieve", *DIRECTORY_OVERRIDES, *overrides, f"name={run_name}")
        paths = read_job_table(run_name, "queries.csv").path
        return {Path(path.replace("altered ", "")).with_suffix("") for path in paths}

    expected = list_queries("originals", "dataset.root=photos", "checkpoint=outputs/model")
    assert len(expected) == 12
    assert list_queries("copies", "dataset.root=copies", "checkpoint=outputs/model") == expected
    onnx_overrides = "backbone=onnx", "backbone.weights=model.onnx"
    assert list_queries("onnx", "dataset.root=copies", *onnx_overrides) == expected


def test_hash_search_matches_an_exhaustive_search():
    rng = np.random.default_rng(0)
    bits = rng.random((400, HASH_BITS)) < 0.5
    bits[200:] = bits[:200] ^ (rng.random((200, HASH_BITS)) < 0.08)
    distances = np.array([np.count_nonzero(bits != row, axis=1) for row in bits])
    expected = np.argwhere(np.triu(distances <= 64, 1)).tolist()
    assert len(expected) > 190
    hashes = [np.packbits(row).tobytes().hex() for row in bits]
    assert sorted(find_candidate_pairs(hashes, 64)) == expected


def test_avif_and_exif_tags_of_the_wrong_type_are_read(shared_directory):
    paths = (shared_directory / "faults").glob("exif_*.jpg")
    assert {read_photo(path).pixels.shape[:2] for path in paths} == {(80, 60)}
    assert read_photo(shared_directory / "faults/noise.avif").pixels.size


def test_unusual_files_are_used_or_reported_without_failing_the_run(run_cli):
    root = make_image_directory(Path("photos"))
    save_synthetic_face(root / "ann/new.avif", 0, 9)
    (root / "ann/clip.mov").write_bytes(b"not an image")
    (root / "ann/dangling.jpg").symlink_to("missing")
    os.mkfifo(root / "bob/pipe.jpg")
    Image.new("RGB", (1, 999)).save(root / "cy/line.png")
    save_synthetic_face(root / os.fsdecode(b"cy/caf\xe9.png"), 2, 9)
    run_cli("retrieve", *DIRECTORY_OVERRIDES, "dataset.root=photos", "descriptors=pixels", "name=a")
    index_overrides = "dataset.root=photos", "backbone=vgg_mini", "crop=none"
    run_cli("index", "gallery=gallery.db", *index_overrides, "name=b")
    run_cli("search", "gallery=gallery.db", "query=photos", "name=c")
    assert (read_mean_score("a", "queries"), read_mean_score("b", "faces")) == (15, 15)
    for run_name in "abc":
        filenames = {Path(path).name for path in read_job_table(run_name, "left_out.csv").path}
        assert filenames == {"clip.mov", "dangling.jpg", "pipe.jpg"}


@pytest.mark.parametrize(("manifest_form", "disk_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_manifest_paths_match_in_any_unicode_normal_form(tmp_path, manifest_form, disk_form):
    make_image_directory(tmp_path, [unicodedata.normalize(disk_form, "José")], 2)
    text = "path,identity\nJosé/0.png,José\nJosé/1.png,José"
    (tmp_path / "list.csv").write_text(unicodedata.normalize(manifest_form, text))
    assert len(load_test_dataset(tmp_path / "list.csv", layout="manifest")) == 2
