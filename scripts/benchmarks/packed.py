"""Measures training start-up, memory and loading speed on RecordIO sets of millions of records."""

import io
import struct
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from benchmarks.feeding import TRIVIAL_NETWORK_OVERRIDES
from benchmarks.harness import get_peak_rss_gb, print_result, run_isolated, time_median
from benchmarks.packing import write_set
from benchmarks.training import record_hook_times
from faceprobe.data.sources.synthetic import render_face

IDENTITY_COUNT = 85_000
RECORD_COUNTS = (500_000, 5_000_000)
LOADED_RECORD_COUNT = 20_000
DISTINCT_IMAGE_COUNT = 100
DISTINCT_NOISE_IMAGE_COUNT = 50_000
BATCH_SIZE = 128
STEP_COUNT = 20


class _PillowRecordDataset:
    """The baseline reader: each worker keeps the file open and decodes with Pillow."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "train.rec"
        self.file: BinaryIO | None = None
        self.offsets = np.loadtxt(directory / "train.idx", np.int64)[:LOADED_RECORD_COUNT, 1]

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        self.file = self.file or self.path.open("rb")
        self.file.seek(self.offsets[index])
        _, length, _, label = struct.unpack("<IIIf16x", self.file.read(32))
        pixels = np.asarray(Image.open(io.BytesIO(self.file.read(length - 24))).convert("RGB"))
        return pixels.copy(), int(label)


def _encode_jpeg(pixels: np.ndarray, size: int) -> bytes:
    image = Image.fromarray(pixels).resize((size, size))
    image.save(buffer := io.BytesIO(), "JPEG", quality=95, optimize=True)
    return buffer.getvalue()


def _write_repeated_images(
    directory: Path, jpegs: list[bytes], record_count: int, identity_count: int
) -> Path:
    samples = (
        (index * identity_count // record_count, jpegs[index % len(jpegs)])
        for index in range(record_count)
    )
    return write_set(directory, samples, record_count, identity_count)


def write_faces(directory: Path, record_count: int, identity_count: int, size: int) -> Path:
    jpegs = [_encode_jpeg(render_face(0, index, 0), size) for index in range(DISTINCT_IMAGE_COUNT)]
    return _write_repeated_images(directory, jpegs, record_count, identity_count)


def write_noise(directory: Path, record_count: int) -> Path:
    """Write `record_count` JPEGs of 8 x 8 pixels, of which no identity has one twice."""
    shape = min(record_count, DISTINCT_NOISE_IMAGE_COUNT), 8, 8
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    jpegs = [_encode_jpeg(pixels, 8) for pixels in images]
    return _write_repeated_images(directory, jpegs, record_count, IDENTITY_COUNT)


def _measure_startup(directory: Path, launch_time: float) -> tuple[float, float, float]:
    """Return the seconds from `launch_time` to the first step, peak GB, and checkpoint MB."""
    with tempfile.TemporaryDirectory() as output_directory:
        overrides = [
            *TRIVIAL_NETWORK_OVERRIDES,
            *("dataset=recordio", f"dataset.root={directory}", f"cache_dir={directory}"),
            *(f"output_dir={output_directory}", "head=arcface", "augment=flip", "logger=csv"),
            *(f"batch_size={BATCH_SIZE}", f"trainer.max_steps={STEP_COUNT}"),
        ]
        step_times = record_hook_times("training_step", overrides)
        checkpoint_mb = next(Path(output_directory).rglob("last.ckpt")).stat().st_size / 1e6
    return step_times[0] - launch_time, get_peak_rss_gb(), checkpoint_mb


def _measure_throughput(directory: Path) -> tuple[float, float]:
    """Return the images per second of faceprobe's first pass, and of its training loader."""
    from benchmarks.baselines import create_two_worker_loader
    from faceprobe.data.batches import PackedBatches
    from faceprobe.data.packed import PackedDataset
    from faceprobe.data.preprocessing.illumination import Illumination
    from faceprobe.data.sampling import shard_batches
    from faceprobe.data.sources.recordio import RecordIOReader
    from faceprobe.storage.cache import Cache

    start_time = time.perf_counter()
    faces = PackedDataset.load(RecordIOReader(directory), Illumination(), Cache(directory))
    scan_seconds = time.perf_counter() - start_time
    indices = np.random.default_rng(0).permutation(LOADED_RECORD_COUNT)
    batch_keys = shard_batches(indices, 0, BATCH_SIZE, 0, 1)
    batches = PackedBatches(faces, faces.labels, 112)
    loader = create_two_worker_loader(batches, batch_size=None, sampler=batch_keys)
    loading_seconds = time_median(lambda: sum(1 for _ in loader))
    return LOADED_RECORD_COUNT / scan_seconds, LOADED_RECORD_COUNT / loading_seconds


def _measure_baseline_throughput(directory: Path) -> float:
    from benchmarks.baselines import create_two_worker_loader

    dataset = _PillowRecordDataset(directory)
    loader = create_two_worker_loader(dataset, batch_size=BATCH_SIZE, shuffle=True)
    return LOADED_RECORD_COUNT / time_median(lambda: sum(1 for _ in loader))


def main() -> None:
    """Print the start-up cost at each of `RECORD_COUNTS`, and the loading throughput."""
    for record_count in RECORD_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            root = write_noise(Path(directory), record_count)
            (first_seconds, first_gb, _), (seconds, peak_gb, checkpoint_mb) = (
                run_isolated(_measure_startup, root, time.perf_counter(), tuned=True)
                for _ in range(2)
            )
        print_result(
            f"Training on {record_count:,} small records of {IDENTITY_COUNT:,} identities",
            f"first step after {seconds:.0f} s, {peak_gb:.1f} GB "
            f"({first_seconds:.0f} s, {first_gb:.1f} GB with the first pass), "
            f"a checkpoint of {checkpoint_mb:.0f} MB",
        )
    with tempfile.TemporaryDirectory() as directory:
        root = write_faces(Path(directory), LOADED_RECORD_COUNT, DISTINCT_IMAGE_COUNT, size=112)
        scan_throughput, throughput = run_isolated(_measure_throughput, root, tuned=True)
        baseline_throughput = run_isolated(_measure_baseline_throughput, root, tuned=True)
    print_result(
        "Loading RecordIO, two workers each",
        f"{throughput:,.0f} images/s (the first pass, on all cores: {scan_throughput:,.0f})",
        f"a Pillow DataLoader: {baseline_throughput:,.0f}",
        throughput / baseline_throughput,
    )
