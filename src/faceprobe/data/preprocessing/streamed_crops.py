"""A `CropCache` for sets too large to keep their crops: it recomputes a crop each time it is read.

IJB-C's crops would take 70 GB. Aligning a face to given landmarks needs no detector, so it costs
little more than reading a stored crop.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import batched
from typing import Any

import numpy as np

from faceprobe.data.preprocessing.crop_cache import CropCache, Sample
from faceprobe.data.records import ExcludedImage, Record
from faceprobe.errors import require
from faceprobe.progress import track_progress
from faceprobe.storage.cache import Cache
from faceprobe.storage.digests import compute_digest, compute_file_sha256

_SHARD_SIZE = 4096


@dataclass
class _MetadataShard(Cache):
    """An in-memory cache that collects JSON entries and discards arrays.

    Attributes:
        entries: The JSON entries by key.
    """

    entries: dict[str, Any] = field(default_factory=dict)

    def read_json(self, key: str) -> Any | None:
        return self.entries.get(key)

    def write_json(self, key: str, content: Any) -> None:
        self.entries[key] = content

    def write_array(self, key: str, array: np.ndarray) -> None:
        pass


class StreamedCropCache(CropCache):
    """Stores only the images' metadata, in one cache entry for each few thousand images."""

    def prepare_samples(
        self, records: Sequence[Record]
    ) -> tuple[list[Sample], list[ExcludedImage]]:
        """Return the metadata of each readable image of `records`, and the unreadable images."""
        samples, unreadable = [], []
        shards = list(batched(records, _SHARD_SIZE, strict=False))
        for shard in track_progress(shards, "Reading images"):
            # The entries inside are keyed by content, so an edited image is a miss.
            source = compute_digest(str(shard[0].path.absolute()), len(shard))
            key = self.cache.make_key(source, asdict(self.cropper.settings))
            stored = self.cache.read_json(key) or {}
            metadata = _MetadataShard(self.cache.directory, entries=dict(stored))
            new_samples, new_unreadable = CropCache(self.cropper, metadata).prepare_samples(shard)
            if metadata.entries != stored:
                self.cache.record_sources(source, [sample.file_digest for sample in new_samples])
                self.cache.write_json(key, metadata.entries)
            samples += new_samples
            unreadable += new_unreadable
        return samples, unreadable

    def load_crop(self, sample: Sample) -> np.ndarray:
        """Decode the image of `sample`, and return its (H, W) or (H, W, 3) uint8 face crop."""
        record = sample.record
        require(
            compute_file_sha256(record.path) == sample.file_digest,
            f"The image file {record.path} changed during the run. Run the command again.",
        )
        return self.cropper.crop_subject(record.read_photo(), record.box, record.landmarks).pixels
