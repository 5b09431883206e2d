"""Groups the similar images of each identity, such as a photo and its altered copies.

A group lies on one side of a split, is not retrieved for its own images, and has the weight of one
image. No image is lost if two distinct photos are grouped, so the test for similarity is loose.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf

import cv2
import numpy as np

from faceprobe.data.copy_detection import ZOOM_MARGINS, compute_hamming_distance, find_similar_pairs
from faceprobe.data.duplicates import describe_label_conflict, get_original_sort_key, is_same_face
from faceprobe.data.images import UnreadableImageError
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.pixel_comparison import compute_dissimilarity, make_thumbnail
from faceprobe.data.preprocessing.crop_cache import Sample
from faceprobe.data.records import ExcludedImage
from faceprobe.progress import track_progress
from faceprobe.storage.cache import Cache
from faceprobe.storage.digests import compute_digest

# The first three are limits on `compute_dissimilarity`.
_MAX_LINK_DISSIMILARITY = 2.0
# Without this limit, a chain of links would merge all the frames of a fixed camera.
_MAX_CENTER_DISSIMILARITY = 3.0
# A conflict of labels excludes both images, so it needs stronger evidence than a link does.
_MAX_CONFLICT_DISSIMILARITY = 1.0
_MIN_CONFLICT_WIDTH = 65

type _Link = tuple[float, int, int]  # A dissimilarity, and the indices of two samples.


def group_similar_images(
    samples: list[Sample], cache: Cache
) -> tuple[list[Sample], list[ExcludedImage]]:
    """Set the `similarity_group` of each sample that is similar to another of its identity.

    Two versions of one image that are labeled with different identities are both excluded. The
    result does not depend on the order of `samples`.

    Args:
        samples: The images, without duplicates (see `drop_duplicates`).
        cache: Stores the results of pixel comparisons.

    Returns:
        The remaining samples, in their input order, and the excluded images.
    """
    if not samples:
        return [], []
    comparer = _Comparer(samples, cache)
    links = comparer.find_links(range(len(samples)))
    conflicts = {
        index: describe_label_conflict(samples[first], samples[second])
        for dissimilarity, first, second in links
        if _is_label_conflict(samples[first], samples[second], dissimilarity)
        for index in (first, second)
    }
    links = [link for link in links if conflicts.keys().isdisjoint(link[1:])]
    grouped = list(samples)
    for group in _merge_linked_images(links, comparer):
        original = min(
            (samples[index] for index in group),
            key=lambda sample: (get_original_sort_key(sample), sample.pixel_digest),
        )
        for index in group:
            grouped[index] = replace(samples[index], similarity_group=original.pixel_digest)
    comparer.save_results()
    excluded = [ExcludedImage(samples[i].record.name, conflicts[i]) for i in sorted(conflicts)]
    return [sample for index, sample in enumerate(grouped) if index not in conflicts], excluded


def find_first_similar_indices(samples: Sequence[Sample]) -> np.ndarray:
    """Return, for each of the N `samples`, the lowest index in its group, as (N,) int64."""
    indices = np.arange(len(samples))
    first_indices: dict[tuple[str, str], int] = {}
    for index, sample in enumerate(samples):
        if group := sample.similarity_group:
            indices[index] = first_indices.setdefault((sample.record.identity, group), index)
    return indices


class _Comparer:
    """Compares the pixels of `samples`, given by index, and keeps the results in `cache`."""

    def __init__(self, samples: list[Sample], cache: Cache) -> None:
        self.samples, self._cache = samples, cache
        root_digest = compute_digest(str(samples[0].record.root.absolute()))
        self._cache_key = cache.make_key(root_digest, "dissimilarities")
        self._cached_results: dict[str, float] = cache.read_json(self._cache_key) or {}
        self._results: dict[str, float] = {}
        self._load_thumbnail = lru_cache(maxsize=256)(
            lambda index: make_thumbnail(samples[index].record.read_photo().pixels)
        )

    def find_links(self, indices: Sequence[int]) -> list[_Link]:
        """Return the pairs of similar images among `indices`, most similar first."""
        samples = self.samples
        indices = sorted(indices, key=lambda index: samples[index].pixel_digest)
        candidates = self._find_candidates([samples[index] for index in indices])
        pairs = [(indices[first], indices[second]) for first, second in candidates]
        pairs = [pair for pair in pairs if is_same_face(samples[pair[0]], samples[pair[1]])]
        uncached = [pair for pair in pairs if self._make_key(*pair) not in self._cached_results]
        # Index order keeps the photos of one session adjacent, for the thumbnail cache.
        comparisons = map_in_threads(lambda pair: self.compare(*pair), sorted(uncached))
        list(track_progress(comparisons, "Comparing similar images", len(uncached)))
        links = [(self.compare(*pair), *pair) for pair in pairs]
        links.sort(key=lambda link: link[0])
        return [link for link in links if link[0] <= _MAX_LINK_DISSIMILARITY]

    def compare(self, first: int, second: int) -> float:
        """Return the dissimilarity of the images at the indices `first` and `second`."""
        key = self._make_key(first, second)
        if (result := self._results.get(key, self._cached_results.get(key))) is None:
            pair = sorted((first, second), key=lambda index: self.samples[index].pixel_digest)
            try:
                thumbnail, other = map(self._load_thumbnail, pair)
            except UnreadableImageError:
                # The file was readable when it was cropped. Loading its crop reports the failure.
                return inf
            if _is_mirrored(self.samples[first], self.samples[second]):
                other = cv2.flip(other, 1)
            result = compute_dissimilarity(thumbnail, other, _MAX_CONFLICT_DISSIMILARITY)
        self._results[key] = result
        return result

    def save_results(self) -> None:
        """Write the results of all the comparisons that were requested to the cache."""
        if self._results.keys() - self._cached_results.keys():
            self._cache.write_json(self._cache_key, self._results)

    def _find_candidates(self, samples: list[Sample]) -> list[tuple[int, int]]:
        digest = compute_digest([sample.pixel_digest for sample in samples])
        key = self._cache.make_key(digest, "candidate pairs")
        if (pairs := self._cache.read_json(key)) is None:
            hashes = [(*_list_unflipped_hashes(sample), sample.mirror_hash) for sample in samples]
            pairs = find_similar_pairs(*zip(*hashes, strict=True))
            self._cache.write_json(key, pairs)
        return pairs

    def _make_key(self, first: int, second: int) -> str:
        return compute_digest(sorted(self.samples[index].pixel_digest for index in (first, second)))


def _list_unflipped_hashes(sample: Sample) -> list[str]:
    # Every image is searched for, so cropping the larger of two versions is enough.
    zoomed = zip(ZOOM_MARGINS, sample.zoom_hashes, strict=True)
    return [sample.perceptual_hash, *(item for margin, item in zoomed if margin > 0)]


def _is_mirrored(first: Sample, second: Sample) -> bool:
    """Return whether the hashes of two images are nearer if one image is flipped."""
    flipped, unflipped = [], []
    for sample, other in ((first, second), (second, first)):
        for other_hash in _list_unflipped_hashes(other):
            flipped.append(compute_hamming_distance(sample.mirror_hash, other_hash))
            unflipped.append(compute_hamming_distance(sample.perceptual_hash, other_hash))
    return min(flipped) < min(unflipped)


def _is_label_conflict(first: Sample, second: Sample, dissimilarity: float) -> bool:
    return (
        first.record.identity != second.record.identity
        and dissimilarity <= _MAX_CONFLICT_DISSIMILARITY
        and min(first.width, second.width) >= _MIN_CONFLICT_WIDTH
    )


def _merge_linked_images(links: list[_Link], comparer: _Comparer) -> list[list[int]]:
    """Return the groups of two or more images that result from following `links` in order.

    A group's first image is its center. A link merges the smaller of two groups into the larger
    only if all its images are near the larger one's center.
    """
    groups: dict[int, list[int]] = {}  # The images of one group share one list.
    centers: set[int] = set()
    while True:
        has_merged = False
        for _, first, second in links:
            linked = (groups.setdefault(index, [index]) for index in (first, second))
            smaller, larger = sorted(linked, key=len)
            identities = {comparer.samples[index].record.identity for index in (first, second)}
            if smaller is larger or len(identities) > 1:
                continue
            if all(comparer.compare(larger[0], i) <= _MAX_CENTER_DISSIMILARITY for i in smaller):
                larger += smaller
                groups |= dict.fromkeys(smaller, larger)
                centers.discard(smaller[0])
                centers.add(larger[0])
                has_merged = True
        if not has_merged:
            return [groups[center] for center in centers]
        # An image has few links, so many copies of one photo can first form several groups.
        links = comparer.find_links(list(centers))
