"""A photo library whose directories move, are temporarily empty, or are not identities."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from faceprobe import Gallery, UserError
from tests.helpers import make_image_directory, save_synthetic_face

INDEX_ARGUMENTS = "index", "gallery=g.db", "dataset.root=photos"


def list_searchable_paths(gallery):
    (answer,) = gallery.search(save_synthetic_face(Path("query.png"), 0, 99), k=999)
    return sorted(str(Path(match.path).relative_to(Path.cwd())) for match in answer.matches)


def list_photos(directory):
    return sorted(map(str, Path(directory).rglob("*.png")))


def index_other_root(gallery):
    save_synthetic_face(Path("other/dee/0.png"), 7, 0)
    gallery.index("other")


@pytest.mark.parametrize(("destination", "root"), [("renamed", "renamed"), ("disk/photos", "disk")])
def test_a_moved_root_is_followed_and_its_deleted_photos_are_erased(gallery, destination, root):
    Path("disk").mkdir()
    Path("photos").rename(destination)
    Path(destination, "ann/0.png").unlink()
    report = gallery.index(root)
    assert (report.embedded, report.moved, report.forgotten) == (0, 11, 1)
    shutil.rmtree(Path(destination, "bob"))
    gallery.index(root)
    assert list_searchable_paths(gallery) == list_photos(destination)
    assert b"bob" not in Path("g.db").read_bytes()


def test_a_moved_root_keeps_its_settings_and_an_absent_root_keeps_its_photos(gallery):
    gallery.index("photos", named=False)
    Path("photos").rename("renamed")
    assert gallery.index("renamed").people == 0
    Path("renamed").rename("unmounted")
    index_other_root(gallery)
    assert len(gallery) == 13


def test_hidden_photos_move_with_their_root(gallery):
    Path("photos/bob").rename("unmounted")
    Path("photos/bob").mkdir()
    gallery.index("photos")
    Path("photos").rename("renamed")
    report = gallery.index("renamed")
    assert (report.hidden, report.forgotten) == (4, 0)
    assert list_searchable_paths(gallery) == list_photos("renamed")
    Path("unmounted").replace("renamed/bob")
    assert gallery.index("renamed").embedded == 0
    assert list_searchable_paths(gallery) == list_photos("renamed")


def test_a_forgotten_root_is_not_searchable(run_cli, gallery):
    index_other_root(gallery)
    shutil.rmtree("photos")
    arguments = "index", "gallery=g.db", "forget=photos"
    run_cli(*arguments)
    assert list_searchable_paths(gallery) == list_photos("other")
    assert b"/photos" not in Path("g.db").read_bytes()
    assert "no photo under" in run_cli(*arguments, expect_failure=True).err


@pytest.mark.parametrize("is_symlink", [False, True])
def test_a_temporarily_empty_subdirectory_is_hidden_and_not_embedded_again(gallery, is_symlink):
    directory = Path("photos/bob")
    directory.rename("unmounted")
    directory.symlink_to("nowhere") if is_symlink else directory.mkdir()
    assert gallery.index("photos").hidden == 4
    assert list_searchable_paths(gallery) == list_photos("photos")
    directory.unlink() if is_symlink else directory.rmdir()
    Path("unmounted").rename(directory)
    assert gallery.index("photos").embedded == 0
    assert list_searchable_paths(gallery) == list_photos("photos")


@pytest.mark.parametrize(
    "directories",
    [
        ["People/Ann", "2024/Trip"],
        ["Who's who/Ann", "2024/Trip", "2025-06 Rome"],
        ["Ann", "2024/Trip"],
        ["Ann", "2024-05-01"],
        ["People/Ann", "Holidays/Trip"],
    ],
)
def test_an_ambiguous_tree_is_refused_with_an_override_that_works(run_cli, mini_spec, directories):
    gallery = Gallery("g.db", mini_spec)
    with pytest.raises(UserError) as error:
        gallery.index(make_image_directory(Path("photos"), directories, 2))
    overrides = shlex.split(re.search(r"dataset\.people=.*?(?= if |  \()", str(error.value))[0])
    output = run_cli(*INDEX_ARGUMENTS, "backbone=vgg_mini", "crop=none", *overrides).out
    assert "identities: 'Ann'\n" in output
    assert gallery.index("photos").people == 1
    assert len(gallery) == 2 * len(directories)


def test_a_changed_detection_size_embeds_the_photos_again(run_cli):
    make_image_directory(Path("photos"), images_per_identity=1)
    run_cli(*INDEX_ARGUMENTS, "backbone=vgg_mini", "crop=viola_jones", "dataset.cropped=true")
    outputs = [run_cli(*INDEX_ARGUMENTS, *extra).out for extra in (["crop.detection_size=64"], [])]
    assert [int(re.search(r"─\n\s*(\d+)", output)[1]) for output in outputs] == [3, 0]
