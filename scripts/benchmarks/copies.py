"""Measures the false positives, recall and speed of the grouping of similar images."""

import random
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.harness import find_dataset_directory, print_header, print_row
from faceprobe.data.copy_detection import HASH_BITS, find_similar_pairs
from faceprobe.data.duplicates import drop_duplicates
from faceprobe.data.preprocessing.crop_cache import CropCache, Sample
from faceprobe.data.preprocessing.cropping import CropConfig, Cropper
from faceprobe.data.records import Record
from faceprobe.data.similarity_groups import find_first_similar_indices, group_similar_images
from faceprobe.data.sources.layouts import list_images
from faceprobe.storage.cache import Cache

DATASET_NAMES = ("att", "yale", "exyaleb", "lfw")
COPY_COUNT = 300
CROP_MARGIN = 2
IMAGE_COUNTS = (100_000, 1_000_000)
HASHES_PER_IMAGE = 4


def _save_altered_copy(source: Path, target: Path, margin: int, rng: random.Random) -> None:
    """Crop `margin` pixels, resize to 50-100%, change the brightness, and save as a JPEG.

    Half of the cropped copies are also mirrored.
    """
    image, scale = Image.open(source).convert("RGB"), rng.uniform(0.5, 1)
    image = image.crop((margin, margin, image.width - margin, image.height - margin))
    if margin and rng.random() < 0.5:
        image = ImageOps.mirror(image)
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.85, 1.15))
    image.save(target, quality=rng.randint(50, 95))


def _count_grouped_copies(samples: list[Sample], crop_cache: CropCache, margin: int) -> str:
    """Add altered copies of some `samples`, and count those that join their original's group."""
    rng, directory = random.Random(1), crop_cache.cache.directory
    originals = rng.sample(samples, min(COPY_COUNT, len(samples)))
    # The cached comparisons belong to the first sample's root, so the copies come last.
    records = [
        Record(directory, f"{margin}-{index}.jpg", original.record.identity)
        for index, original in enumerate(originals)
    ]
    for original, record in zip(originals, records, strict=True):
        _save_altered_copy(original.record.path, record.path, margin, rng)
    copies = crop_cache.prepare_samples(records)[0]
    grouped = group_similar_images(samples + copies, crop_cache.cache)[0]
    groups = {sample.record: sample.similarity_group for sample in grouped}
    count = sum(
        groups.get(record) is not None and groups[record] == groups.get(original.record)
        for original, record in zip(originals, records, strict=True)
    )
    return f"{count} of {len(records)}"


def _get_identity(path: Path) -> str:
    """Return the identity in one of Yale's file names, or else the directory's name."""
    return path.name.split(".")[0] if path.name.startswith("subject") else path.parent.name


def _measure_dataset(root: Path, directory: Path) -> list[str]:
    """Return the table cells for the data set in `root`, with a new cache in `directory`."""
    crop_cache = CropCache(Cropper(CropConfig("none"), directory), Cache(directory))
    records = [
        Record(root, name, _get_identity(Path(name)))
        for name in list_images(root)[0]
        if "Ambient" not in name
    ]
    samples = drop_duplicates(crop_cache.prepare_samples(records)[0])[0]
    start_time = time.process_time()
    grouped, conflicts = group_similar_images(samples, crop_cache.cache)
    seconds = time.process_time() - start_time
    sizes = np.bincount(find_first_similar_indices(grouped))
    return [
        f"{len(samples):,}",
        f"{sizes[sizes > 1].sum()} in {(sizes > 1).sum()}",
        str(len(conflicts)),
        *(_count_grouped_copies(samples, crop_cache, margin) for margin in (0, CROP_MARGIN)),
        f"{seconds:.1f}",
    ]


def _time_pair_search(image_count: int) -> float:
    shape = HASHES_PER_IMAGE, image_count, HASH_BITS // 8
    hash_bytes = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    hash_lists = [[row.tobytes().hex() for row in rows] for rows in hash_bytes]
    start_time = time.process_time()
    find_similar_pairs(*hash_lists)
    return time.process_time() - start_time


def main() -> None:
    """Print the accuracy on each whole data set, and the search time for `IMAGE_COUNTS` images."""
    print_header(
        "Data set",
        "Distinct images",
        "Images in groups",
        "Under two identities",
        "Altered copies grouped",
        "Also cropped, half mirrored",
        "CPU seconds",
    )
    for name in DATASET_NAMES:
        if root := find_dataset_directory(name):
            with tempfile.TemporaryDirectory() as directory:
                print_row(name, *_measure_dataset(root, Path(directory)))
    print_header("Images", "CPU seconds to find the candidate pairs")
    for image_count in IMAGE_COUNTS:
        print_row(f"{image_count:,}", f"{_time_pair_search(image_count):.1f}")
