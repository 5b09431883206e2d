"""On real photos, a face gets its correct identity or none."""

import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageFilter

import faceprobe
from faceprobe import Gallery, UserError
from faceprobe.commands.faces import build_data_source
from faceprobe.commands.inspect import InspectConfig
from faceprobe.commands.launcher import resolve_base_config
from faceprobe.config.composition import Invocation
from faceprobe.data.images import Photo, read_photo
from faceprobe.data.preprocessing.alignment import align_face
from faceprobe.data.preprocessing.cropping import CropConfig, Cropper
from faceprobe.data.preprocessing.detectors import Detection, fetch_yunet_model
from faceprobe.data.preprocessing.multiscale_detector import MultiscaleDetector
from faceprobe.data.records import IDENTITY_MISMATCH_REASON
from faceprobe.inference.calibration import MOBILEFACENET_CALIBRATION
from faceprobe.inference.group_photos import find_unverified_indices
from faceprobe.inference.labeling_rule import select_references
from faceprobe.models.components import open_catalog
from tests.helpers import TRAIN_ARGUMENTS, list_job_directories, load_test_dataset

DATASET_OVERRIDES = "dataset=folder", "dataset.root=photos"
INDEX_ARGUMENTS = "index", "gallery=g.db", "dataset.root=photos"
LANDMARKS = [40, 50, 72, 52, 55, 70, 42, 88, 70, 90]
LANDMARK_NAMES = "lefteye", "right_eye", "nose", "leftmouth", "rightmouth"


@pytest.fixture(scope="module")
def lfw(shared_directory):
    """The paths of each identity that has at least eight photos."""
    directories = sorted((shared_directory / "data/lfw_sample/lfw").iterdir())
    photos = {directory.name: sorted(directory.iterdir()) for directory in directories}
    return {name: paths for name, paths in photos.items() if len(paths) >= 8}


@pytest.fixture(scope="module")
def gallery_path(lfw, tmp_path_factory):
    """A gallery of each identity's first three photos. Tests must not modify it."""
    root = tmp_path_factory.mktemp("library")
    for name, paths in lfw.items():
        save_images(root / "photos" / name, map(Image.open, paths[:3]))
    Gallery(root / "g.db").index(root / "photos")
    return root / "g.db"


@pytest.fixture
def gallery(gallery_path, tmp_path):
    return Gallery(shutil.copy(gallery_path, tmp_path))


@pytest.fixture
def stub_search_sheet(monkeypatch):
    monkeypatch.setattr("faceprobe.commands.search.save_search_sheet", lambda *_: None)


def save_images(directory, images):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        image.save(directory / f"{index:02}.png", compress_level=0)
    return directory


def select_subject_answers(answers):
    by_query = {}
    for answer in answers:
        by_query.setdefault(answer.query, answer)
    return list(by_query.values())


def make_group_photo(lfw, *names):
    photo = Image.new("RGB", (250 * len(names), 250))
    for index, name in enumerate(names):
        photo.paste(Image.open(lfw[name][5]), (250 * index, 0))
    return photo


def make_foreground_photo(background_path, foreground_path, foreground_size=500, height=500):
    """Return a photo with one face at the left edge and another in the center."""
    photo = Image.new("RGB", (1000, height))
    photo.paste(Image.open(background_path), (0, 100))
    foreground = Image.open(foreground_path).resize((foreground_size, foreground_size))
    photo.paste(foreground, ((1000 - foreground_size) // 2, (height - foreground_size) // 2))
    return photo


def load_labeled_faces(*overrides):
    """Return the faces that a command would use, and the indices whose label is a guess."""
    overrides, catalog = [*DATASET_OVERRIDES, *overrides], open_catalog(())
    invocation = Invocation.from_overrides("inspect", InspectConfig, overrides, catalog)
    cfg = resolve_base_config(invocation)
    faces = build_data_source(cfg).load_faces()
    return faces, find_unverified_indices(faces, cfg.dataset)


def read_job_csv(run_name, filename):
    return pd.read_csv(list_job_directories(run_name)[0] / filename)


@pytest.mark.parametrize(
    "degrade",
    [
        lambda image: image.filter(ImageFilter.GaussianBlur(5)),
        lambda image: Image.fromarray(cv2.filter2D(np.asarray(image), -1, np.eye(15) / 15)),
        lambda image: image.resize((30, 30), Image.BOX).resize((250, 250), Image.BICUBIC),
        lambda image: ImageEnhance.Brightness(image).enhance(0.04),
    ],
    ids=["blur", "motion_blur", "low_resolution", "underexposure"],
)
def test_a_low_quality_face_is_not_matched_and_does_not_move_the_threshold(
    lfw, gallery, tmp_path, degrade
):
    threshold, (first, *others) = gallery.threshold.value, lfw
    save_images(tmp_path / "more" / first, [degrade(Image.open(path)) for path in lfw[first][3:5]])
    assert len(gallery.index(tmp_path / "more", cropped=True).low_quality) == 2
    assert gallery.threshold.value == pytest.approx(threshold, abs=0.002)
    queries = [degrade(Image.open(lfw[name][4])) for name in others]
    answers = select_subject_answers(gallery.search(save_images(tmp_path / "queries", queries)))
    for answer, name in zip(answers, others, strict=True):
        assert answer.identity in (None, name)
    assert sum(answer.verdict == "too poor to recognise" for answer in answers) >= len(others) - 2


@pytest.mark.parametrize("degrees", [35, 90, 180, 270])
def test_rotated_faces_are_identified(lfw, gallery, tmp_path, degrees):
    rotated = [Image.open(paths[4]).rotate(degrees, Image.BICUBIC) for paths in lfw.values()]
    save_images(tmp_path / "more" / next(iter(lfw)), rotated[:1])
    gallery.index(tmp_path / "more")
    answers = select_subject_answers(gallery.search(save_images(tmp_path / "queries", rotated)))
    assert [answer.identity for answer in answers] == list(lfw)


def test_the_verdict_depends_neither_on_k_nor_on_an_indexed_copy_of_the_query(run_cli, lfw):
    paths, impostor = lfw["Naomi_Watts"], lfw["Jiang_Zemin"][0]
    save_images(Path("photos/Naomi"), [Image.open(paths[1])])
    queries = save_images(Path("photos/2024 Trip"), map(Image.open, [*paths[2:8], impostor]))
    gallery = Gallery("g.db")
    gallery.index("photos", people=".")
    verdicts, *other_verdicts = (
        [answer.verdict for answer in select_subject_answers(gallery.search(queries, k))]
        for k in (1, 5, 20)
    )
    assert other_verdicts == [verdicts, verdicts]
    assert verdicts.count("Naomi") >= 5
    assert verdicts[-1] == "unknown"

    photos = faceprobe.run("search", ["gallery=g.db", "person=naomí"]).results
    assert photos.how.tolist() == ["filed"] + ["recognised"] * verdicts.count("Naomi")
    error = run_cli("search", "gallery=g.db", "person=Naomii", expect_failure=True).err
    assert "names: Naomi." in error


@pytest.mark.usefixtures("stub_search_sheet")
def test_small_faces_in_a_large_photo_are_detected_and_annotated(run_cli, lfw, gallery_path):
    canvas = Image.new("RGB", (4000, 3000), "gray")
    photos = [path for paths in lfw.values() for path in paths[3:5]]
    corners = [(300 + 450 * (index % 8), 400 + 600 * (index // 8)) for index in range(len(photos))]
    for corner, path in zip(corners, photos, strict=True):
        canvas.paste(Image.open(path).resize((105, 105), Image.LANCZOS), corner)
    canvas.save("group.jpg", quality=95)
    run_cli("search", f"gallery={gallery_path}", "query=group.jpg", "k=1", "name=a")
    matches = read_job_csv("a", "matches.csv")
    boxes = matches[["query_x", "query_y", "query_width", "query_height"]].to_numpy()
    centers = boxes[:, :2] + boxes[:, 2:] / 2
    offsets = np.linalg.norm(centers[:, None] - (np.array(corners) + 52), axis=2)
    assert offsets.min(0).max() < 15
    expected = [path.parent.name for path in photos]
    assert np.mean(matches.answer[offsets.argmin(0)].to_numpy() == expected) > 0.8
    annotated = read_photo(list_job_directories("a")[0] / "drawn/1-group.jpg").pixels
    x, y = matches.query_x[0] + 1, matches.query_y[0] + matches.query_height[0] // 2
    original = Image.open("group.jpg").getpixel((int(x), int(y)))
    assert np.abs(annotated[y, x].astype(int) - original).max() > 30


def test_boxes_are_clipped_and_a_close_up_has_one_face(lfw, shared_directory):
    cropper = Cropper(CropConfig("yunet"), shared_directory / "models")
    for paths in list(lfw.values())[:6]:
        pixels = np.asarray(Image.open(paths[0]))
        crops = cropper.crop_all_faces(Photo(pixels[80:, 92:].copy()))
        assert crops
        assert all(min(crop.box) >= 0 for crop in crops)
        close_up = cv2.resize(pixels[55:185, 60:190], (4000, 4000), interpolation=cv2.INTER_CUBIC)
        assert len(cropper.crop_all_faces(Photo(close_up))) == 1


def test_a_fine_tuned_model_does_not_use_the_released_threshold(run_cli, lfw):
    dataset = "dataset.synthetic.people=2", "dataset.synthetic.images_per_person=4"
    model = "backbone=mobilefacenet", "crop=none", "backbone.freeze_until=conv2"
    run_cli(*TRAIN_ARGUMENTS, *dataset, *model, "trainer.max_epochs=1", "name=t")
    save_images(Path("photos"), [Image.open(paths[0]) for paths in list(lfw.values())[:4]])
    output = run_cli(*INDEX_ARGUMENTS, "named=false", "crop=yunet", "checkpoint=outputs/t").out
    assert "Threshold: none, since 0 labeled faces" in output


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("landmarks", " ".join(map(str, LANDMARKS))),
        ("Landmarks", f'"{np.reshape(LANDMARKS, (5, 2)).tolist()}"'),
        (
            ",".join(f"{name}_{axis}" for name in LANDMARK_NAMES for axis in "xy"),
            ",".join(map(str, LANDMARKS)),
        ),
    ],
)
def test_a_manifest_may_supply_landmarks(tmp_path, header, cells):
    pixels = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (tmp_path / "list.csv").write_text(f"path,identity,{header}\na.png,ann,{cells}")
    crop = load_test_dataset(tmp_path / "list.csv", layout="manifest").load_crop(0)
    assert np.array_equal(crop, align_face(pixels, np.reshape(LANDMARKS, (5, 2)).astype(float)))


def test_a_pair_list_may_supply_landmarks_and_a_wrong_order_is_reported(run_cli):
    pixels = np.random.default_rng(0).integers(256, size=(200, 200), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    cell, shifted = (" ".join(str(value + shift) for value in LANDMARKS) for shift in (0, 60))
    rows = [f"a.png,a.png,1,{cell},{cell}", f"a.png,a.png,0,{cell},{shifted}"] * 2
    text = "\n".join(["path1,path2,same,landmarks1,landmarks2", *rows])
    Path("p.csv").write_text(text)
    arguments = "verify", "pairs=p.csv", "backbone=vgg_mini", "crop=none", "logger=csv", "name=a"
    run_cli(*arguments)
    assert (read_job_csv("a", "pairs.csv").embedding > 1e-4).tolist() == [False, True] * 2
    swapped_eyes = " ".join(map(str, LANDMARKS[2:4] + LANDMARKS[:2] + LANDMARKS[4:]))
    Path("p.csv").write_text(text.replace(cell, swapped_eyes))
    assert "line 2: the landmarks form no face" in run_cli(*arguments, expect_failure=True).err


def test_a_gallery_labels_the_matching_face_of_a_group_photo(lfw, gallery, tmp_path):
    target, central, other = list(lfw)[:3]
    photo = make_group_photo(lfw, target, central, other)
    # The newcomer has no reference, so the central face takes that label.
    expected_indices = {target: 0, "a newcomer": 1}
    for name in expected_indices:
        save_images(tmp_path / "more" / name, [photo])
    gallery.index(tmp_path / "more")
    for name, index in expected_indices.items():
        labeled = [match for match in gallery.photos_of(name) if match.identity]
        (match,) = (match for match in labeled if "more" in match.path)
        assert match.box.center[0] // 250 == index


def test_a_gallery_and_a_dataset_choose_the_same_reference_photos(lfw, run_cli, monkeypatch):
    chosen_digests = []

    def record_references(photos):
        references = select_references(photos)
        chosen_digests.append({photos[key].digest for keys in references.values() for key in keys})
        return references

    for module in ("gallery.subjects", "inference.group_photos"):
        monkeypatch.setattr(f"faceprobe.{module}.select_references", record_references)
    target, friend, other = list(lfw)[:3]
    portraits = [Image.open(path).crop((40, 30, 210, 220)) for path in lfw[target][:8]]
    save_images(Path("photos/ann"), [*portraits, make_group_photo(lfw, target, friend, other)])
    Gallery("g.db").index("photos")
    run_cli("inspect", *DATASET_OVERRIDES)
    assert len(chosen_digests[0]) == 5
    assert chosen_digests == [chosen_digests[0]] * 2


def test_a_group_photo_without_its_identity_labels_no_face(lfw, run_cli):
    target, friend, other = list(lfw)[:3]
    photo = make_group_photo(lfw, other, friend, other)
    save_images(Path("photos/ann"), [*map(Image.open, lfw[target][:2]), photo])
    save_images(Path("photos/bob"), [Image.open(lfw[target][3])])
    gallery = Gallery("g.db")
    for _ in range(2):  # The second run finds no changes.
        assert "no face matches" in run_cli(*INDEX_ARGUMENTS).out
        answer = gallery.search(lfw[friend][0])[0]
        assert (answer.verdict, answer.matches[0].is_bystander) == ("unknown", True)

    # The label is a guess until a reference is added.
    save_images(Path("photos/cy"), [photo])
    assert "central face unchecked" in run_cli(*INDEX_ARGUMENTS).out
    Image.open(lfw[friend][5]).crop((50, 40, 200, 210)).save("photos/cy/alone.png")
    assert gallery.index("photos").guessed == []
    assert len([match for match in gallery.photos_of("cy") if match.identity]) == 2
    with pytest.raises(UserError, match="names: ann"):
        gallery.photos_of("Anne")


def test_copies_of_a_misfiled_photo_count_as_one_reference(lfw, tmp_path):
    target, central, other = list(lfw)[:3]
    portraits = map(Image.open, [*lfw[target][:2], *[lfw[central][0]] * 5])
    group_photo = make_group_photo(lfw, target, central, other)
    alone = [portrait.crop((50, 40, 200, 210)) for portrait in portraits]
    save_images(tmp_path / "photos/ann", [group_photo, *alone])
    gallery = Gallery(tmp_path / "g.db")
    gallery.index(tmp_path / "photos")
    labeled = [match for match in gallery.photos_of("ann") if match.identity]
    (match,) = (match for match in labeled if match.path.endswith("00.png"))
    assert match.box.center[0] < 250


def test_a_dataset_labels_the_matching_face_of_a_group_photo(lfw, run_cli, monkeypatch):
    target, friend, other = list(lfw)[:3]
    model = faceprobe.load("mobilefacenet", ["crop=none"])

    def embed_labeled_faces(*overrides):
        faces, guessed = load_labeled_faces("cache_dir=cache", *overrides)
        return model.embed(map(faces.load_crop, range(len(faces)))), guessed

    groups = (target, friend, other), (other, target, friend), (other, friend, other)
    group_photos = [make_group_photo(lfw, *names) for names in groups]
    save_images(Path("photos/ann"), [*map(Image.open, lfw[target][:2]), *group_photos])
    # Bob has no reference.
    save_images(Path("photos/bob"), [make_group_photo(lfw, target, other, friend)])
    vectors, guessed = embed_labeled_faces()
    assert (vectors @ vectors[0] > 0.45).tolist() == [True, True, True, True, False]
    assert guessed == [4]
    central_vectors, guessed = embed_labeled_faces("dataset.find_named_face=false")
    assert (central_vectors @ vectors[0] > 0.45).tolist() == [True, True, False, True, False, False]
    assert guessed == [2, 3, 4, 5]

    # With cached decisions no model is loaded, and a crop that was evicted is made again.
    monkeypatch.delattr("faceprobe.inference.named_faces.NamedFaceFinder")
    for path in Path("cache").rglob("*.npy"):
        path.unlink()
    assert np.array_equal(embed_labeled_faces()[0], vectors)
    run_cli("inspect", *DATASET_OVERRIDES, "cache_dir=cache", "name=a")
    table = read_job_csv("a", "group_photos.csv")
    assert table.path.tolist() == ["bob/00.png", "ann/02.png", "ann/03.png"]
    assert table.face.tolist() == ["a guess", "recognised", "recognised"]
    excluded = read_job_csv("a", "left_out.csv").values.tolist()
    assert excluded == [["ann/04.png", IDENTITY_MISMATCH_REASON]]


def test_another_identity_in_the_foreground_does_not_take_the_label(lfw, run_cli):
    target, friend = list(lfw.values())[:2]
    group_photos = [
        make_foreground_photo(target[index], friend[index], size, height=450)
        for index, size in ((4, 450), (5, 250))
    ]
    save_images(Path("photos/ann"), [*map(Image.open, target[:3]), *group_photos])
    faces, _ = load_labeled_faces()
    assert [sample.subject_box.center[0] < 250 for sample in faces.samples[3:]] == [True, True]
    run_cli("inspect", *DATASET_OVERRIDES, "name=a")
    assert read_job_csv("a", "group_photos.csv").path.tolist() == ["ann/03.png", "ann/04.png"]


def test_a_large_face_takes_no_label_in_a_photo_without_its_identity(lfw, run_cli):
    target, friend, other = list(lfw.values())[:3]
    photo = make_foreground_photo(other[0], friend[0])
    save_images(Path("photos/ann"), [*map(Image.open, target[:3]), photo])
    run_cli("inspect", *DATASET_OVERRIDES, "name=a")
    excluded = read_job_csv("a", "left_out.csv").values.tolist()
    assert excluded == [["ann/03.png", IDENTITY_MISMATCH_REASON]]
    gallery = Gallery("g.db")
    assert [Path(face.path).name for face in gallery.index("photos").unmatched] == ["03.png"]
    assert not [match for match in gallery.photos_of("ann") if match.path.endswith("03.png")]


def test_every_label_of_an_identity_without_references_is_a_guess(lfw, run_cli):
    target, friend = list(lfw.values())[:2]
    photos = map(make_foreground_photo, target[:2], friend[:2], strict=True)
    save_images(Path("photos/ann"), photos)
    run_cli("inspect", *DATASET_OVERRIDES, "name=a")
    assert read_job_csv("a", "group_photos.csv").face.tolist() == ["a guess"] * 2
    assert "In 2 group photos" in run_cli(*INDEX_ARGUMENTS).out
    gallery = Gallery("g.db")
    answer = gallery.search(friend[0], threshold=0.6)[0]
    assert (answer.identity, answer.is_borderline) == ("ann", True)
    assert answer.evidence.distance < 0.3
    run_cli("search", "gallery=g.db", "person=ann", "name=b")
    assert read_job_csv("b", "photos.csv").how.tolist()[:2] == ["guessed"] * 2

    # A verified label takes priority, although the face with the guessed label is nearer.
    save_images(Path("photos/bob"), map(Image.open, friend[2:5]))
    gallery.index("photos")
    answer = gallery.search(friend[0], threshold=0.6)[0]
    assert (answer.matches[0].identity, answer.identity) == ("ann", "bob")


def test_refinement_does_not_drift_to_an_adjacent_face(lfw, shared_directory):
    pixels = read_photo(next(iter(lfw.values()))[0]).pixels
    model_path = fetch_yunet_model(shared_directory / "models")
    detector = MultiscaleDetector(model_path, 640, should_refine=True)
    face = detector.detect_candidates(pixels)[0]
    box = face.box._replace(x=face.box.x + 0.8 * face.box.width)
    shifted = Detection(box, face.landmarks + np.array([0.2 * face.box.width, 0]))
    drifted = detector.refine_detection(pixels, shifted, [shifted])
    assert np.abs(drifted.landmarks - face.landmarks).max() < 0.1 * face.box.width
    guarded = detector.refine_detection(pixels, shifted, [face, shifted])
    assert np.array_equal(guarded.landmarks, shifted.landmarks)


def test_inspect_lists_a_blurred_face_and_keeps_it(lfw, run_cli):
    sharp, other = map(Image.open, next(iter(lfw.values()))[:2])
    save_images(Path("photos/ann"), [sharp, other.filter(ImageFilter.GaussianBlur(4))])
    run_cli("inspect", *DATASET_OVERRIDES, "name=a")
    assert read_job_csv("a", "blurred.csv").path.tolist() == ["ann/01.png"]
    assert read_job_csv("a", "left_out.csv").empty


def test_a_face_wrongly_flagged_as_blurred_is_still_recognized(
    lfw, gallery_path, tmp_path, monkeypatch
):
    monkeypatch.setattr("faceprobe.inference.photos.is_blurred", lambda crop: True)
    # With one photo of each identity, only its distance from the degraded centroids clears a face.
    for name, paths in lfw.items():
        save_images(tmp_path / "singles" / name, [Image.open(paths[0])])
    report = Gallery(tmp_path / "singles.db").index(tmp_path / "singles")
    assert len(report.low_quality) < 0.75 * len(lfw)

    # With that check disabled, only a close match of the same identity does.
    calibration = replace(MOBILEFACENET_CALIBRATION, sharp_distance=np.inf)
    monkeypatch.setattr("faceprobe.inference.embedder_spec.MOBILEFACENET_CALIBRATION", calibration)
    gallery, name = Gallery(shutil.copy(gallery_path, tmp_path)), next(iter(lfw))
    darker = ImageEnhance.Brightness(Image.open(lfw[name][0])).enhance(0.8)
    directory = save_images(tmp_path / "more" / name, [darker])
    assert gallery.search(directory)[0].identity == name
    assert gallery.index(directory.parent).low_quality == []
    save_images(tmp_path / "misfiled" / "someone else", [darker.rotate(2)])
    assert len(gallery.index(tmp_path / "misfiled").low_quality) == 1


@pytest.mark.usefixtures("stub_search_sheet")
def test_a_match_near_the_threshold_is_marked(lfw, gallery_path, run_cli):
    name = next(iter(lfw))
    distance = Gallery(gallery_path).search(lfw[name][4])[0].evidence.distance
    arguments = "search", f"gallery={gallery_path}", f"query={lfw[name][4]}"
    assert f"{name}?" in run_cli(*arguments, f"threshold={1.05 * distance}").out
    assert "?" not in run_cli(*arguments, f"threshold={1.5 * distance}").out
