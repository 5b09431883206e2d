"""Computes the feature vectors of every image in a data set, and caches them on disk."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import torch

from faceprobe.data.faces import FaceDataset
from faceprobe.data.images import as_grayscale, resize
from faceprobe.data.parallel import map_in_threads
from faceprobe.inference.descriptors import PIXELS, Descriptor
from faceprobe.inference.embedder import Embedder, InferenceConfig
from faceprobe.models.hardware import choose_device
from faceprobe.models.specs import ModelSpec
from faceprobe.progress import track_progress
from faceprobe.storage.digests import compute_digest

BATCH_SIZE = 64


def extract_features(
    faces: FaceDataset,
    model: ModelSpec | None,
    descriptors: Sequence[Descriptor],
    config: InferenceConfig,
) -> list[np.ndarray]:
    """Return the feature vectors of `faces`: one (N, D) float32 array for each of `descriptors`.

    The arrays are memory-mapped from the disk cache, and are computed first if they are not cached.

    Args:
        faces: The data set of N face images.
        model: The model, or None if every descriptor uses raw pixels (`layer="pixels"`).
        descriptors: The feature vectors to compute, each defined by a backbone layer and its
            post-processing.
        config: The floating-point precision and the device.
    """
    cache, crops_fingerprint = faces.crop_cache.cache, faces.crops_fingerprint
    model_key = model and [model.fingerprint, config.precision, choose_device(config.device).type]
    keys = [
        cache.make_key(
            crops_fingerprint,
            descriptor.compute_fingerprint(),
            None if descriptor.layer == PIXELS else model_key,
        )
        for descriptor in descriptors
    ]
    with cache.lock(compute_digest(crops_fingerprint, model_key)):
        features = {key: cache.map_matrix(key, len(faces)) for key in keys}
        missing = {
            key: descriptor
            for key, descriptor in zip(keys, descriptors, strict=True)
            if features[key] is None
        }
        if missing:
            file_digests = {sample.file_digest for sample in faces.samples}
            cache.record_sources(crops_fingerprint, file_digests)
            features |= _compute_features(faces, model, missing, config)
    return [np.asarray(features[key]) for key in keys]


def _compute_features(
    faces: FaceDataset,
    model: ModelSpec | None,
    descriptors: dict[str, Descriptor],
    config: InferenceConfig,
) -> dict[str, np.ndarray]:
    """Compute the feature vectors of all `faces`, and write them to the disk cache.

    `descriptors` maps each cache key to the definition of the features to store under it. Returns
    the memory-mapped (N, D) arrays by cache key.
    """
    pixel_descriptors = {key: item for key, item in descriptors.items() if item.layer == PIXELS}
    deep_descriptors = {key: item for key, item in descriptors.items() if item.layer != PIXELS}
    embedder = None
    if model and deep_descriptors:
        embedder = Embedder(model, list(deep_descriptors.values()), config)

    def load_inputs(indices: range) -> np.ndarray | None:
        if not embedder:
            return None
        return np.stack([faces.load_input(index, embedder.input_size) for index in indices])

    def iter_vectors(indices: range, images: np.ndarray | None) -> Iterator[tuple[str, np.ndarray]]:
        if pixel_descriptors:
            pixels = _load_normalized_pixels(faces, indices)
            for key, descriptor in pixel_descriptors.items():
                yield key, descriptor.finalize_features(pixels).numpy()
        if embedder and images is not None:
            yield from zip(deep_descriptors, embedder(images), strict=True)

    all_indices = range(len(faces))
    batches = [all_indices[start : start + BATCH_SIZE] for start in all_indices[::BATCH_SIZE]]
    # On a CPU the network occupies every core, so loader threads would only compete with it.
    uses_gpu = embedder is not None and embedder.device.type == "cuda"
    inputs = map_in_threads(load_inputs, batches) if uses_gpu else map(load_inputs, batches)
    cache, progress = faces.crop_cache.cache, track_progress(batches, "Computing features")
    features: dict[str, np.ndarray] = {}
    with ExitStack() as stack:
        for indices, images in zip(progress, inputs, strict=True):
            for key, vectors in iter_vectors(indices, images):
                if key not in features:
                    shape = len(faces), vectors.shape[1]
                    features[key] = stack.enter_context(cache.create_matrix(key, shape))
                features[key][indices.start : indices.stop] = vectors
    return features


def _load_normalized_pixels(faces: FaceDataset, indices: range) -> torch.Tensor:
    """Return the face crops at `indices` as a (B, H, W) grayscale float tensor.

    Each crop is resized to the data set's median crop shape. Its values are shifted by
    `faces.illumination.zero_point` and divided by 255.
    """
    crops = (as_grayscale(faces.load_crop(index)) for index in indices)
    pixels = np.stack([resize(crop, *faces.median_crop_shape) for crop in crops])
    return (torch.from_numpy(pixels) - faces.illumination.zero_point) / 255
