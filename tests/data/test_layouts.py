import bz2
import shutil
from itertools import product
from pathlib import Path

import pytest
import yaml

from faceprobe import UserError
from faceprobe.data.sources.layouts import list_files
from faceprobe.runs.results import read_csv
from faceprobe.storage.digests import compute_file_sha256
from tests.helpers import (
    REPOSITORY_ROOT,
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_test_dataset,
    make_image_directory,
    read_mean_score,
    save_synthetic_face,
    write_files,
)

# By data set: the path of image `i` of identity `p`, and files that must be excluded.
LAYOUTS = {
    "att": (
        lambda p, i: f"orl_faces/s{p + 1}/{i + 1}.pgm",
        ["orl_faces/README", "zz/att_faces/s1/1.pgm"],
    ),
    "yale": (
        lambda p, i: f"yalefaces/subject0{p + 1}.{['gif', 'glasses', 'sad', 'wink'][i]}",
        [
            "yalefaces/subject01.glasses.gif",
            "__MACOSX/yalefaces/subject09.sad",
            "yalefaces/Readme.txt",
        ],
    ),
    "exyaleb": (
        lambda p, i: (
            f"CroppedYale/yaleB0{p + 1}/yaleB0{p + 1}_P00A+00{i}E-10.pgm" + ".bad" * (i == 3)
        ),
        ["CroppedYale/yaleB01/yaleB01_P00_Ambient.pgm", "CroppedYale/yaleB01/DEADJOE"],
    ),
    "lfw": (
        lambda p, i: f"lfw/Al_{'XYZ'[p]}/Al_{'XYZ'[p]}_000{i + 1}.jpg",
        ["lfw_funneled/Al_X/Al_X_0001.jpg", "lfw/Rare/Rare_0001.jpg", "lfw/Al_X/._Al_X_0009.jpg"],
    ),
    "feret": (
        lambda p, i: (
            f"dvd{1 + i % 2}/data/images/0000{p}/0000{p}_93083{i}_fa{'_a' * (i == 0)}.ppm.bz2"
        ),
        [
            "dvd1/data/smaller/00001/00001_940101_fb.ppm.bz2",
            "dvd1/data/thumbnails/00001/00001_940102_fb.ppm.bz2",
            "dvd2/gray_feret_cd1/data/images/00001_940103_fb.tif",
        ],
    ),
    "ar": (
        lambda p, i: f"AR/{'mM'[i % 2] if p < 2 else 'W'}-00{p % 2 + 1}-0{i + 1}.bmp",
        ["AR/cover.bmp"],
    ),
    "pasc": (
        lambda p, i: f"stills/0626{p}d21{i}.{'JPG' if i else 'jpg'}",
        ["stills/index.jpg", "06260d9.mp4"],
    ),
    "pubfig": (lambda p, i: f"dev/Person {p}/{i}.jpg", ["dev/Person 1/Thumbs.db", "dev/.DS_Store"]),
    "polyunir": (lambda p, i: f"NIR/images/{p:03}/{i}.jpg", ["NIR/images/.thumbs/0.jpg"]),
}


def write_layout(directory, name):
    """Return the overrides that select the 12 images, which are under a path that needs quoting."""
    format_path, decoys = LAYOUTS[name]
    root = directory / "Téléchargements (2)" / "a=b, 人脸"
    files = [(format_path(*indices), *indices) for indices in product(range(3), range(4))]
    files += [(decoy, 9, index) for index, decoy in enumerate(decoys)]
    for path, identity, index in files:
        file = save_synthetic_face(root / "deep" / "er" / path, identity, index, format="PPM")
        if path.endswith(".bz2"):
            file.write_bytes(bz2.compress(file.read_bytes(), compresslevel=1))
    return [f"dataset={name}", f"dataset.root={root}", "dataset.min_images=4", "crop=none"]


def read_counts(run_name):
    return read_mean_score(run_name, "images"), read_mean_score(run_name, "identities")


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layout_is_read_as_distributed(run_cli, tmp_path, name):
    run_cli("inspect", *write_layout(tmp_path, name), "name=a")
    assert read_counts("a") == (12, 3)


def test_published_layout_trains(run_cli, tmp_path):
    """Every layout gives the same kind of records, so the one with compressed files suffices."""
    arguments = [argument for argument in TRAIN_ARGUMENTS if not argument.startswith("dataset")]
    run_cli(*arguments, *write_layout(tmp_path, "feret"), "trainer.max_epochs=1")


@pytest.mark.parametrize(
    ("name", "subdirectory", "image_count", "identity_count"),
    [("att", "att", 400, 40), ("yale", "yale", 156, 15), ("exyaleb", "exyaleb_sample", 128, 2)],
)
def test_real_dataset_counts(
    run_cli, shared_directory, name, subdirectory, image_count, identity_count
):
    root = shared_directory / "data" / subdirectory
    run_cli("inspect", f"dataset={name}", f"dataset.root={root}", "name=a")
    assert read_counts("a") == (image_count, identity_count)
    excluded = read_csv(list_job_directories("a")[0] / "left_out.csv")
    assert image_count + len(excluded) == len(list_files(root))
    reasons = excluded.reason[~excluded.reason.str.startswith("not named as")]
    assert [reason[:12] for reason in reasons] == ["duplicate of"] * (9 if name == "yale" else 0)


def test_identity_directories_may_have_wrappers_and_subdirectories(tmp_path):
    root = make_image_directory(tmp_path / "wrapper" / "faces", ["007", "Zoe\u0308"])
    save_synthetic_face(root / "007" / "2019" / "no extension", 0, 9, format="GIF")
    save_synthetic_face(tmp_path / "cover.jpg", 5, 5)
    (root / "007" / "notes.txt").write_text("not a face")
    (root / "007" / "loop").symlink_to(root)
    faces = load_test_dataset(tmp_path)
    assert (len(faces), faces.identities) == (9, ["007", "Zo\u00eb"])
    assert [item[:2] for item in faces.excluded] == [
        ("wrapper/faces/007/notes.txt", "not an image of a known format"),
        ("cover.jpg", "not in an identity's directory"),
    ]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (["day", "night"], [["ann", "bob"]] * 2),
        (["s1", "s2", "s3", "s4"], [["ann", "bob"]] * 4),
        (["2024", "2025-06"], [["ann"], ["bob"]]),
    ],
)
def test_ambiguous_directories_require_person_level(tmp_path, outer, inner):
    paths = [
        tmp_path / directory / name / "a.png"
        for directory, names in zip(outer, inner, strict=True)
        for name in names
    ]
    for index, path in enumerate(paths):
        save_synthetic_face(path, index, 0)
    expected = f"person_level=1 if '{outer[0]}' is the identity, or dataset.person_level=2 if 'ann'"
    with pytest.raises(UserError, match=expected):
        load_test_dataset(tmp_path)
    assert load_test_dataset(tmp_path, person_level=1).identities == outer
    assert load_test_dataset(tmp_path, person_level=2).identities == ["ann", "bob"]
    with pytest.raises(UserError, match="is 3 directories deep"):
        load_test_dataset(tmp_path, person_level=3)


def test_single_identity_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"No image under .* is in an identity's directory"):
        load_test_dataset(make_image_directory(tmp_path) / "ann")


def test_original_is_retained_instead_of_its_copies(tmp_path):
    for name in ("a (1).png", "a - Copy.png", "a.png"):
        save_synthetic_face(tmp_path / "ann" / name, 0, 0)
    assert [sample.record.name for sample in load_test_dataset(tmp_path).samples] == ["ann/a.png"]


def test_year_subdirectories_are_not_identities(tmp_path):
    for identity, name in enumerate(["ann", "bob"]):
        for index, year in enumerate(["2024", "2025"]):
            save_synthetic_face(tmp_path / name / year / "a.png", identity, index)
    assert load_test_dataset(tmp_path).identities == ["ann", "bob"]


def test_train_and_val_directories_define_a_split(tmp_path):
    for index, subset in enumerate(["Train", "val"]):
        for identity in range(2):
            save_synthetic_face(tmp_path / subset / f"p{identity}" / "a.png", identity, index)
    save_synthetic_face(tmp_path / "docs" / "sample.png", 7, 7)
    records = [sample.record for sample in load_test_dataset(tmp_path).samples]
    assignments = [(record.identity, record.split) for record in records]
    assert assignments == [("p0", "train"), ("p1", "train"), ("p0", "val"), ("p1", "val")]


def test_custom_dataset_is_one_yaml_file_and_is_downloaded_once(run_cli, http_server, tmp_path):
    """tests/storage/test_downloads.py covers each archive format."""
    served_directory, url = http_server
    source = make_image_directory(tmp_path / "source")
    archive = Path(shutil.make_archive(served_directory / "tenth", "gztar", source))
    arguments = "inspect", "--config-dir", "custom", "dataset=tenth", "data_dir=data", "name=a"

    def write_config(sha256):
        download = {"url": f"{url}/{archive.name}", "filename": archive.name}
        config = {
            "pattern": r"(?P<identity>\w+)/\d.png",
            "download": download | {"checksum": f"sha256:{sha256}"},
        }
        write_files("custom", {"dataset/tenth.yaml": yaml.safe_dump(config)})

    write_config("0" * 64)
    error = run_cli(*arguments, expect_failure=True).err
    assert "(wrong checksum)" in error
    assert f"Download the file manually and save it as data/tenth/{archive.name}" in error
    write_config(compute_file_sha256(archive))
    run_cli(*arguments)
    archive.unlink()
    run_cli(*arguments)
    assert read_mean_score("a", "images") == 12


def test_images_outside_dataset_people_do_not_stop_a_run(run_cli, tmp_path):
    make_image_directory(tmp_path / "photos", images_per_identity=2)
    for index in range(8):
        save_synthetic_face(tmp_path / f"photos/2024-07/{index}.png", 9, index)
    overrides = "dataset=folder", "dataset.root=photos", "dataset.people=./", "crop=none"
    run_cli("retrieve", *overrides, "descriptors=pixels", "logger=csv", "name=a")
    assert read_mean_score("a", "queries") == 6
    (tmp_path / "photos/cy/empty.png").write_bytes(b"")
    output = run_cli("inspect", *overrides).out
    assert output.count("2024-07/") == 5
    assert "... and 3 more" in output
    assert "cy/empty.png" in output


def test_every_published_dataset_keeps_its_labels():
    """Without paper_counts or find_named_face=false, recognition could change the labels."""
    paths = (REPOSITORY_ROOT / "conf/dataset").glob("*.yaml")
    configs = {path.stem: yaml.safe_load(path.read_text()) for path in paths}
    unpublished = {
        name
        for name, config in configs.items()
        if "paper_counts" not in config and config.get("find_named_face", True)
    }
    assert unpublished == {"folder", "manifest", "recordio", "synthetic", "webdataset"}


def test_a_directory_lists_but_does_not_load_files_with_a_disabling_suffix(tmp_path):
    make_image_directory(tmp_path)
    for index, name in enumerate(["a.pgm.bad", "b.png.BAK", "subject01.happy"], 5):
        save_synthetic_face(tmp_path / "ann" / name, 0, index, format="PNG")
    faces = load_test_dataset(tmp_path)
    assert [image.path for image in faces.excluded] == ["ann/a.pgm.bad", "ann/b.png.BAK"]
    assert len(faces) == 13
