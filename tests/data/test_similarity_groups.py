"""Similar images are all kept, lie on one side of a split, and count as one image."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from faceprobe import UserError
from faceprobe.data.sources.synthetic import render_face
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import split_faces
from faceprobe.runs.results import read_csv
from tests.helpers import (
    list_job_directories,
    load_test_dataset,
    make_image_directory,
    read_mean_score,
    read_run_results,
    save_synthetic_face,
)

DIRECTORY_OVERRIDES = "dataset=folder", "dataset.root=photos", "crop=none", "logger=csv"
TRAIN_OVERRIDES = "backbone=vgg_mini", "trainer.max_epochs=1", "trainer.precision=32-true"
YALE_PATTERN = r"(?P<identity>subject\d+)\.(?P<photo>[a-z]+)(\.gif)?"


def save_cropped_copy(path, target=None, margin=2):
    image = Image.open(path)
    target = target or path.with_name(f"copy{margin} {path.stem}.png")
    target.parent.mkdir(parents=True, exist_ok=True)
    image.crop((margin, margin, image.width - margin, image.height - margin)).save(target)


def list_subset_names(faces, split):
    subsets = split.train, split.val, split.held_out
    return [{faces.samples[index].record.name for index in indices} for indices in subsets]


@pytest.mark.slow
def test_small_frames_of_a_fixed_camera_are_all_kept(tmp_path, shared_directory):
    for path in (shared_directory / "data/yale").rglob("subject*"):
        image = Image.open(path).convert("L").resize((64, 49), Image.Resampling.LANCZOS)
        image.save(tmp_path / path.name, "PNG")
    faces = load_test_dataset(tmp_path, pattern=YALE_PATTERN)
    assert len(faces) == 156  # Nine of the 165 files are identical to another.
    assert all(image.reason.startswith(("duplicate", "another")) for image in faces.excluded)
    group_counts = pd.Series(faces.similarity_groups).groupby(faces.labels).nunique()
    assert group_counts.min() >= 6


@pytest.mark.slow
def test_a_chain_of_similar_frames_is_not_one_group(tmp_path):
    first, last = (render_face(0, 0, index).astype(float) for index in (0, 1))
    (tmp_path / "ann").mkdir()
    for index, fraction in enumerate(np.linspace(0, 1, 40)):
        frame = np.uint8((1 - fraction) * first + fraction * last)
        Image.fromarray(frame).save(tmp_path / f"ann/{index:02}.png")
    groups = load_test_dataset(tmp_path).similarity_groups
    assert groups[0] != groups[-1]
    assert 3 <= len(set(groups)) <= 15


def test_many_copies_of_one_photo_are_one_group(tmp_path):
    source = save_synthetic_face(tmp_path / "ann/0.png", 0, 0)
    save_cropped_copy(source, margin=3)
    for path in list(tmp_path.glob("ann/*")):  # Each version's copies are nearest to each other.
        for quality in range(88, 96):
            Image.open(path).save(path.with_suffix(f".{quality}.jpg"), quality=quality)
    assert load_test_dataset(tmp_path).similarity_groups.tolist() == [0] * 18


def test_mirrored_copies_are_grouped_with_their_original(tmp_path):
    root = make_image_directory(tmp_path, ["ann"], 2)
    ImageOps.mirror(Image.open(root / "ann/0.png")).save(root / "ann/2.jpg")
    save_cropped_copy(root / "ann/2.jpg", root / "ann/3.png")
    assert load_test_dataset(root).similarity_groups.tolist() == [0, 1, 0, 0]


def test_small_lookalikes_of_different_identities_are_kept_and_not_grouped(tmp_path):
    image = Image.fromarray(render_face(0, 0, 0)).resize((48, 48))
    for quality, name in enumerate(["ann", "bob"], 90):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "0.jpg", quality=quality)
    faces = load_test_dataset(tmp_path)
    assert (len(faces), faces.similarity_groups) == (2, None)


@pytest.mark.parametrize(
    "config", [SplitConfig(), SplitConfig(2, held_out=0.3, seed=1), SplitConfig(folds=3, fold=1)]
)
def test_a_cropped_copy_joins_its_original_and_changes_no_split(tmp_path, config):
    root = make_image_directory(tmp_path, images_per_identity=6)
    faces = load_test_dataset(root)
    expected = list_subset_names(faces, split_faces(faces, config))
    for path in list(root.glob("*/[0-2].png")):
        save_cropped_copy(path)
    for names in expected:
        names |= {name.replace("/", "/copy2 ") for name in names if name[-5] in "012"}
    faces = load_test_dataset(root)
    assert list_subset_names(faces, split_faces(faces, config)) == expected


def test_a_copy_binds_the_manifest_groups_of_both_images(tmp_path):
    root = make_image_directory(tmp_path, images_per_identity=8)
    save_cropped_copy(root / "ann/0.png")
    videos = {"ann/0.png": "a", "ann/1.png": "a", "ann/copy2 0.png": "b", "ann/2.png": "b"}
    names = [path.relative_to(root).as_posix() for path in root.glob("*/*.png")]
    lines = [f"{name},{Path(name).parent},{videos.get(name, '')}" for name in names]
    (root / "list.csv").write_text("\n".join(["path,identity,group", *lines]))
    faces = load_test_dataset(root / "list.csv", layout="manifest")
    for seed in range(20):
        subsets = list_subset_names(faces, split_faces(faces, SplitConfig(seed=seed)))
        assert any(videos.keys() <= names for names in subsets)


def test_a_copy_of_a_training_image_in_a_predefined_split_is_not_validated(tmp_path):
    make_image_directory(tmp_path / "train")
    save_synthetic_face(tmp_path / "val/ann/new.png", 0, 9)
    save_cropped_copy(tmp_path / "train/ann/0.png", tmp_path / "val/ann/copy.png")
    faces = load_test_dataset(tmp_path)
    train, val, _ = list_subset_names(faces, split_faces(faces, SplitConfig()))
    assert (len(faces), len(train), val) == (14, 12, {"val/ann/new.png"})


def test_identities_that_the_model_was_trained_on_are_never_held_out():
    faces, config = load_test_dataset(), SplitConfig(held_out=0.5)
    for known_count, expected_count in [(2, 3), (5, 1)]:
        known = set(faces.identities[:known_count])
        split = split_faces(faces, config, known_identities=known)
        held_out = {faces.identities[label] for label in faces.labels[split.held_out]}
        assert len(held_out - known) == len(held_out) == expected_count
    with pytest.raises(UserError, match=r"split\.held_out=0\.5 .* trained on all 6"):
        split_faces(faces, config, known_identities=set(faces.identities))


@pytest.mark.slow
def test_a_continued_checkpoint_holds_out_only_new_identities(run_cli):
    make_image_directory(Path("photos"), ["ann", "bob", "cy", "dee"])
    run_cli("train", *DIRECTORY_OVERRIDES, *TRAIN_OVERRIDES, "name=start")
    shutil.rmtree("photos")
    for identity, name in enumerate(["ann", "bob", "cy", "dee", "eve", "flo"]):
        for index in range(10, 14):
            save_synthetic_face(Path("photos", name, f"{index}.png"), identity, index)
    overrides = *DIRECTORY_OVERRIDES, "checkpoint=outputs/start", "split.held_out=0.34"
    run_cli("train", *overrides, "trainer.max_epochs=1", "name=continued")
    outcomes = read_csv(list_job_directories("continued")[0] / "outcomes.csv")
    assert set(outcomes.identity[outcomes.subset == "held_out"]) == {"eve", "flo"}
    run_cli("classify", *overrides, "pipelines=deep_nn", "repeats=3", "name=classified")
    outcomes = read_csv(list_job_directories("classified")[0] / "outcomes.csv")
    assert set(outcomes.identity) == {"ann", "bob", "cy", "dee"}


@pytest.mark.slow
def test_training_weighs_groups_and_its_checkpoint_knows_cropped_copies(run_cli):
    root = make_image_directory(Path("photos"), images_per_identity=6)
    for path in list(root.glob("*/*")):
        save_cropped_copy(path, Path("cropped", *path.parts[1:]))
        for margin in range(1, 1 + int(path.stem) % 3):
            save_cropped_copy(path, margin=margin)
    run_cli("train", *DIRECTORY_OVERRIDES, *TRAIN_OVERRIDES, "name=model")
    outcomes = read_csv(list_job_directories("model")[0] / "outcomes.csv").query("epoch == 1")
    outcomes["photo"] = outcomes.path.str.replace(r"copy. ", "", regex=True)
    by_photo = outcomes.groupby("photo")[["val_error", "val_loss", "weight"]]
    assert by_photo.sum().weight.tolist() == pytest.approx([1] * 9, abs=1e-3)
    assert len(outcomes) == sum(1 + int(photo[-5]) % 3 for photo in set(outcomes.photo))
    for metric in ("val_error", "val_loss"):
        expected = by_photo.mean()[metric].mean()
        assert read_mean_score("model", metric, epoch=1) == pytest.approx(expected, abs=1e-3)
    assert outcomes.arp_at_5.max() == 40  # Each photo has two others to retrieve.

    overrides = "dataset=folder", "dataset.root=cropped", "checkpoint=outputs/model"
    run_cli("retrieve", *overrides, "logger=csv", "name=cropped")
    queries = read_csv(list_job_directories("cropped")[0] / "queries.csv")
    assert set(queries.path) == set(outcomes.photo)


@pytest.mark.slow
def test_cropped_copies_barely_move_classification_and_retrieval(run_cli, shared_directory):
    for path in (shared_directory / "data/att/att_faces").glob("s*/[1-4].pgm"):
        Path("photos", path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, Path("photos", path.parent.name, path.name))

    def compute_scores(run_name):
        overrides = *DIRECTORY_OVERRIDES, f"name={run_name}"
        run_cli("classify", *overrides, "pipelines=pca_nn", "repeats=10")
        run_cli("retrieve", *overrides, "descriptors=pixels")
        return read_run_results(run_name).groupby("metric").value.mean()

    expected = compute_scores("before")
    for path in list(Path("photos").glob("*/*")):
        save_cropped_copy(path)
    scores, metrics = compute_scores("after"), ["error", "arp_at_1", "map"]
    assert (expected.queries, scores.queries) == (160, 320)
    assert scores[metrics].tolist() == pytest.approx(expected[metrics].tolist(), abs=2.5)
