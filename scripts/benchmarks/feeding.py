"""Times `faceprobe train` with a trivial network, so that loading is the bottleneck as on a GPU."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import make_synthetic_overrides, print_result, run_isolated, time_median
from benchmarks.training import time_training
from faceprobe.data.sources.synthetic import render_face

IDENTITY_COUNT = 50
TRAIN_IMAGES_PER_IDENTITY = 100
VALIDATION_IMAGES_PER_IDENTITY = 2
BATCH_SIZES = (128, 16)
EPOCH_COUNT = 8
WORKER_COUNT = 8
SMALL_SET_IDENTITY_COUNT = 40
# This backbone selects 16 pixels, so only the head has parameters.
TRIVIAL_NETWORK_OVERRIDES = (
    "backbone._target_=torch.nn.MaxPool2d",
    "backbone.kernel_size=1",
    "backbone.stride=28",
    "backbone.preprocessing.size=112",
    "activation=native",
    "trainer.accelerator=cpu",
    "trainer.precision=32-true",
)


class _PillowDataset:
    """Decodes image files with Pillow and flips every second one."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        pixels = np.asarray(Image.open(self.paths[index]).convert("RGB"))
        return (pixels[:, ::-1] if index % 2 else pixels).copy(), index


def _measure_baseline_throughput(directory: Path, batch_size: int) -> float:
    """Return the images per second of a DataLoader that yields uint8 batches, with no training."""
    from benchmarks.baselines import create_two_worker_loader

    dataset = _PillowDataset(sorted(directory.glob("*/*.jpg")))
    loader = create_two_worker_loader(dataset, batch_size=batch_size, shuffle=True)
    return len(dataset) / time_median(lambda: sum(1 for _ in loader))


def _write_faces(directory: Path) -> None:
    for identity in range(IDENTITY_COUNT):
        (directory / f"p{identity}").mkdir()
        for index in range(TRAIN_IMAGES_PER_IDENTITY + VALIDATION_IMAGES_PER_IDENTITY):
            face = Image.fromarray(render_face(0, identity, index))
            face.save(directory / f"p{identity}/{index}.jpg", quality=90)


def _time_epoch(*overrides: str) -> float:
    overrides = *TRIVIAL_NETWORK_OVERRIDES, f"trainer.max_epochs={EPOCH_COUNT}", *overrides
    return run_isolated(time_training, "epoch", *overrides, tuned=True)[0]


def _compare_with_data_loader(directory: Path, batch_size: int) -> None:
    seconds = _time_epoch(
        *("dataset=folder", f"dataset.root={directory}", "crop=none", "augment=flip"),
        *(f"split.train={TRAIN_IMAGES_PER_IDENTITY}", f"batch_size={batch_size}"),
    )
    throughput = IDENTITY_COUNT * TRAIN_IMAGES_PER_IDENTITY / seconds
    baseline_throughput = run_isolated(
        _measure_baseline_throughput, directory, batch_size, tuned=True
    )
    print_result(
        f"Training a trivial network with flips, batches of {batch_size}",
        f"{throughput:,.0f} images/s",
        f"a two-worker DataLoader that only reads: {baseline_throughput:,.0f}",
        throughput / baseline_throughput,
    )


def _compare_worker_counts(augmentation: str) -> None:
    overrides = *make_synthetic_overrides(SMALL_SET_IDENTITY_COUNT, 10), f"augment={augmentation}"
    baseline_seconds = _time_epoch(*overrides, "workers=0")
    seconds = _time_epoch(*overrides, f"workers={WORKER_COUNT}")
    train_count = 5 * SMALL_SET_IDENTITY_COUNT
    print_result(
        f"Its epoch of {train_count} + {train_count} images with {WORKER_COUNT} workers, "
        f"`augment={augmentation}`",
        f"{seconds:.3f} s",
        f"no workers: {baseline_seconds:.3f} s",
        baseline_seconds / seconds,
    )


def main() -> None:
    """Print the throughput at each of `BATCH_SIZES`, and the cost of workers on a small set."""
    with tempfile.TemporaryDirectory() as directory:
        _write_faces(Path(directory))
        for batch_size in BATCH_SIZES:
            _compare_with_data_loader(Path(directory), batch_size)
    for augmentation in ("flip", "light"):
        _compare_worker_counts(augmentation)
