"""Times what `faceprobe train` adds to a step and an epoch, with a network that costs nothing."""

import logging
import statistics
import tempfile
import time
import warnings
from itertools import pairwise
from typing import Any

from benchmarks.feeding import TRIVIAL_NETWORK_OVERRIDES
from benchmarks.harness import make_synthetic_overrides, print_result, run_isolated
from benchmarks.training import time_training

IDENTITY_COUNT = 40
BATCH_SIZE = 16
TRAIN_IMAGES_PER_IDENTITY = 50
EPOCH_COUNT = 40
ROUND_COUNT = 5


def _time_bare_lightning_step() -> float:
    """Time the same network in a minimal LightningModule, on batches that are ready in memory."""
    import pytorch_lightning as pl
    import torch

    start_times = []

    class BareModule(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.pool, self.head = torch.nn.MaxPool2d(1, 28), torch.nn.Linear(48, IDENTITY_COUNT)

        def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
            start_times.append(time.perf_counter())
            images = images_by_index.index_select(0, batch).float().sub_(127.5).div_(127.5)
            images = images.permute(0, 3, 1, 2)
            logits = self.head(self.pool(images).flatten(1))
            return torch.nn.functional.cross_entropy(logits, labels[batch])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 1e-6, 0.95, weight_decay=1e-4, fused=True)

    image_count = IDENTITY_COUNT * TRAIN_IMAGES_PER_IDENTITY
    images_by_index = torch.randint(256, (image_count, 112, 112, 3), dtype=torch.uint8)
    labels = torch.randint(IDENTITY_COUNT, (image_count,))
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        trainer = pl.Trainer(
            **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
            enable_model_summary=False,
            accelerator="cpu",
            max_epochs=EPOCH_COUNT // 4 or 1,
            default_root_dir=directory,
        )
        batches = torch.randperm(image_count).split(BATCH_SIZE)
        trainer.fit(BareModule(), torch.utils.data.DataLoader(batches, batch_size=None))
    return statistics.median(end - start for start, end in pairwise(start_times))


def _time_faceprobe(unit: str, images_per_identity: int, *overrides: str) -> float:
    dataset = make_synthetic_overrides(IDENTITY_COUNT, images_per_identity)
    common = *TRIVIAL_NETWORK_OVERRIDES, f"batch_size={BATCH_SIZE}"
    return run_isolated(time_training, unit, *dataset, *common, *overrides, tuned=True)[0]


def main() -> None:
    """Print the step's time against bare Lightning's, and that of an epoch of AT&T's size."""
    count = TRAIN_IMAGES_PER_IDENTITY
    overrides = f"split.train={count}", f"trainer.max_epochs={EPOCH_COUNT // 4 or 1}"
    rounds = [
        (
            _time_faceprobe("step", count + 2, *overrides),
            run_isolated(_time_bare_lightning_step, tuned=True),
            _time_faceprobe("epoch", 10, f"trainer.max_epochs={EPOCH_COUNT}"),
        )
        for _ in range(ROUND_COUNT)
    ]
    step, bare_step, epoch = (1000 * statistics.median(item) for item in zip(*rounds, strict=True))
    print_result(
        f"A trivial network's step, batches of {BATCH_SIZE}",
        f"{step:.2f} ms",
        f"bare Lightning, with no logger or callback: {bare_step:.2f} ms",
        bare_step / step,
    )
    image_count = 5 * IDENTITY_COUNT
    print_result(f"Its epoch of {image_count} + {image_count} images", f"{epoch:.1f} ms")
