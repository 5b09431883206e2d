"""Times indexing with YuNet and MobileFaceNet, and search in a gallery of a million faces."""

import tempfile
import time
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import (
    find_dataset_directory,
    print_result,
    run_isolated,
    time_command,
    time_median,
)
from faceprobe.storage.directories import get_default_directory

LARGE_GALLERY_PHOTO_COUNT = 10_000
FACES_PER_PHOTO = 100


def _measure_baseline_throughput(paths: list[Path]) -> float:
    """Return the photos per second of a loop that detects, aligns and embeds with mirroring."""
    import cv2
    import torch

    from faceprobe.data.preprocessing.alignment import (
        ARCFACE_TEMPLATE,
        estimate_similarity_transform,
    )
    from faceprobe.data.preprocessing.detectors import fetch_yunet_model
    from faceprobe.models.backbones.mobilefacenet import MobileFaceNet

    model_directory = get_default_directory("models")
    network = MobileFaceNet(MobileFaceNet.fetch_default_weights(model_directory)).eval()
    normalize, layers = network.layers[0], network.layers[1:]
    detector_path = str(fetch_yunet_model(model_directory))
    detector = cv2.FaceDetectorYN.create(detector_path, "", (250, 250), 0.6)

    @torch.inference_mode()
    def embed_photos() -> None:
        for path in paths:
            image: Any = cv2.imread(str(path))
            detector.setInputSize(image.shape[1::-1])
            faces = detector.detect(image)[1]
            for face in [] if faces is None else faces:
                matrix = estimate_similarity_transform(face[4:14].reshape(5, 2), ARCFACE_TEMPLATE)
                crop = cv2.warpAffine(image, matrix, (112, 112))[:, :, ::-1]
                batch = torch.from_numpy(np.stack([crop, crop[:, ::-1]]))
                layers(normalize(batch).contiguous()).sum(0)

    return len(paths) / time_median(embed_photos, repeat_count=1, warmup_count=0)


def _time_large_gallery_search(query_path: Path) -> tuple[float, float]:
    """Return the seconds of the first search, which loads the gallery, and of each later one."""
    from faceprobe import Gallery
    from faceprobe.data.records import Box
    from faceprobe.gallery.store import GalleryStore, StoredPhoto
    from faceprobe.inference.photos import Face

    shape = LARGE_GALLERY_PHOTO_COUNT, FACES_PER_PHOTO, 128
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32)

    def make_entry(index: int) -> tuple[StoredPhoto, list[Face]]:
        faces = [Face(Box(0, 0, 1, 1), vector) for vector in vectors[index]]
        return StoredPhoto(f"/{index}", None, "", ""), faces

    with tempfile.TemporaryDirectory() as directory:
        store = GalleryStore(Path(directory, "gallery.db"))
        store.create_database(Gallery(store.path).spec)
        for indices in batched(range(len(vectors)), 1000, strict=False):
            store.put_photos(list(map(make_entry, indices)))
        gallery = Gallery(store.path)
        start_time = time.perf_counter()
        gallery.search(query_path, threshold=0.4)
        cold_seconds = time.perf_counter() - start_time
        return cold_seconds, time_median(lambda: gallery.search(query_path, threshold=0.4))


def main() -> None:
    """Print the times to index LFW, to index it again, and to search the large gallery."""
    if not (lfw_directory := find_dataset_directory("lfw")):
        return
    paths = sorted(lfw_directory.rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as directory:
        overrides = f"gallery={directory}/lfw.db", f"dataset.root={lfw_directory}", "device=cpu"
        throughput = len(paths) / time_command("index", *overrides)
        baseline_throughput = run_isolated(_measure_baseline_throughput, paths[::25])
        print_result(
            f"`index`: {len(paths):,} LFW photos",
            f"{throughput:.0f} photos/s",
            f"a photo-by-photo loop, on a subset: {baseline_throughput:.0f}",
            throughput / baseline_throughput,
        )
        seconds = time_median(lambda: time_command("index", *overrides), warmup_count=0)
        print_result("`index` again, nothing changed", f"{seconds:.1f} s")
    cold_seconds, warm_seconds = run_isolated(_time_large_gallery_search, paths[0])
    print_result(
        f"One photo against {LARGE_GALLERY_PHOTO_COUNT * FACES_PER_PHOTO:,} faces",
        f"{warm_seconds:.2f} s; the first, with loading, {cold_seconds:.1f} s",
    )
