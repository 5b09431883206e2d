"""A disk cache of face crops, so that decoding and face detection run once for each image."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import batched, chain
from typing import Any

import numpy as np

from faceprobe.data.copy_detection import (
    compute_mirror_hash,
    compute_perceptual_hash,
    compute_zoom_hashes,
)
from faceprobe.data.images import UnreadableImageError
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.preprocessing.cropping import Cropper
from faceprobe.data.preprocessing.sharpness import is_blurred
from faceprobe.data.records import Box, ExcludedImage, Record
from faceprobe.errors import require
from faceprobe.progress import track_progress
from faceprobe.storage.cache import Cache
from faceprobe.storage.digests import compute_digest, compute_file_sha256

# Change this with the fields of `Sample`. Unlike `GENERATION`, it keeps the cached features valid.
_METADATA_SUFFIX = "-3"
_SHUFFLED_BLOCK_SIZE = 16  # Images within a block are read in order, for locality on disk.


@dataclass(frozen=True, slots=True)
class Sample:
    """The metadata of one data set image whose face has been cropped. The pixels are in the cache.

    Attributes:
        record: The image's path and annotations.
        file_digest: The digest of the file's bytes.
        crop_key: The cache key of the crop.
        pixel_digest: The digest of the decoded image, which is equal in every lossless format.
        perceptual_hash: A hash that changes little if the image is resized or re-encoded.
        zoom_hashes: The perceptual hashes of the image with its borders slightly cropped or padded.
        mirror_hash: The perceptual hash of the horizontally flipped image.
        width: The full-resolution width of the image after EXIF rotation, in pixels.
        file_size: The size of the file in bytes.
        is_detected: Whether a face was found. If not, the crop is the whole image.
        face_width_fraction: The width of the face divided by the width of the image.
        crop_shape: The height and width of the crop.
        is_blurred: Whether the crop is blurred. Only aligned faces are tested.
        has_other_faces: Whether the image contains another face, of any size.
        is_ambiguous: Whether the identity label could refer to another face in the image.
        is_recognized: Whether a face recognition model has confirmed which of the image's faces
            belongs to the labeled identity.
        subject_box: The box of the labeled identity's face, if it is not the central or largest
            face that the `crop.choose` setting selects. Otherwise None.
        similarity_group: If the identity has images that are similar to this one, such as altered
            copies, the `pixel_digest` of the likely original among them. Otherwise None.
    """

    record: Record
    file_digest: str
    crop_key: str
    pixel_digest: str
    perceptual_hash: str
    zoom_hashes: tuple[str, ...]
    mirror_hash: str
    width: int
    file_size: int
    is_detected: bool
    face_width_fraction: float
    crop_shape: tuple[int, int]
    is_blurred: bool = False
    has_other_faces: bool = False
    is_ambiguous: bool = False
    is_recognized: bool = False
    subject_box: Box | None = None
    similarity_group: str | None = None

    @property
    def original_digest(self) -> str:
        """The `pixel_digest` of the likely original of this image, which may be its own."""
        return self.similarity_group or self.pixel_digest


@dataclass(frozen=True)
class CropCache:
    """Crops faces with `cropper`, and stores the crops and their metadata in the disk `cache`.

    Each image has its own cache entries, so changing one file does not invalidate other crops.
    """

    cropper: Cropper
    cache: Cache

    def prepare_samples(
        self, records: Sequence[Record]
    ) -> tuple[list[Sample], list[ExcludedImage]]:
        """Crop the face in each image of `records`, unless its crop is already cached.

        Returns a `Sample` (crop metadata) for each readable image and an `ExcludedImage` for each
        unreadable one. Both lists are in the order of `records`.
        """
        file_digests = self._compute_file_digests(records)
        settings_digest = compute_digest(asdict(self.cropper.settings))
        keys = [
            self.cache.make_key(str(file_digest), settings_digest, record.box, record.landmarks)
            for file_digest, record in zip(file_digests, records, strict=True)
        ]

        def build_sample(index: int, metadata: dict[str, Any]) -> Sample:
            tuples = {name: tuple(metadata[name]) for name in ("crop_shape", "zoom_hashes")}
            fields: dict[str, Any] = metadata | tuples
            return Sample(records[index], str(file_digests[index]), keys[index], **fields)

        def read_sample(index: int) -> Sample | None:
            metadata = self.cache.read_json(keys[index] + _METADATA_SUFFIX)
            return build_sample(index, metadata) if metadata else None

        def crop_record(index: int) -> Sample | ExcludedImage:
            if sample := read_sample(index):  # A parallel job has cropped it meanwhile.
                return sample
            try:
                _, metadata = self._compute_and_store_crop(records[index], keys[index])
            except UnreadableImageError as error:  # It is not cached, as it may be transient.
                return ExcludedImage(records[index].name, str(error))
            return build_sample(index, metadata)

        results: dict[int, Sample | ExcludedImage] = {}
        for index, file_digest in enumerate(file_digests):
            if isinstance(file_digest, OSError):
                reason = f"cannot be read: {file_digest.strerror}"
                results[index] = ExcludedImage(records[index].name, reason)
            elif sample := read_sample(index):
                results[index] = sample
        if uncached := _shuffle_blocks([i for i in range(len(records)) if i not in results]):
            computed = map_in_threads(crop_record, uncached)
            progress = track_progress(computed, "Preparing images", len(uncached))
            results.update(zip(uncached, progress, strict=True))
        ordered = [results[index] for index in range(len(records))]
        samples = [result for result in ordered if isinstance(result, Sample)]
        return samples, [result for result in ordered if isinstance(result, ExcludedImage)]

    def load_crop(self, sample: Sample) -> np.ndarray:
        """Return the (H, W) or (H, W, 3) uint8 face crop of `sample` from the disk cache.

        If the cache has evicted the crop, it is recomputed from the image file.
        """
        pixels = self.cache.read_array(sample.crop_key)
        if pixels is not None:
            return pixels
        record = sample.record
        file_digest = record.content_digest or compute_file_sha256(record.path)
        require(
            file_digest == sample.file_digest,
            f"The image file {record.path} changed during the run, so its face crop cannot be "
            "recomputed. Run the command again to use the new file.",
        )
        record = replace(record, box=sample.subject_box or record.box)
        return self._compute_and_store_crop(record, sample.crop_key)[0]

    def with_subject_box(self, sample: Sample, box: Box) -> Sample:
        """Return a copy of `sample` whose crop is the face in `box`."""
        key = self.cache.make_key(sample.file_digest, sample.crop_key, box)
        sample = replace(sample, crop_key=key, subject_box=box, is_ambiguous=True)
        pixels = self.load_crop(sample)
        height, width = pixels.shape[:2]
        return replace(sample, crop_shape=(height, width), is_blurred=is_blurred(pixels))

    def _compute_file_digests(self, records: Sequence[Record]) -> list[str | OSError]:
        if records[0].content_digest:
            return [str(record.content_digest) for record in records]
        return self.cache.hash_files(records[0].root, [record.path for record in records])

    def _compute_and_store_crop(
        self, record: Record, key: str
    ) -> tuple[np.ndarray, dict[str, Any]]:
        photo = record.read_photo()
        crop = self.cropper.crop_subject(photo, record.box, record.landmarks)
        sha256 = hashlib.sha256(np.ascontiguousarray(photo.pixels).data).hexdigest()
        is_aligned = crop.is_detected and self.cropper.settings.method == "yunet"
        image_width = photo.pixels.shape[1] * photo.scale
        metadata = {
            # A synthetic image is identified by its seed, because rounding varies between CPUs.
            "pixel_digest": record.content_digest or compute_digest(sha256, photo.pixels.shape),
            "perceptual_hash": compute_perceptual_hash(photo.pixels),
            "zoom_hashes": compute_zoom_hashes(photo.pixels),
            "mirror_hash": compute_mirror_hash(photo.pixels),
            "width": round(image_width),
            "file_size": 0 if record.content_digest else record.path.stat().st_size,
            "is_detected": crop.is_detected,
            "face_width_fraction": crop.box.width / image_width,
            "crop_shape": crop.pixels.shape[:2],
            "is_blurred": is_aligned and is_blurred(crop.pixels),
            "has_other_faces": crop.has_other_faces,
            "is_ambiguous": crop.is_ambiguous,
        }
        self.cache.write_array(key, crop.pixels)
        self.cache.write_json(key + _METADATA_SUFFIX, metadata)
        return crop.pixels, metadata


def _shuffle_blocks(indices: list[int]) -> list[int]:
    """Return `indices` in an order that differs between processes, whatever their seeds.

    Parallel jobs that start with an empty cache then divide the images among them, instead of all
    cropping the same image at the same time.
    """
    blocks = list(batched(indices, _SHUFFLED_BLOCK_SIZE, strict=False))
    random.SystemRandom().shuffle(blocks)
    return list(chain.from_iterable(blocks))
