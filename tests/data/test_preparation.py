"""The crop cache, excluded images, face selection, alignment and splits."""

import os
import random
import shutil
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from faceprobe import UserError
from faceprobe.data import records
from faceprobe.data.images import Photo, read_photo
from faceprobe.data.preprocessing import crop_cache
from faceprobe.data.preprocessing.alignment import ARCFACE_TEMPLATE, estimate_similarity_transform
from faceprobe.data.preprocessing.cropping import CropConfig, Cropper
from faceprobe.data.sources.synthetic import SyntheticConfig, render_face
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import split_faces
from tests.helpers import load_test_dataset, make_image_directory, save_synthetic_face


@pytest.fixture
def decoded_filenames(monkeypatch):
    filenames = []

    def record_and_read_photo(path):
        filenames.append(path.name)
        return read_photo(path)

    monkeypatch.setattr(records, "read_photo", record_and_read_photo)
    return filenames


@pytest.fixture(scope="module")
def synthetic_faces():
    return load_test_dataset()


@pytest.fixture(scope="module")
def portrait_paths(shared_directory):
    return sorted((shared_directory / "data/lfw_sample/lfw/Naomi_Watts").iterdir())


def copy_images(paths, directory):
    directory.mkdir(parents=True)
    for path in paths:
        shutil.copyfile(path, directory / path.name)


def test_only_a_modified_file_is_decoded_again_even_with_the_same_size_and_mtime(
    tmp_path, decoded_filenames, monkeypatch
):
    monkeypatch.setattr("faceprobe.storage.digests.TIMESTAMP_RESOLUTION_SECONDS", 0)
    root, cache_directory = make_image_directory(tmp_path / "faces"), tmp_path / "cache"
    path = save_synthetic_face(root / "ann" / "x.bmp", 0, 7)
    original_stat = path.stat()
    load_test_dataset(root, cache_directory=cache_directory)
    decoded_filenames.clear()
    load_test_dataset(root, cache_directory=cache_directory).load_crop(0)
    assert not decoded_filenames

    time.sleep(0.02)
    save_synthetic_face(path, 0, 8)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    faces = load_test_dataset(root, cache_directory=cache_directory)
    assert np.array_equal(faces.load_crop(4), render_face(0, 0, 8))
    assert decoded_filenames == ["x.bmp"]


def test_cache_can_be_corrupted_or_deleted_at_any_time(tmp_path):
    root, cache_directory = make_image_directory(tmp_path / "faces"), tmp_path / "cache"
    faces = load_test_dataset(root, cache_directory=cache_directory)
    for path in cache_directory.rglob("*.*"):
        path.write_bytes(path.read_bytes()[:50])
    assert np.array_equal(faces.load_crop(1), render_face(0, 0, 1))
    reloaded = load_test_dataset(root, cache_directory=cache_directory)
    assert reloaded.compute_fingerprint() == faces.compute_fingerprint()

    shutil.rmtree(cache_directory)
    assert np.array_equal(faces.load_crop(2), render_face(0, 0, 2))
    save_synthetic_face(root / "ann" / "3.png", 4, 4)
    with pytest.raises(UserError, match="changed during the run"):
        faces.load_crop(3)


def test_concurrent_and_killed_jobs_leave_the_cache_valid(run_cli_subprocess, tmp_path):
    cache_directory = tmp_path / "cache"
    overrides = "dataset=synthetic", "dataset.synthetic.people=10", f"cache_dir={cache_directory}"
    processes = [run_cli_subprocess("inspect", *overrides, wait=False) for _ in range(3)]
    while len(list(cache_directory.rglob("*.npy"))) < 20 and processes[0].poll() is None:
        time.sleep(0.01)
    processes[0].kill()
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [-signal.SIGKILL, 0, 0]
    faces = load_test_dataset(cache_directory=cache_directory, synthetic=SyntheticConfig(10, 16))
    for index in range(160):
        assert np.array_equal(faces.load_crop(index), render_face(0, *divmod(index, 16)))


def test_an_image_that_a_parallel_job_crops_meanwhile_is_not_decoded_again(
    tmp_path, monkeypatch, decoded_filenames
):
    root, cache_directory = make_image_directory(tmp_path), tmp_path / "cache"
    parallel_results = []

    def map_after_parallel_job(function, items):
        monkeypatch.setattr(crop_cache, "map_in_threads", map)
        parallel_results.append(load_test_dataset(root, cache_directory=cache_directory))
        decoded_filenames.clear()
        return map(function, items)

    monkeypatch.setattr(crop_cache, "map_in_threads", map_after_parallel_job)
    faces = load_test_dataset(root, cache_directory=cache_directory)
    assert not decoded_filenames
    assert faces.samples == parallel_results[0].samples


def test_jobs_with_one_seed_crop_in_different_orders_and_return_the_same_samples(
    tmp_path, monkeypatch
):
    orders, datasets = [], []

    def record_order(function, items):
        orders.append(items)
        return map(function, items)

    monkeypatch.setattr(crop_cache, "map_in_threads", record_order)
    monkeypatch.setattr(crop_cache, "_SHUFFLED_BLOCK_SIZE", 2)
    for name in ("first", "second"):
        random.seed(0)
        datasets.append(load_test_dataset(cache_directory=tmp_path / name))
    assert orders[0] != orders[1]
    assert datasets[0].samples == datasets[1].samples
    for index in range(48):
        assert np.array_equal(datasets[0].load_crop(index), render_face(0, *divmod(index, 8)))


def test_duplicates_are_kept_once_unless_their_identities_conflict(tmp_path):
    root = make_image_directory(tmp_path)
    save_synthetic_face(root / "ann" / "copy.bmp", 0, 1)
    save_synthetic_face(root / "bob" / "mislabeled cy.png", 2, 0)
    reasons = {image.path: image.reason for image in load_test_dataset(root).excluded}
    conflict_reason = "the same image under two names: bob and cy"
    assert reasons == {
        "ann/copy.bmp": "duplicate of ann/1.png",
        "bob/mislabeled cy.png": conflict_reason,
        "cy/0.png": conflict_reason,
    }
    assert len(load_test_dataset(root, duplicates="keep")) == 14


def test_run_fails_if_the_excluded_fraction_is_too_large(run_cli, tmp_path):
    root = make_image_directory(tmp_path / "faces")
    dataset_overrides = "dataset=folder", f"dataset.root={root}", "crop=none"
    command = "retrieve", *dataset_overrides, "descriptors=pixels", "logger=csv"
    (root / "ann" / "0.png").write_bytes(b"")
    output = run_cli(*command).out
    assert "'ann/0.png'" in output
    assert "empty file (1)" in output

    for path in root.glob("bob/*"):
        path.write_bytes(b"")
    error = run_cli(*command, expect_failure=True).err
    assert "5 of 12 images would be excluded (5: empty file" in error


@pytest.mark.parametrize("method", ["viola_jones", "yunet"])
def test_crop_choose_selects_among_faces(shared_directory, portrait_paths, method):
    canvas = Image.new("RGB", (1150, 450), "gray")
    canvas.paste(Image.open(portrait_paths[0]).resize((450, 450)), (0, 0))
    canvas.paste(Image.open(portrait_paths[1]), (450, 100))
    for rule, expected_x in (("central", 575), ("largest", 225)):
        cropper = Cropper(CropConfig(method, rule), shared_directory / "models")
        crop = cropper.crop_subject(Photo(np.asarray(canvas)))
        assert crop.box.center == pytest.approx((expected_x, 225), abs=25)


@pytest.mark.parametrize("method", ["viola_jones", "yunet"])
def test_photo_without_a_face_is_excluded_and_reported(portrait_paths, tmp_path, method):
    copy_images(portrait_paths[:4], tmp_path / "a")
    Image.new("RGB", (250, 250), "gray").save(tmp_path / "a" / "blank.png")
    excluded = load_test_dataset(tmp_path, method).excluded
    assert [(image.path, image.reason) for image in excluded] == [("a/blank.png", "no face found")]


def test_high_resolution_face_is_aligned_like_its_original(shared_directory, portrait_paths):
    image = Image.open(portrait_paths[1])
    cropper = Cropper(CropConfig("yunet"), shared_directory / "models")
    expected = cropper.crop_subject(Photo(np.asarray(image)))
    upscaled = cropper.crop_subject(Photo(np.asarray(image.resize((4000, 4000)))))
    assert upscaled.box == pytest.approx(expected.box.scale(16), abs=80)
    assert np.corrcoef(expected.pixels.ravel(), upscaled.pixels.ravel())[0, 1] > 0.9


def test_cropped_images_without_a_detected_face_are_used_whole(shared_directory, tmp_path):
    directory = shared_directory / "data/exyaleb_sample/CroppedYale/yaleB02"
    # The first images are lit from the front, and the others from behind, where YuNet fails.
    paths = [*directory.glob("*A+000E*.pgm"), *directory.glob("*A-110E*.pgm")]
    copy_images(paths, tmp_path / "a")
    faces = load_test_dataset(tmp_path, "yunet")
    assert len(faces) == len(paths)
    assert not all(sample.is_detected for sample in faces.samples)


def test_similarity_transform_matches_lstsq():
    points = np.random.default_rng(0).normal(ARCFACE_TEMPLATE @ [[2, 0.5], [-0.5, 2]], 3)
    design = np.array([row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])])
    cosine, sine, shift_x, shift_y = np.linalg.lstsq(design, ARCFACE_TEMPLATE.ravel())[0]
    expected = np.array([[cosine, -sine, shift_x], [sine, cosine, shift_y]])
    assert estimate_similarity_transform(points, ARCFACE_TEMPLATE) == pytest.approx(expected)


@pytest.mark.parametrize("repeat", range(5))
def test_split_is_stratified_and_independent_of_order_and_detection(synthetic_faces, repeat):
    faces, config = synthetic_faces, SplitConfig(3, held_out=0.34)
    split = split_faces(faces, config, repeat)
    assert sorted(np.bincount(faces.labels[split.train], minlength=6)) == [0, 0, 3, 3, 3, 3]
    assert sorted([*split.train, *split.val, *split.held_out]) == list(range(48))
    assert not set(faces.labels[split.held_out]) & set(faces.labels[split.train])
    next_split = split_faces(faces, config, repeat + 1)
    assert split.compute_fingerprints(faces) != next_split.compute_fingerprints(faces)

    undetected = tuple(faces.samples[::8])
    detected = [sample for sample in reversed(faces.samples) if sample not in undetected]
    subset = replace(faces, samples=detected, undetected=undetected)
    training_samples = {detected[index] for index in split_faces(subset, config, repeat).train}
    assert training_samples == {faces.samples[index] for index in split.train} - set(undetected)


def test_identity_with_no_detected_training_face_is_still_trained_on(synthetic_faces):
    faces, config = synthetic_faces, SplitConfig(2)
    undetected = tuple(faces.samples[index] for index in split_faces(faces, config).train[:2])
    detected = [sample for sample in faces.samples if sample not in undetected]
    subset = replace(faces, samples=detected, undetected=undetected)
    split = split_faces(subset, config)
    assert sorted(np.bincount(subset.labels[split.train])) == [1, 2, 2, 2, 2, 2]
    assert not len(split.held_out)
