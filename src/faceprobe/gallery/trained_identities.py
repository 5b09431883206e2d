"""Finds the identities of a gallery that its model was trained on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from faceprobe.data.compact_hashes import hash_images
from faceprobe.data.images import UnreadableImageError, read_photo
from faceprobe.data.trained_images import TrainedImages
from faceprobe.gallery.identities import fold_name
from faceprobe.gallery.store import StoredPhoto

_MAX_PHOTOS_PER_IDENTITY = 8


def list_trained_names(photos: Iterable[StoredPhoto], trained_images: TrainedImages) -> set[str]:
    """Return the names, as `fold_name` spells them, of the identities that a model was trained on.

    They are the names in `trained_images`, and the label of each identity in `photos` among whose
    first few photos is a training image, which finds an identity that was renamed.
    """
    names = set(map(fold_name, trained_images.identities))
    paths_by_name = defaultdict(list)
    for photo in sorted(photos, key=lambda photo: photo.sha256):
        if photo.identity and fold_name(photo.identity) not in names:
            paths_by_name[fold_name(photo.identity)].append(Path(photo.path))
    hashes = {
        name: hash_images(_iter_readable_photos(paths[:_MAX_PHOTOS_PER_IDENTITY]))
        for name, paths in paths_by_name.items()
    }
    if not hashes:
        return names
    labels = np.repeat(list(hashes), list(map(len, hashes.values())))
    is_seen = trained_images.compute_seen_hash_mask(np.concatenate(list(hashes.values())))
    return names.union(labels[is_seen].tolist())


def _iter_readable_photos(paths: list[Path]) -> Iterator[np.ndarray]:
    for path in paths:
        with suppress(UnreadableImageError):  # It may be on a drive that is not mounted.
            yield read_photo(path).pixels
