from pathlib import Path

import pytest

import faceprobe
from faceprobe import Gallery
from tests.helpers import make_image_directory


@pytest.fixture(scope="session")
def mini_spec(tmp_path_factory):
    """The spec that `faceprobe index backbone=vgg_mini crop=none` stores."""
    root = tmp_path_factory.mktemp("spec")
    photos = make_image_directory(root / "photos", ["ann"], 1)
    overrides = ["backbone=vgg_mini", "crop=none", "device=cpu", f"output_dir={root}"]
    faceprobe.run("index", [*overrides, f"gallery={root / 'g.db'}", f"dataset.root={photos}"])
    return Gallery(root / "g.db").spec


@pytest.fixture
def gallery(mini_spec, tmp_path, monkeypatch):
    """`g.db` in the working directory, with four synthetic photos each of ann, bob and cy."""
    monkeypatch.chdir(tmp_path)
    gallery = Gallery("g.db", mini_spec)
    gallery.index(make_image_directory(Path("photos")))
    return gallery
