"""Image hashes saved with a model, to detect evaluation images that the model was trained on."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from xxhash import xxh3_128_hexdigest

from faceprobe.data.compact_hashes import (
    WORD_COUNT,
    find_nearest_copies,
    hash_images,
    make_empty_hashes,
    parse_hashes,
)
from faceprobe.data.copy_detection import ZOOM_MARGINS, find_candidate_pairs
from faceprobe.data.faces import FaceDataset
from faceprobe.data.preprocessing.crop_cache import Sample
from faceprobe.errors import require
from faceprobe.progress import track_progress
from faceprobe.storage.digests import compute_digest

_MAX_COPY_HAMMING_DISTANCE = 48


@dataclass(frozen=True, eq=False)
class TrainedImages:
    """The hashes of a model's training images, for detecting those images and their altered copies.

    Attributes:
        digests: Exact hashes of the decoded pixels of the training image files.
        hashes: Perceptual hashes of those files, which also match resized or re-encoded copies.
        unseen_hashes: Perceptual hashes of the data set's files that were not trained on. They
            prevent false matches between similar photos: an image whose nearest hash is in this set
            does not count as a training image.
        identities: The names of the identities that were trained on, in this run or an earlier one.
        crop_hashes: The (N, 4) compact hashes of the face crops that were trained on. They are the
            only record of the images of a packed data set.
        unseen_crop_hashes: The same for the crops that were not trained on.
        missing_path: The file that should hold `crop_hashes`, if it does not exist; else None.
    """

    digests: frozenset[str] = frozenset()
    hashes: frozenset[str] = frozenset()
    unseen_hashes: frozenset[str] = frozenset()
    identities: frozenset[str] = frozenset()
    crop_hashes: np.ndarray = field(default_factory=make_empty_hashes)
    unseen_crop_hashes: np.ndarray = field(default_factory=make_empty_hashes)
    missing_path: Path | None = None

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> TrainedImages:
        """Build an instance from `stored`, the result of `to_stored` or `to_checkpoint_entries`.

        What an earlier release did not save is empty, except that `identities` defaults to the
        classes of a checkpoint's head.
        """
        return cls(
            frozenset(stored["trained_on"]),
            frozenset(stored.get("trained_hashes", ())),
            frozenset(stored.get("unseen_hashes", ())),
            frozenset(stored.get("trained_identities", stored.get("identities", ()))),
            _decode_hashes(stored.get("crop_hashes", "")),
            _decode_hashes(stored.get("unseen_crop_hashes", "")),
        )

    def to_stored(self) -> dict[str, Any]:
        """Return the record as JSON-compatible data, for saving in an exported model."""
        arrays = {key: b64encode(array.tobytes()).decode() for key, array in self._arrays.items()}
        return self._list_sets() | {"trained_identities": sorted(self.identities)} | arrays

    def to_checkpoint_entries(self) -> dict[str, Any]:
        """Return the record for `torch.save`, with the crop hashes as uint8 tensors."""
        import torch  # Commands without a network do not import torch.

        arrays = {
            key: torch.from_numpy(np.require(array, requirements=["C", "W"]).view(np.uint8))
            for key, array in self._arrays.items()
        }
        return self._list_sets() | {"trained_identities": sorted(self.identities)} | arrays

    def compute_fingerprint(self) -> str:
        """Return a digest that identifies the recorded images."""
        digests = {key: xxh3_128_hexdigest(array.data) for key, array in self._arrays.items()}
        return compute_digest(self._list_sets() | digests)

    def __bool__(self) -> bool:
        return bool(self.digests or len(self.crop_hashes) or self.missing_path)

    def with_training_faces(self, faces: FaceDataset, indices: np.ndarray) -> TrainedImages:
        """Return a copy that also records the files, crops and identities of `faces` at `indices`.

        The remaining `faces` are recorded as not trained on, unless they already match a training
        image.
        """
        hashes, is_unseen = compute_crop_hashes(faces), ~self.compute_seen_face_mask(faces)
        is_unseen[indices] = False
        identities = {faces.samples[index].record.identity for index in indices}
        updated = self.with_training_samples(faces.samples, indices)
        return updated.with_crop_hashes(hashes[indices], hashes[is_unseen], identities)

    def with_crop_hashes(
        self, trained: np.ndarray, unseen: np.ndarray, identities: Iterable[str] = ()
    ) -> TrainedImages:
        """Return a copy that also records face crops, by their compact hashes.

        Args:
            trained: (N, 4) the hashes of the crops that are trained on.
            unseen: (M, 4) the hashes of crops that neither this nor an earlier run trains on.
            identities: The names of the identities that are trained on.
        """
        previous, is_still_unseen = self.crop_hashes, np.ones(len(self.unseen_crop_hashes), bool)
        if len(previous):
            is_still_unseen = find_nearest_copies(self.unseen_crop_hashes, trained)[0] < 0
            is_repeated = _is_among(previous, trained)
            trained = np.concatenate([previous[~is_repeated], trained])
        return replace(
            self,
            identities=self.identities.union(identities),
            crop_hashes=trained,
            unseen_crop_hashes=np.concatenate([self.unseen_crop_hashes[is_still_unseen], unseen]),
        )

    def with_training_samples(
        self, samples: Sequence[Sample], indices: Iterable[int]
    ) -> TrainedImages:
        """Return a copy that also records the `samples` at `indices` as training images.

        The remaining `samples` are recorded as not trained on, unless they already match a training
        image.
        """
        training_samples = [samples[index] for index in indices]
        digests = self.digests | {sample.pixel_digest for sample in training_samples}
        hashes = self.hashes | {sample.perceptual_hash for sample in training_samples} - {""}
        unseen_samples = compress(samples, ~self.compute_seen_mask(samples))
        unseen_hashes = self.unseen_hashes | {sample.perceptual_hash for sample in unseen_samples}
        return replace(
            self, digests=digests, hashes=hashes, unseen_hashes=unseen_hashes - hashes - {""}
        )

    def compute_seen_face_mask(self, faces: FaceDataset) -> np.ndarray:
        """Return an (N,) bool mask of the `faces` that are training images, or similar to one."""
        is_seen = self.compute_seen_mask(faces.samples)
        if len(self.crop_hashes):
            is_seen |= _match_hashes(
                compute_crop_hashes(faces), self.crop_hashes, self.unseen_crop_hashes
            )
        return faces.expand_to_groups(is_seen)

    def compute_seen_mask(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return an (N,) bool mask of the `samples` that are training images or copies of one."""
        require(
            not self.missing_path,
            f"{self.missing_path} is missing, so the model's training images cannot be excluded "
            "from its scores. Put that file beside the model, or set include_trained=true.",
        )
        is_seen = self._match_files(samples)
        if len(self.crop_hashes):
            hashes = parse_hashes(
                perceptual_hash or sample.pixel_digest
                for sample in samples
                for perceptual_hash in _list_query_hashes(sample)
            ).reshape(-1, 2 + len(ZOOM_MARGINS), WORD_COUNT)
            is_seen |= _match_hashes(hashes, self.crop_hashes, self.unseen_crop_hashes)
        return is_seen

    def compute_seen_hash_mask(self, hashes: np.ndarray) -> np.ndarray:
        """Return an (N,) bool mask of the (N, 4) compact `hashes` that match a training image."""
        trained_files = parse_hashes([*sorted(self.hashes), *sorted(self.digests)])
        is_seen = _match_hashes(hashes, trained_files, parse_hashes(sorted(self.unseen_hashes)))
        return is_seen | _match_hashes(hashes, self.crop_hashes, self.unseen_crop_hashes)

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {"crop_hashes": self.crop_hashes, "unseen_crop_hashes": self.unseen_crop_hashes}
        return arrays if len(self.crop_hashes) else {}

    def _list_sets(self) -> dict[str, list[str]]:
        return {
            "trained_on": sorted(self.digests),
            "trained_hashes": sorted(self.hashes),
            "unseen_hashes": sorted(self.unseen_hashes),
        }

    def _match_files(self, samples: Sequence[Sample]) -> np.ndarray:
        exact_matches = [
            sample.pixel_digest in self.digests or sample.perceptual_hash in self.hashes
            for sample in samples
        ]
        is_seen = np.array(exact_matches, bool)
        query_indices = [
            index
            for index, sample in enumerate(samples)
            if not is_seen[index] and sample.perceptual_hash not in self.unseen_hashes
        ]
        if not (query_indices and self.hashes):
            return is_seen
        references = [*sorted(self.hashes), *sorted(self.unseen_hashes)]
        queries = [
            (index, item) for index in query_indices for item in _list_query_hashes(samples[index])
        ]
        hashes = references + [item for _, item in queries]
        nearest_references: dict[int, int] = {}
        for first, second in find_candidate_pairs(hashes, _MAX_COPY_HAMMING_DISTANCE):
            if first < len(references) <= second:
                nearest_references.setdefault(queries[second - len(references)][0], first)
        for index, reference_index in nearest_references.items():
            is_seen[index] = reference_index < len(self.hashes)
        return is_seen


def compute_crop_hashes(faces: FaceDataset) -> np.ndarray:
    """Return the (N, 4) compact hashes of the crops of `faces`, before any normalization."""
    cache = faces.crop_cache.cache
    source = compute_digest([sample.crop_key for sample in faces.samples])
    key = cache.make_key(source, "crop hashes")
    if (hashes := cache.read_array(key)) is None:
        samples = track_progress(faces.samples, "Hashing faces")
        hashes = hash_images(map(faces.crop_cache.load_crop, samples))
        cache.record_sources(source, {sample.file_digest for sample in faces.samples})
        cache.write_array(key, hashes)
    return hashes


def _list_query_hashes(sample: Sample) -> tuple[str, ...]:
    """Return the hashes of `sample` that also find its mirrored or cropped versions."""
    return sample.perceptual_hash, sample.mirror_hash, *sample.zoom_hashes


def _match_hashes(queries: np.ndarray, trained: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Return which `queries` are copies of a `trained` hash, and no nearer to an `unseen` one.

    `queries` is (N, 4), or (N, V, 4) for V hashes of each image, of which the nearest counts.
    """
    if not len(trained):
        return np.zeros(len(queries), bool)

    def find_distances(hashes: np.ndarray, references: np.ndarray) -> np.ndarray:
        nearest, distances = find_nearest_copies(hashes.reshape(-1, WORD_COUNT), references)
        distances = np.where(nearest >= 0, distances, np.inf).reshape(hashes.shape[:-1])
        return distances.min(1) if hashes.ndim == 3 else distances

    trained_distances = find_distances(queries, trained)
    is_seen = np.isfinite(trained_distances)
    is_seen[is_seen] = trained_distances[is_seen] <= find_distances(queries[is_seen], unseen)
    return is_seen


def _is_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return which `hashes` equal one of the `others`, by a 64-bit checksum of each."""
    multipliers = np.random.default_rng(0).integers(2**64, size=WORD_COUNT, dtype=np.uint64) | 1
    return pd.Index(hashes @ multipliers).isin(others @ multipliers)


def _decode_hashes(stored: Any) -> np.ndarray:
    """Convert `stored`, a base64 string or a uint8 tensor, to (N, 4) compact hashes."""
    content = b64decode(stored) if isinstance(stored, str) else stored.numpy()
    return np.frombuffer(content, np.uint64).reshape(-1, WORD_COUNT)
