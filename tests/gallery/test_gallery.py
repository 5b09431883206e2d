import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from faceprobe import Gallery, UserError
from faceprobe.gallery.identities import IdentityIndex
from faceprobe.gallery.store import GalleryStore
from faceprobe.inference.photos import PHOTO_BATCH_SIZE
from faceprobe.runs.results import read_csv
from faceprobe.storage.digests import compute_file_sha256
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    save_synthetic_face,
)

MINI_OVERRIDES = "backbone=vgg_mini", "crop=none"
INDEX_ARGUMENTS = "index", "gallery=g.db", "dataset.root=photos"


def get_counts(report):
    return report.embedded, report.moved, report.unchanged, report.forgotten


def test_only_changed_photos_are_embedded_and_other_roots_are_kept(gallery):
    assert get_counts(gallery.index("photos")) == (0, 0, 12, 0)
    assert gallery.search("photos/ann/1.png")[0].matches[0].identity == "ann"
    save_synthetic_face(Path("photos2/dee/0.png"), 3, 0)
    assert get_counts(gallery.index("photos2")) == (1, 0, 0, 0)
    save_synthetic_face(Path("photos/ann/0.png"), 0, 9)
    Path("photos/ann/1.png").rename("photos/bob/moved.png")
    Path("photos/cy/0.png").unlink()
    assert get_counts(gallery.index("photos")) == (1, 1, 9, 2)
    assert len(gallery) == 12
    expected = {"photos/ann/0.png": "ann", "photos/bob/moved.png": "bob", "photos2": "dee"}
    for query, identity in expected.items():
        (answer,) = gallery.search(query, threshold=1e-6)
        assert answer.identity == identity
        assert [match.accepted for match in answer.matches] == [True] + [False] * 4


def test_a_deleted_photo_is_erased_from_the_gallery_and_the_cache(run_cli, gallery, monkeypatch):
    monkeypatch.setattr("faceprobe.storage.digests.TIMESTAMP_RESOLUTION_SECONDS", 0)
    dataset = "dataset=folder", "dataset.root=photos", "cache_dir=cache"
    run_cli("retrieve", *dataset, *MINI_OVERRIDES, "descriptors=pixels", "logger=csv")
    photo, cache = Path("photos/cy/0.png").resolve(), Path("cache")
    (face,) = GalleryStore(Path("g.db")).read_photo_faces(str(photo))
    digest = compute_file_sha256(photo)
    assert len(list(cache.rglob("*.npy"))) == 12
    assert list(cache.rglob("*.matrix"))
    photo.unlink()
    run_cli(*INDEX_ARGUMENTS, "cache_dir=cache")
    assert len(list(cache.rglob("*.npy"))) == 11 + 1  # The new entry holds the degraded centroids.
    assert not list(cache.rglob("*.matrix"))
    contents = [path.read_bytes() for path in [Path("g.db"), *cache.rglob("*.*")]]
    for erased in (face.vector.tobytes(), b"cy/0.png", digest[:32].encode()):
        assert not any(erased in content for content in contents)


def test_a_missing_or_empty_root_deletes_nothing(gallery):
    shutil.rmtree("photos")
    with pytest.raises(UserError, match="no directory"):
        gallery.index("photos")
    Path("photos").mkdir()
    with pytest.raises(UserError, match="no photos"):
        gallery.index("photos")
    assert len(gallery) == 12


@pytest.mark.parametrize(
    ("override", "field"),
    [
        ("seed=1", "model"),
        ("illumination=tan_triggs", "illumination"),
        ("descriptor=35AR", "descriptor"),
    ],
)
def test_a_different_spec_is_refused(run_cli, gallery, override, field):
    error = run_cli(*INDEX_ARGUMENTS, *MINI_OVERRIDES, override, expect_failure=True).err
    assert f"another {field}" in error


def test_an_unreadable_query_is_reported(run_cli, gallery):
    Path("empty.png").touch()
    error = run_cli("search", "gallery=g.db", "query=empty.png", expect_failure=True).err
    assert "empty.png: empty file" in error


def test_a_foreign_or_newer_file_is_refused_and_not_modified(gallery):
    Path("thesis.db").write_text("years of work" * 99)
    with pytest.raises(UserError, match="not a database"):
        Gallery("thesis.db")
    assert Path("thesis.db").read_text() == "years of work" * 99
    with closing(sqlite3.connect("g.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="newer"):
        Gallery("g.db")


def test_search_works_without_the_checkpoint_and_the_photos(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", "crop=none", "name=t")
    for identity, name in enumerate(["=1+1", "b"], 10):  # The model is not trained on these.
        for index in range(4):
            save_synthetic_face(Path("photos", name, f"{index}.png"), identity, index)
    run_cli(*INDEX_ARGUMENTS, "checkpoint=outputs/t")
    shutil.rmtree("outputs")
    shutil.rmtree("photos")
    save_synthetic_face(Path("query.png"), 10, 2)
    output = run_cli("search", "gallery=g.db", "query=query.png", "name=s").out
    assert "extrapolated from the distances" in output
    matches = read_csv(list_job_directories("s")[0] / "matches.csv")
    assert list(matches)[:6] == ["query", "rank", "path", "identity", "distance", "accepted"]
    assert matches.iloc[0][["identity", "accepted", "match_width"]].tolist() == ["=1+1", True, 112]


def test_a_directory_query_prints_one_line_per_face_with_distinct_paths(run_cli):
    paths = []
    for image_index, year in enumerate(["2024", "2025"]):
        for identity_index, name in enumerate(["ann", "bob"]):
            paths.append(f"{year}/{name}/a.png")
            save_synthetic_face(Path("photos", paths[-1]), identity_index, image_index)
    run_cli(*INDEX_ARGUMENTS, "dataset.person_level=2", *MINI_OVERRIDES)
    output = run_cli("search", "gallery=g.db", "query=photos", "threshold=0.001", "name=s").out
    rows = [line.split() for line in output.splitlines() if "a.png" in line]
    assert [(row[0], row[-1]) for row in rows] == [(path, f"photos/{path}") for path in paths]
    matches = read_csv(list_job_directories("s")[0] / "matches.csv")
    assert matches.groupby("query").answer.first().tolist() == ["ann", "bob"] * 2


def test_a_killed_run_leaves_a_gallery_that_the_next_run_completes(run_cli_subprocess, tmp_path):
    photo_count, generator = 3 * PHOTO_BATCH_SIZE, np.random.default_rng(0)
    for index, pixels in enumerate(generator.integers(256, size=(photo_count, 32, 32))):
        directory = tmp_path / "photos" / f"p{index // 16}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    process = run_cli_subprocess(*INDEX_ARGUMENTS, *MINI_OVERRIDES, wait=False)
    store = GalleryStore(tmp_path / "g.db")
    while process.poll() is None and not (store.path.exists() and store.count_faces()):
        time.sleep(0.005)
    process.kill()
    process.communicate()
    gallery = Gallery(store.path)
    stored_count = len(gallery)
    assert 0 < stored_count < photo_count
    report = gallery.index(tmp_path / "photos")
    assert get_counts(report) == (photo_count - stored_count, 0, stored_count, 0)


def test_bystanders_and_impostors_in_real_photos_are_unknown(shared_directory, tmp_path):
    lfw, root = shared_directory / "data/lfw_sample/lfw", tmp_path / "photos"
    watts, karzai, impostor = (
        sorted((lfw / name).iterdir()) for name in ("Naomi_Watts", "Hamid_Karzai", "Jiang_Zemin")
    )
    (root / "watts").mkdir(parents=True)
    group_photo = Image.new("RGB", (750, 250))
    group_photo.paste(Image.open(karzai[1]), (0, 0))
    group_photo.paste(Image.open(watts[1]), (250, 0))
    group_photo.save(root / "watts" / "party.jpg")
    Image.new("RGB", (99, 99)).save(root / "wall.png")
    gallery = Gallery(tmp_path / "g.db")
    assert [image.reason for image in gallery.index(root).excluded] == ["no face found"]
    answers = [gallery.search(photo)[0] for photo in (watts[2], karzai[2], impostor[0])]
    assert [answer.verdict for answer in answers] == ["watts", "unknown", "unknown"]
    bystander = answers[1].matches[0]
    assert bystander.identity == ""
    assert bystander.distance < gallery.threshold.value
    gallery.index(root, named=False)
    assert gallery.search(karzai[2])[0].verdict == "seen, no name"
    assert gallery.search(root / "wall.png")[0].problem == "no face found"
    assert "the backbone's default" in gallery.threshold.source


def test_a_root_keeps_its_settings_and_a_subdirectory_inherits_them(gallery):
    save_synthetic_face(Path("photos/ann/new.png"), 0, 9)
    assert get_counts(gallery.index("photos/ann")) == (1, 0, 4, 0)
    assert gallery.search("photos/ann/new.png")[0].matches[0].identity == "ann"
    gallery.index("photos", named=False)
    assert Gallery("g.db").index("photos").people == 0


def test_undetected_crops_are_added_once_cropped_is_set(run_cli):
    Path("photos").mkdir()
    Image.new("L", (60, 60), 80).save("photos/dark.png")
    output = run_cli(*INDEX_ARGUMENTS, "backbone=vgg_mini", "crop=viola_jones").out
    assert "dataset.cropped=true" in output
    run_cli(*INDEX_ARGUMENTS, "dataset.cropped=true")
    assert len(Gallery("g.db").search("photos")[0].matches) == 1


def test_an_ambiguous_name_is_reported_with_its_matches():
    index = IdentityIndex(["José", "Josè", "Ann"])
    assert index.resolve_name("josé") == "José"
    with pytest.raises(UserError, match="several identities of the gallery: Josè, José"):
        index.resolve_name("jose")
