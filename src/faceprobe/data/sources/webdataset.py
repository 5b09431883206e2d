"""Reads WebDataset shards: tar files in which an image and its `.cls` label share a name."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from faceprobe.data.records import ExcludedImage
from faceprobe.data.sources.layouts import IMAGE_NAME_PATTERN, list_files
from faceprobe.data.sources.recordio_format import MAX_RECORD_BYTES
from faceprobe.errors import UserError, require

_SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_GZIP_MAGIC = b"\x1f\x8b"


class EncodedImage(NamedTuple):
    """One labeled image, as the bytes of an image file.

    Attributes:
        name: Its path or key in the data set that it comes from.
        identity: The identity's name, or an integer label if the data set has no names.
        content: The encoded image.
    """

    name: str
    identity: int | str
    content: bytes


class _Member(NamedTuple):
    path: PurePosixPath
    content: bytes | None  # None above `MAX_RECORD_BYTES`.

    @property
    def key(self) -> str:
        return str(self.path.with_name(self.path.name.partition(".")[0]))


def find_shards(root: Path) -> dict[str, Path]:
    """Return the shard `root`, or the shards under the directory `root`, by relative path."""
    if root.is_file():
        return {root.name: root}
    names = [name for name in list_files(root) if name.lower().endswith(_SHARD_SUFFIXES)]
    require(names, f"Found no {', '.join(_SHARD_SUFFIXES)} file under {root}.")
    return {name: root / name for name in names}


def iter_shard_images(path: Path, name: str) -> Iterator[EncodedImage | ExcludedImage]:
    """Yield each sample of the shard at `path`, named as `name`:KEY, in order.

    Raises:
        UserError: The shard is truncated or corrupt.
    """
    for key, group in groupby(_iter_members(path), lambda member: member.key):
        members, sample_name = list(group), f"{name}:{key}"
        images = [item.content for item in members if IMAGE_NAME_PATTERN.search(item.path.name)]
        labels = [item.content for item in members if item.path.suffix.lower() == ".cls"]
        label = (labels[0] or b"").decode("utf-8-sig", "surrogateescape").strip() if labels else ""
        if not (images or labels):
            yield ExcludedImage(sample_name, "neither an image nor a label", is_data_loss=False)
        elif len(images) != 1:
            yield ExcludedImage(sample_name, f"it has {len(images)} images instead of one")
        elif not label:
            yield ExcludedImage(sample_name, "no .cls label next to it in the shard")
        elif images[0] is None:
            yield ExcludedImage(sample_name, f"too large: the limit is {MAX_RECORD_BYTES:,} bytes")
        elif label.startswith("-") and label[1:].isdecimal():
            yield ExcludedImage(sample_name, f"its label is negative: {label}")
        else:
            yield EncodedImage(sample_name, int(label) if label.isdecimal() else label, images[0])


def _iter_members(path: Path) -> Iterator[_Member]:
    message = f"{path} is truncated, or is not a tar file. Download or copy it again."
    try:
        with _open_shard(path) as file, tarfile.TarFile(fileobj=file, stream=True) as archive:
            while member := archive.next():
                member_path = PurePosixPath(member.name)
                if member.isfile() and member_path.name[:1] not in ("", "."):
                    stream = archive.extractfile(member)
                    is_readable = stream and member.size <= MAX_RECORD_BYTES
                    yield _Member(member_path, stream.read() if stream and is_readable else None)
            # tarfile ends silently at a damaged header. A complete archive ends in zeros.
            blocks = iter(lambda: file.read(tarfile.RECORDSIZE), b"")
            require({any(block) for block in blocks} == {False}, message)
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(message) from error


def _open_shard(path: Path) -> BinaryIO | gzip.GzipFile:
    with path.open("rb") as file:
        is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return gzip.open(path) if is_compressed else path.open("rb")
