"""Recognizes a model's training photos among face crops that another program cut from them.

A perceptual hash tolerates a shift of about 1% of the image, and two detectors' crops of one photo
differ by more. Many slightly shifted and scaled windows of each image are therefore hashed.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product

import cv2
import numpy as np

from faceprobe.data.compact_hashes import hash_images
from faceprobe.data.faces import FaceDataset
from faceprobe.data.image_dataset import select_evenly
from faceprobe.data.images import as_grayscale, resize
from faceprobe.data.trained_images import TrainedImages
from faceprobe.storage.digests import compute_digest

_MAX_IMAGE_COUNT = 128
_MIN_FACE_WIDTH_FRACTION = 0.55  # An image with a smaller face is a photo, which hashes as a whole.
_WINDOW_SIZE = 48
_WINDOW_SCALES = np.linspace(0.91, 1.09, 7)
_WINDOW_SHIFTS = np.linspace(-0.045, 0.045, 7)


def count_recropped_images(faces: FaceDataset, trained: TrainedImages, crop_method: str) -> int:
    """Return how many of an evenly spaced sample of the images are crops of training photos.

    The count is a lower bound, which shows that a set overlaps with the training set.

    Args:
        faces: The images to search. Only those that are face crops themselves are sampled.
        trained: The hashes of the model's training images.
        crop_method: The face detector that cropped the training images.
    """
    is_crop = [sample.face_width_fraction >= _MIN_FACE_WIDTH_FRACTION for sample in faces.samples]
    if crop_method == "none" or not (len(trained.crop_hashes) and any(is_crop)):
        return 0
    indices = select_evenly(np.flatnonzero(is_crop), _MAX_IMAGE_COUNT)
    samples, cache = [faces.samples[index] for index in indices], faces.crop_cache.cache
    cropper = faces.crop_cache.cropper
    # A packed training set has no files, and its own detector is unknown.
    methods = ["none", crop_method] if trained.digests else ["none"]
    croppers = [replace(cropper, settings=replace(cropper.settings, method=m)) for m in methods]
    source = compute_digest([sample.file_digest for sample in samples])
    key = cache.make_key(source, "window hashes", [asdict(item.settings) for item in croppers])
    if (hashes := cache.read_array(key)) is None:
        photos = (sample.record.read_photo() for sample in samples)
        crops = (item.crop_subject(photo).pixels for photo in photos for item in croppers)
        hashes = hash_images(window for crop in crops for window in _iter_windows(crop))
        cache.record_sources(source, {sample.file_digest for sample in samples})
        cache.write_array(key, hashes)
    is_seen = trained.compute_seen_hash_mask(hashes)
    return int(is_seen.reshape(len(samples), -1).any(axis=1).sum())


def _iter_windows(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield grayscale thumbnails of `pixels`, at each combination of a scale and a shift."""
    size = 2 * _WINDOW_SIZE
    image = resize(as_grayscale(pixels), size, size)
    for scale, *shifts in product(_WINDOW_SCALES, _WINDOW_SHIFTS, _WINDOW_SHIFTS):
        step = 2 * scale
        left, top = size * np.array(shifts) + (size - 1 - step * (_WINDOW_SIZE - 1)) / 2
        yield cv2.warpAffine(
            image,
            np.array([[step, 0, left], [0, step, top]]),
            (_WINDOW_SIZE, _WINDOW_SIZE),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
