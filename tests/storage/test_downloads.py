import io
import random
import shutil
import tarfile
import zipfile

import pytest

from faceprobe import UserError
from faceprobe.storage.digests import compute_file_sha256
from faceprobe.storage.downloads import Download


def write_tar(path, filenames, link_target=None):
    with tarfile.open(path, "w:gz") as archive:
        for filename in filenames:
            member = tarfile.TarInfo(filename)
            member.size = 50_000
            archive.addfile(member, io.BytesIO(random.Random(0).randbytes(member.size)))
        if link_target:
            link = tarfile.TarInfo("link")
            link.type, link.linkname = tarfile.SYMTYPE, link_target
            archive.addfile(link)


def write_zip(path, names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, "image")


def unpack_existing(archive):
    """The file exists, so nothing is fetched."""
    Download("", "", archive.name).unpack(archive.parent)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_is_downloaded_and_extracted(http_server, tmp_path, archive_format):
    served_directory, url = http_server
    (tmp_path / "source/ann").mkdir(parents=True)
    (tmp_path / "source/ann/0.png").write_text("image")
    shutil.make_archive(served_directory / "faces", archive_format, tmp_path / "source")
    (archive,) = served_directory.iterdir()
    checksum = f"sha256:{compute_file_sha256(archive)}"
    Download(f"{url}/{archive.name}", checksum, archive.name).unpack(tmp_path / "data")
    assert (tmp_path / "data" / archive.stem / "ann/0.png").read_text() == "image"


@pytest.mark.parametrize("template", ["../../outside.png", "{}/outside.png"])
@pytest.mark.parametrize("write_archive", [write_tar, write_zip])
def test_member_outside_the_archive_is_rejected(tmp_path, template, write_archive):
    write_archive(tmp_path / "faces.archive", ["ann/0.png", template.format(tmp_path)])
    with pytest.raises(UserError, match=r"outside\.png' has a path outside the archive"):
        unpack_existing(tmp_path / "faces.archive")
    assert not list(tmp_path.rglob("*.png"))


def test_zip_member_with_two_dots_in_its_name_is_extracted(tmp_path):
    write_zip(tmp_path / "faces.zip", ["ann/jr..png"])
    unpack_existing(tmp_path / "faces.zip")
    assert (tmp_path / "faces/ann/jr..png").is_file()


def test_tar_links_are_not_extracted(tmp_path):
    write_tar(tmp_path / "faces.tgz", ["0.png"], link_target="0.png")
    unpack_existing(tmp_path / "faces.tgz")
    assert [path.name for path in (tmp_path / "faces").iterdir()] == ["0.png"]


@pytest.mark.parametrize("length", [0, 30, 25_000])
def test_truncated_tar_is_rejected(tmp_path, length):
    write_tar(archive := tmp_path / "faces.tgz", ["0.png"])
    archive.write_bytes(archive.read_bytes()[:length])
    with pytest.raises(UserError, match=r"faces\.tgz is damaged"):
        unpack_existing(archive)
    assert not (tmp_path / "faces").exists()
