"""Finds the images that several data sets share, so that their union counts each once."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from faceprobe.data.compact_hashes import MAX_COPY_DISTANCE, find_nearest_copies, parse_hashes
from faceprobe.data.faces import FaceDataset
from faceprobe.data.packed import PackedDataset
from faceprobe.data.records import ExcludedImage
from faceprobe.data.trained_images import compute_crop_hashes
from faceprobe.errors import require
from faceprobe.storage.cache import Cache

_MAX_DUPLICATE_DISTANCE = 8  # In bits. It covers JPEG compression at quality 75.

type Faces = FaceDataset | PackedDataset


class Member(NamedTuple):
    """One data set of a union, and what it has in common with the others.

    Attributes:
        faces: Its N images, without those that an earlier member has.
        has_similar_image: (N,) bool, whether another member keeps an image that may be an altered
            copy. Such an image must not be scored.
        shared_identities: Its identities that may also be in another member, under any name.
    """

    faces: Faces
    has_similar_image: np.ndarray
    shared_identities: frozenset[str]


def drop_shared_images(datasets: Mapping[str, Faces], cache: Cache) -> dict[str, Member]:
    """Keep each image only in the first of the named `datasets` that has it.

    The comparison of two data sets is stored in `cache`.
    """
    is_similar = {name: np.zeros(len(faces), bool) for name, faces in datasets.items()}
    is_shared = {name: mask.copy() for name, mask in is_similar.items()}
    reasons: dict[str, dict[int, str]] = {name: {} for name in datasets}
    for earlier, later in combinations(datasets, 2):
        nearest, distances = find_copies(datasets[later], datasets[earlier], cache)
        is_duplicate = distances <= _MAX_DUPLICATE_DISTANCE
        for masks, is_match in ((is_shared, nearest >= 0), (is_similar, ~is_duplicate)):
            indices = np.flatnonzero(is_match & (nearest >= 0))
            masks[later][indices] = masks[earlier][nearest[indices]] = True
        for index in np.flatnonzero(is_duplicate).tolist():
            original, _ = datasets[earlier].get_name_and_identity(nearest[index])
            reasons[later].setdefault(index, f"duplicate of {earlier}/{original}")
    members = {}
    for name, faces in datasets.items():
        require(
            len(reasons[name]) < len(faces),
            f"Every image of {name} is also in an earlier data set of dataset="
            f"[{','.join(datasets)}]. Remove {name} from the list.",
        )
        labels = np.unique(faces.labels[is_shared[name]])
        members[name] = Member(
            exclude_images(faces, reasons[name]),
            np.delete(is_similar[name], list(reasons[name])),
            frozenset(faces.identities[label] for label in labels),
        )
    return members


def exclude_images(faces: Faces, reasons: Mapping[int, str]) -> Faces:
    """Move images of `faces` to its `excluded` list. `reasons` is keyed by their indices."""
    if not reasons:
        return faces
    excluded = tuple(
        ExcludedImage(faces.get_name_and_identity(index)[0], reason, is_data_loss=False)
        for index, reason in reasons.items()
    )
    drop_mask = np.zeros(len(faces), bool)
    drop_mask[list(reasons)] = True
    return replace(faces.drop_samples(drop_mask), excluded=faces.excluded + excluded)


def find_copies(queries: Faces, references: Faces, cache: Cache) -> np.ndarray:
    """Compare the crops and the whole photos of `queries` with those of `references`.

    Returns:
        (2, Q) the results of `find_nearest_copies`, which are stored in `cache`.
    """
    query_views, reference_views = _list_hash_views(queries), _list_hash_views(references)
    digests = [xxh3_128_hexdigest(view.data) for view in query_views + reference_views]
    key = cache.make_key(digests[0], "nearest copies", len(query_views), digests)
    if (result := cache.read_array(key)) is None:
        result = np.repeat([[-1], [MAX_COPY_DISTANCE + 1]], len(queries), 1)
        for views in product(query_views, reference_views):
            candidate = np.stack(find_nearest_copies(*views))
            result = np.where(candidate[1] < result[1], candidate, result)
        cache.write_array(key, result)
    return result


def _list_hash_views(faces: Faces) -> list[np.ndarray]:
    if isinstance(faces, PackedDataset):
        return [faces.hashes]
    crop_hashes = compute_crop_hashes(faces)
    photo_hashes = parse_hashes(item.perceptual_hash or item.pixel_digest for item in faces.samples)
    # A photo in which the face is marked by a box may show other identities too.
    has_box = np.array([bool(item.record.box or item.subject_box) for item in faces.samples])
    return [crop_hashes, np.where(has_box[:, None], crop_hashes, photo_hashes)]
