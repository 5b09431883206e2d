"""Divides a data set into chunks of encoded faces, the units of work that a repeated job skips."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from faceprobe.data.faces import FaceDataset
from faceprobe.data.images import Photo, UnreadableImageError, decode_crop, read_photo
from faceprobe.data.packed_scan import PackedReader
from faceprobe.data.packing.encoding import FaceEncoder
from faceprobe.data.pair_dataset import get_identity_key
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.preprocessing.cropping import Cropper
from faceprobe.data.records import NO_FACE_REASON, ExcludedImage, Record
from faceprobe.data.sources.recordio import RecordIOReader
from faceprobe.data.sources.webdataset import EncodedImage, find_shards, iter_shard_images
from faceprobe.errors import require
from faceprobe.storage.digests import compute_digest, get_file_signature

# The aligned crops of this many images take 3 GB, so they are still cached when they are encoded.
CHUNK_IMAGE_COUNT = 20_000
_OVERLAP_REASON = "its identity is in disjoint_from"

type PackedItem = EncodedImage | ExcludedImage


class Chunk(NamedTuple):
    """A part of a data set.

    Attributes:
        version: A digest that changes whenever its images may have, or None if there is none.
        image_count: The number of its images, or None if only reading it would tell.
        iter_items: Yields each image, encoded or with the reason why it is excluded.
    """

    version: str | None
    image_count: int | None
    iter_items: Callable[[], Iterator[PackedItem]]


class _DecodedImage(NamedTuple):
    name: str
    identity: int | str
    pixels: np.ndarray


@dataclass(frozen=True)
class ChunkBuilder:
    """Builds the chunks of each kind of data set, without reading an image.

    Attributes:
        encoder: Encodes each face.
        cropper: Crops the images that are not files.
        excluded_keys: The `get_identity_key` of each identity to exclude.
    """

    encoder: FaceEncoder
    cropper: Cropper
    excluded_keys: Collection[str] = ()

    def split_records(
        self, records: Iterable[Record], load_faces: Callable[[list[Record]], FaceDataset]
    ) -> list[Chunk]:
        """Return chunks of whole identities of the image `records`, which `load_faces` crops."""

        def iter_items(part: list[Record]) -> Iterator[PackedItem]:
            selected = []
            for record in part:
                if self._is_excluded(record.identity):
                    yield ExcludedImage(record.name, _OVERLAP_REASON, is_data_loss=False)
                else:
                    selected.append(record)
            if selected:
                faces = load_faces(selected)
                yield from faces.excluded
                for index, content in enumerate(self.encoder.encode_faces(faces)):
                    yield EncodedImage(*faces.get_name_and_identity(index), content)

        parts: list[list[Record]] = []
        get_identity = attrgetter("identity")
        for _, group in groupby(sorted(records, key=get_identity), get_identity):
            if not parts or len(parts[-1]) >= CHUNK_IMAGE_COUNT:
                parts.append([])
            parts[-1] += group
        return [
            Chunk(_compute_records_version(part), len(part), partial(iter_items, part))
            for part in parts
        ]

    def split_reader(self, reader: PackedReader) -> list[Chunk]:
        """Return chunks of consecutive samples of `reader`, a RecordIO file or a `Dataset`."""
        names = reader.class_names
        require(
            len(set(names)) == len(names),
            "Two of the data set's classes have the same name, so packing would merge them. Give "
            "each class a distinct name.",
        )

        def get_identity(label: int | str) -> int | str:
            return names[label] if isinstance(label, int) and 0 <= label < len(names) else label

        def read_image(index: int) -> PackedItem | _DecodedImage:
            name = reader.get_sample_name(index)
            try:
                if isinstance(reader, RecordIOReader):
                    content, number = reader.read_encoded_sample(index)
                    return EncodedImage(name, get_identity(number), content)
                pixels, label = reader.read_sample(index)
            except UnreadableImageError as error:
                return ExcludedImage(name, str(error))
            return _DecodedImage(name, get_identity(label), pixels)

        def iter_items(indices: range) -> Iterator[PackedItem]:
            # The images are read in this thread, since a `Dataset` need not be thread-safe.
            return map_in_threads(self._convert_image, map(read_image, indices))

        indices, size = range(len(reader)), CHUNK_IMAGE_COUNT
        parts = [indices[start : start + size] for start in indices[::size]]
        source = reader.version and compute_digest(reader.version, list(names))
        return [
            Chunk(source and f"{source}:{part}", len(part), partial(iter_items, part))
            for part in parts
        ]

    def split_shards(self, root: Path) -> list[Chunk]:
        """Return a chunk for each WebDataset shard under `root`."""

        def iter_items(path: Path, name: str) -> Iterator[PackedItem]:
            return map_in_threads(self._convert_image, iter_shard_images(path, name))

        chunks = []
        for name, path in find_shards(root).items():
            signature = get_file_signature(path)
            version = signature and compute_digest(name, signature)
            chunks.append(Chunk(version, None, partial(iter_items, path, name)))
        return chunks

    def _convert_image(self, image: PackedItem | _DecodedImage) -> PackedItem:
        if isinstance(image, ExcludedImage):
            return image
        if self._is_excluded(image.identity):
            return ExcludedImage(image.name, _OVERLAP_REASON, is_data_loss=False)
        try:
            return EncodedImage(image.name, image.identity, self._encode_face(image))
        except UnreadableImageError as error:
            return ExcludedImage(image.name, str(error))

    def _encode_face(self, image: EncodedImage | _DecodedImage) -> bytes:
        if self.cropper.settings.method == "none":
            if isinstance(image, _DecodedImage):
                return self.encoder.encode(image.pixels)
            return self.encoder.encode(decode_crop(image.content), image.content)
        photo = (
            Photo(image.pixels) if isinstance(image, _DecodedImage) else read_photo(image.content)
        )
        if not (crop := self.cropper.crop_subject(photo)).is_detected:
            raise UnreadableImageError(NO_FACE_REASON)
        return self.encoder.encode(crop.pixels)

    def _is_excluded(self, identity: int | str) -> bool:
        if not self.excluded_keys:
            return False
        require(
            isinstance(identity, str),
            "disjoint_from matches identities by name, but this data set has only numeric labels. "
            "Remove disjoint_from.",
        )
        return get_identity_key(str(identity)) in self.excluded_keys


def _compute_records_version(records: list[Record]) -> str | None:
    entries = []
    for record in records:
        signature: str | None = "unreadable"
        with suppress(OSError):
            signature = record.content_digest or get_file_signature(record.path)
        if signature is None:
            return None
        entries.append((record.name, record.identity, record.box, record.landmarks, signature))
    return compute_digest(entries)
