"""Removal of duplicates: files that decode to the same pixels as another one."""

import re
from collections import defaultdict

from faceprobe.data.preprocessing.crop_cache import Sample
from faceprobe.data.records import ExcludedImage

# Matches the names that file managers give to copies, such as "a (1).jpg" and "a copy 2.jpg".
_COPY_SUFFIX_PATTERN = re.compile(r"(\(\d+\)|\bcopy( \d+)?)\.\w+$", re.IGNORECASE)


def drop_duplicates(samples: list[Sample]) -> tuple[list[Sample], list[ExcludedImage]]:
    """Keep one of each set of `samples` that have identical pixels and show the same face.

    If they are labeled with different identities, all of them are excluded.

    Returns:
        The remaining samples, in their input order, and the excluded images.
    """
    originals, excluded = set(), []
    for original, *copies in _group_duplicates(samples):
        identity = original.record.identity
        if conflicts := [copy for copy in copies if copy.record.identity != identity]:
            reason = describe_label_conflict(original, conflicts[0])
            excluded += [ExcludedImage(item.record.name, reason) for item in (original, *copies)]
            continue
        originals.add(original)
        reason = f"duplicate of {original.record.name}"
        excluded += [ExcludedImage(copy.record.name, reason, is_data_loss=False) for copy in copies]
    return [sample for sample in samples if sample in originals], excluded


def describe_label_conflict(first: Sample, second: Sample) -> str:
    """Return the reason for excluding two versions of an image that have different identities."""
    identities = " and ".join(sorted([first.record.identity, second.record.identity]))
    return f"the same image under two names: {identities}"


def is_same_face(first: Sample, second: Sample) -> bool:
    """Return whether two versions of one photo mean the same face, judging by their boxes."""
    box, other = (
        sample.record.box and sample.record.box.scale(1 / sample.width)
        for sample in (first, second)
    )
    return box is None or other is None or box.contains(*other.center)


def _group_duplicates(samples: list[Sample]) -> list[list[Sample]]:
    """Group the samples that have the same pixels and face, with the likely original first."""
    groups: list[list[Sample]] = []
    groups_by_digest: dict[str, list[list[Sample]]] = defaultdict(list)
    for sample in samples:
        for group in groups_by_digest[sample.pixel_digest]:
            if is_same_face(group[0], sample):
                group.append(sample)
                break
        else:
            groups.append([sample])
            groups_by_digest[sample.pixel_digest].append(groups[-1])
    return [sorted(group, key=get_original_sort_key) if group[1:] else group for group in groups]


def get_original_sort_key(sample: Sample) -> tuple[object, ...]:
    """Return a sort key that puts the likely original first among the copies of an image.

    The order is: widest image, then a file name without a suffix such as " (1)" or " copy", then a
    lossless format, then the largest file among those in a lossy format.
    """
    is_lossy = sample.record.path.suffix.lower() in (".jpg", ".jpeg", ".webp", ".avif")
    has_copy_suffix = bool(_COPY_SUFFIX_PATTERN.search(sample.record.name))
    return -sample.width, has_copy_suffix, is_lossy, -is_lossy * sample.file_size
