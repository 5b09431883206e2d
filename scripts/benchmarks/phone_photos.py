"""Times `index` on 12-megapixel JPEGs, against a tuned loop of OpenCV and ONNX Runtime."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from benchmarks.harness import (
    find_dataset_directory,
    print_result,
    run_isolated,
    time_command,
    time_median,
)
from faceprobe.data.preprocessing.alignment import ARCFACE_TEMPLATE, estimate_similarity_transform
from faceprobe.data.preprocessing.detectors import fetch_yunet_model
from faceprobe.resources import count_usable_cores
from faceprobe.storage.directories import get_default_directory

PHOTO_COUNT = 400
DISTINCT_PHOTO_COUNT = 40
LONG_SIDE, SHORT_SIDE = 4000, 3000
# By row label: the maximum number of portraits in a photo, and their possible sizes in pixels. A
# face spans 0.4 of its portrait.
SCENES = {"portraits": (1, (700, 1000, 1400)), "group photos": (4, (250, 400, 700, 1000, 1400))}
DETECTION_SIZES = (1280, 640)
DECODE_FLAGS = {"full": cv2.IMREAD_COLOR, "half": cv2.IMREAD_REDUCED_COLOR_2}


def _write_photos(
    lfw_directory: Path, directory: Path, max_portraits: int, portrait_sizes: Sequence[int]
) -> None:
    """Paste LFW images on noisy backgrounds. Every second photo is rotated by its EXIF tag."""
    rng, portrait_paths = np.random.default_rng(0), sorted(lfw_directory.rglob("*.jpg"))
    noise = rng.normal(0, 3, (LONG_SIDE, LONG_SIDE, 1)).astype(np.int16)
    for index in range(DISTINCT_PHOTO_COUNT):
        is_rotated = index % 2 == 1
        width, height = (SHORT_SIDE, LONG_SIDE) if is_rotated else (LONG_SIDE, SHORT_SIDE)
        colors = rng.integers(40, 220, (9, 9, 3), np.uint8)
        photo = Image.fromarray(colors).resize((width, height), Image.Resampling.BICUBIC)
        for quadrant in rng.permutation(4)[: rng.integers(1, max_portraits + 1)]:
            size = int(rng.choice(portrait_sizes))
            portrait = Image.open(portrait_paths[rng.integers(len(portrait_paths))])
            corner = quadrant % 2 * width // 2 + 50, quadrant // 2 * height // 2 + 50
            photo.paste(portrait.resize((size, size)), corner)
        pixels = (np.asarray(photo) + noise[:height, :width]).clip(0, 255).astype(np.uint8)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if is_rotated else 1
        path = directory / f"{index}.jpg"
        stored_image = Image.fromarray(np.rot90(pixels) if is_rotated else pixels)
        stored_image.save(path, quality=92, exif=exif)
        # Padding gives each copy a different digest, so that `index` embeds all of them.
        for copy_index in range(index + DISTINCT_PHOTO_COUNT, PHOTO_COUNT, DISTINCT_PHOTO_COUNT):
            (directory / f"{copy_index}.jpg").write_bytes(path.read_bytes() + bytes(copy_index))


def _time_baseline(paths: list[Path], detection_size: int, decode_flag: int) -> tuple[float, int]:
    """Decode, detect, align and embed on one thread per core. Return seconds and the face count."""
    from benchmarks.baselines import create_onnx_session
    from faceprobe.models.backbones.mobilefacenet import MobileFaceNet

    cv2.setNumThreads(1)
    model_directory = get_default_directory("models")
    network = MobileFaceNet(MobileFaceNet.fetch_default_weights(model_directory)).eval()
    session = create_onnx_session(network.layers[1:], 112, thread_count=1)
    mean, deviation = np.float32(network.mean), np.float32(network.deviation)
    detector_path = str(fetch_yunet_model(model_directory))

    def align_face(image: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        matrix = estimate_similarity_transform(landmarks.reshape(5, 2), ARCFACE_TEMPLATE)
        return cv2.warpAffine(image, matrix, (112, 112))

    def embed_shard(shard: list[Path]) -> int:
        detectors, face_count = {}, 0
        for path in shard:
            image: Any = cv2.imread(str(path), decode_flag)
            scale = detection_size / max(image.shape)
            resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
            if (size := resized.shape[1::-1]) not in detectors:
                detectors[size] = cv2.FaceDetectorYN.create(detector_path, "", size, 0.6)
            if (faces := detectors[size].detect(resized)[1]) is not None:
                crops = np.stack([align_face(image, face[4:14] / scale) for face in faces])
                batch = np.concatenate([crops, crops[:, :, ::-1]])[..., ::-1]
                session.run(None, {"x": ((batch - mean) / deviation).transpose(0, 3, 1, 2)})
                face_count += len(faces)
        return face_count

    face_counts, core_count = [], count_usable_cores()
    shards = [paths[start::core_count] for start in range(core_count)]
    with ThreadPoolExecutor(core_count) as pool:
        seconds = time_median(lambda: face_counts.append(sum(pool.map(embed_shard, shards))), 1)
    return seconds, face_counts[0]


def _count_faces(gallery_path: Path) -> int:
    from faceprobe import Gallery

    return len(Gallery(gallery_path))


def _compare_scene(lfw_directory: Path, scene: str, directory: Path) -> None:
    photo_directory, gallery_path = directory / "photos", directory / "gallery.db"
    photo_directory.mkdir()
    _write_photos(lfw_directory, photo_directory, *SCENES[scene])
    overrides = f"gallery={gallery_path}", f"dataset.root={photo_directory}", "named=false"
    throughput = PHOTO_COUNT / time_command("index", *overrides, "device=cpu")
    face_count = run_isolated(_count_faces, gallery_path) * DISTINCT_PHOTO_COUNT // PHOTO_COUNT
    paths = [photo_directory / f"{index}.jpg" for index in range(DISTINCT_PHOTO_COUNT)]
    for detection_size, decode_size in product(DETECTION_SIZES, DECODE_FLAGS):
        baseline_seconds, baseline_face_count = run_isolated(
            _time_baseline, paths, detection_size, DECODE_FLAGS[decode_size], tuned=True
        )
        baseline_throughput = len(paths) / baseline_seconds
        print_result(
            f"`index`: {PHOTO_COUNT} {scene} of 12 megapixels",
            f"{throughput:.1f} photos/s, {face_count} faces in {len(paths)}",
            f"decoding at {decode_size} size, detecting at {detection_size:,}: "
            f"{baseline_throughput:.1f}, {baseline_face_count} faces",
            throughput / baseline_throughput,
        )


def main() -> None:
    """Print the throughput and the face count for each scene and each baseline setting."""
    if not (lfw_directory := find_dataset_directory("lfw")):
        return
    for scene in SCENES:
        with tempfile.TemporaryDirectory() as directory:
            _compare_scene(lfw_directory, scene, Path(directory))
