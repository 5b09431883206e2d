"""Detects faces whose quality is too low for recognition.

Degraded faces cluster in a few regions of the embedding space regardless of identity, and so match
one another (Deng et al. 2021). The centroids of those regions are found by embedding synthetic
faces, degraded in several ways, with the gallery's model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import NormalDist

import numpy as np

from faceprobe.data.degradations import (
    adjust_exposure,
    apply_gaussian_blur,
    apply_motion_blur,
    flip_vertically,
)
from faceprobe.data.images import resize, to_network_input
from faceprobe.data.sources.synthetic import render_face
from faceprobe.inference.photos import PhotoEmbedder
from faceprobe.matching.distances import compute_paired_distances
from faceprobe.matching.search import nearest
from faceprobe.storage.cache import Cache
from faceprobe.storage.digests import compute_digest

_SYNTHETIC_FACE_COUNT = 12
_CROP_SIZE = 112
# This region has a synthetic face's eyes and mouth about where an aligned crop has them.
_ALIGNED_REGION = np.s_[8:108, 6:106]
_OUTLIER_DEVIATIONS = 2.5
_MEDIAN_DISTANCE_FRACTION = 0.75  # The threshold's cap, relative to the distance between faces.
_MAX_SAMPLE_SIZE = 4000


def compute_degraded_centroids(embedder: PhotoEmbedder, cache: Cache) -> np.ndarray:
    """Return the (1 + K, D) centroids that are used to detect low-quality faces.

    Row 0 is the mean embedding of clean synthetic faces. Each other row is their mean embedding
    after one of K degradations, such as blur or noise. The result is computed with `embedder` and
    stored in `cache`.
    """
    spec = embedder.spec
    model_digest = compute_digest(spec.model.fingerprint, spec.descriptor.compute_fingerprint())
    key = cache.make_key(model_digest, vars(spec.illumination), "spoilt")
    if (centroids := cache.read_array(key)) is None:
        network, means = embedder.embedder, []
        for crops in _iter_synthetic_batches():
            normalized = map(spec.illumination, crops)
            images = [to_network_input(crop, network.input_size) for crop in normalized]
            means.append(network(np.stack(images))[0].mean(0))
        centroids = np.stack(means)
        cache.write_array(key, centroids)
    return centroids


def compute_degraded_centroid_distances(
    vectors: np.ndarray, centroids: np.ndarray, distance: str
) -> np.ndarray:
    """Return each embedding's distance to the nearest centroid of degraded faces, as an (N,) array.

    A small distance indicates low image quality. The distance is infinity for an embedding that is
    nearest to the centroid of clean faces.

    Args:
        vectors: (N, D) embeddings.
        centroids: (1 + K, D) mean embeddings of clean faces (row 0) and of K kinds of degraded
            faces.
        distance: The name of the distance metric, such as `cosine`.
    """
    distances, indices = nearest(vectors, centroids, 1, distance)
    return np.where(indices[:, 0] > 0, distances[:, 0], np.inf)


def estimate_low_quality_threshold(
    vectors: np.ndarray, centroids: np.ndarray, distance: str
) -> float:
    """Return the distance to a centroid of degraded faces below which a face is low-quality.

    It is the lower outlier bound of that distance over a sample of `vectors`, capped at 75% of the
    median distance between faces. With fewer than three vectors, it is 0.

    Args:
        vectors: (N, D) embeddings, most of which must be of good quality.
        centroids: (1 + K, D) mean embeddings of clean faces (row 0) and of K kinds of degraded
            faces.
        distance: The name of the distance metric, such as `cosine`.
    """
    sample = vectors[np.random.RandomState(0).permutation(len(vectors))[:_MAX_SAMPLE_SIZE]]
    if len(sample) < 3:
        return 0.0
    pair_distances = compute_paired_distances(sample, np.roll(sample, 1, axis=0), distance)
    centroid_distances = nearest(sample, centroids[1:], 1, distance)[0][:, 0]
    return min(
        compute_lower_outlier_bound(centroid_distances, _OUTLIER_DEVIATIONS),
        _MEDIAN_DISTANCE_FRACTION * float(np.median(pair_distances)),
    )


def compute_lower_outlier_bound(values: np.ndarray, deviation_count: float) -> float:
    """Return the median of `values` minus `deviation_count` standard deviations.

    The standard deviation is estimated from the gap between the median and the upper quartile,
    assuming a normal distribution, so that low outliers hardly affect it.
    """
    median, quartile = np.percentile(values, [50, 75])
    return float(median - deviation_count * (quartile - median) / NormalDist().inv_cdf(0.75))


def _iter_synthetic_batches() -> Iterator[list[np.ndarray]]:
    """Yield a batch of clean synthetic face crops, then one copy of that batch per degradation.

    The degradations are Gaussian blur, motion blur, underexposure, noise and a vertical flip.
    """
    crops = [
        resize(render_face(0, identity, 0)[_ALIGNED_REGION], _CROP_SIZE, _CROP_SIZE)
        for identity in range(_SYNTHETIC_FACE_COUNT)
    ]
    # The stored thresholds were fitted with this generator and with truncation.
    expose = partial(adjust_exposure, generator=np.random.RandomState(0), truncate=True)
    motion_kernels = np.ones((1, 25)), np.ones((25, 1)), np.eye(18)
    degradations: list[Callable[[np.ndarray], np.ndarray]] = [
        *(partial(apply_gaussian_blur, sigma=sigma) for sigma in (3, 5)),
        *(partial(apply_motion_blur, kernel=kernel) for kernel in motion_kernels),
        partial(expose, gain=0.04, noise_deviation=2),
        partial(expose, gain=1, noise_deviation=80),  # This stands in for a false detection.
        flip_vertically,
    ]
    yield crops
    for degrade in degradations:
        yield [degrade(crop) for crop in crops]
