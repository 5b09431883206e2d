"""The units that a split must not divide, and the seeded order in which it draws them.

Images are ordered by a hash of the seed and their content. A split is therefore independent of file
names, the model being evaluated, library versions and which faces a detector found.
"""

import hashlib
from collections import Counter, defaultdict

import numpy as np

from faceprobe.data.faces import FaceDataset
from faceprobe.data.similarity_groups import find_first_similar_indices


def shuffle_units_by_identity(faces: FaceDataset, seed: object) -> dict[str, list[list[int]]]:
    """Map each identity to its groups of similar images, with both shuffled by `seed`.

    A group is a list of ascending indices, and most have one image. It is ordered as its original
    alone would be, so adding a copy of an image changes no split.

    Args:
        faces: The data set. The indices from `len(faces)` on are those of `faces.undetected`.
        seed: The random seed, which can be any value with a stable `repr`.
    """

    def compute_sort_key(*values: object) -> bytes:
        return hashlib.sha256(ascii((seed, *values)).encode()).digest()

    samples = [*faces.samples, *faces.undetected]
    groups = defaultdict(list)
    for index, first_index in enumerate(find_first_similar_indices(samples).tolist()):
        groups[first_index].append(index)
    # Under dataset.duplicates=keep, the occurrence count gives each duplicate a distinct key.
    occurrences: Counter[tuple[str, str]] = Counter()
    keyed_groups = defaultdict(list)
    for index, group in groups.items():
        identity, digest = samples[index].record.identity, samples[index].original_digest
        sort_key = compute_sort_key(digest, occurrences[identity, digest])
        keyed_groups[identity].append((sort_key, group))
        occurrences[identity, digest] += 1
    return {
        identity: [group for _, group in sorted(keyed_groups[identity])]
        for identity in sorted(keyed_groups, key=compute_sort_key)
    }


def list_split_units(faces: FaceDataset) -> list[str | int]:
    """Return a key for each image of `faces` and `faces.undetected`, equal for inseparable images.

    The key is the name of a manifest's group, such as a video, if the image or a similar one is in
    such a group. Otherwise it is the index of the first similar image. Two groups that have similar
    images get one key.
    """
    samples = [*faces.samples, *faces.undetected]
    first_indices = find_first_similar_indices(samples).tolist()
    parents: dict[str | int, str | int] = {}

    def find_root(unit: str | int) -> str | int:
        while unit in parents:
            unit = parents[unit]
        return unit

    for first_index, sample in zip(first_indices, samples, strict=True):
        root = find_root(sample.record.group or first_index)
        if (other_root := find_root(first_index)) != root:
            parents[other_root] = root
    return list(map(find_root, first_indices))


def sample_query_indices(faces: FaceDataset, count_per_identity: int, seed: object) -> np.ndarray:
    """Draw random images of each identity as retrieval queries, and return their sorted indices.

    Args:
        faces: The data set. If an image with no detected face is drawn, it is omitted, not
            replaced.
        count_per_identity: The maximum number of images of each identity. A group of similar
            images counts as one.
        seed: The random seed, which can be any value with a stable `repr`.
    """
    indices = [
        index
        for groups in shuffle_units_by_identity(faces, seed).values()
        for group in groups[:count_per_identity]
        for index in group
    ]
    return np.sort([index for index in indices if index < len(faces)])
