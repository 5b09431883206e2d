"""Times training, sweeps and search on a CUDA GPU, against `gpu_baselines` and the CPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from benchmarks import gpu_baselines
from benchmarks.baselines import build_vgg16
from benchmarks.harness import (
    make_synthetic_overrides,
    print_result,
    run_isolated,
    time_command,
    time_median,
)
from benchmarks.packed import write_faces
from benchmarks.training import record_hook_times, time_training
from faceprobe import nearest
from faceprobe.models.backbones.vgg import VGG

BACKBONE_OVERRIDE = "backbone=vgg16_imagenet"
GPU_OVERRIDES = "preload=true", "gpu_ranking=true", "trainer.benchmark=true"
EPOCH_COUNT = 6
EPOCH_IDENTITY_COUNT = 400
BATCH_SIZE = 16
IRESNET_DEPTH, IRESNET_CLASS_COUNT, IRESNET_BATCH_SIZE, IRESNET_STEP_COUNT = 50, 93_431, 128, 150
SWEEP_IDENTITY_COUNT = 40
SWEEP_EPOCH_COUNTS = {"abrelu_figure4": 100, "frozen": 12}
SWEEP_SEED_COUNT = 3
SEARCH_SHAPE = 20_000, 4096


def save_untrained_weights(path: Path) -> None:
    """Write random VGG-16 weights to the safetensors file `path`, for `backbone.weights`.

    Speed does not depend on their values, and a GPU node is often offline.
    """
    network = VGG(None).layers
    tensors = build_vgg16().state_dict().values()
    network.load_state_dict(dict(zip(network.state_dict(), tensors, strict=True)), assign=True)
    save_file(network.state_dict(), path)


def _list_vgg_overrides(weights_path: Path, identity_count: int) -> list[str]:
    dataset = make_synthetic_overrides(identity_count, gpu_baselines.IMAGES_PER_IDENTITY)
    weights = f"backbone.weights={weights_path}"
    return [
        *dataset,
        *GPU_OVERRIDES,
        BACKBONE_OVERRIDE,
        weights,
        f"batch_size={BATCH_SIZE}",
        "optimizer.lr=1e-6",
    ]


def compare_epoch(weights_path: Path) -> None:
    """Print the time of a VGG-16 epoch with AB-ReLU and its validation, eager and compiled."""
    overrides = _list_vgg_overrides(weights_path, EPOCH_IDENTITY_COUNT)
    image_count = EPOCH_IDENTITY_COUNT * gpu_baselines.IMAGES_PER_IDENTITY // 2
    for is_compiled in (True, False):
        settings = *overrides, f"trainer.max_epochs={EPOCH_COUNT}", f"compile={is_compiled}"
        seconds, _ = run_isolated(time_training, "epoch", *settings, tuned=True)
        arguments = str(weights_path), "ab_relu", EPOCH_IDENTITY_COUNT, BATCH_SIZE, False
        baseline = run_isolated(gpu_baselines.time_vgg_epoch, *arguments, is_compiled)
        print_result(
            f"VGG-16 epoch of {image_count:,} + {image_count:,} images, compile={is_compiled}",
            f"{seconds:.2f} s",
            f"a tuned loop, {'compiled' if is_compiled else 'eager'}: {baseline:.2f} s",
            baseline / seconds,
        )


def _time_iresnet_step(directory: Path) -> float:
    overrides = [
        *("experiment=insightface", "activation=native", f"backbone.depth={IRESNET_DEPTH}"),
        *(f"dataset.root={directory}", f"output_dir={directory}", "checkpoints.keep=false"),
        *(f"batch_size={IRESNET_BATCH_SIZE}", f"trainer.max_steps={IRESNET_STEP_COUNT}"),
        *(
            "compile=true",
            "trainer.benchmark=true",
            "optimizer.lr=1e-6",
            "trainer.limit_val_batches=1",
        ),
    ]
    # Every tenth step is logged, and so waits for the device.
    stride = min(10, IRESNET_STEP_COUNT // 3)
    times = record_hook_times("training_step", overrides)[stride::stride]
    return statistics.median(end - start for start, end in pairwise(times)) / stride


def _time_arcface_step(*arguments: int) -> float:
    repeat_count = IRESNET_STEP_COUNT // 3
    step = gpu_baselines.build_arcface_step(*arguments)
    return time_median(step, repeat_count, warmup_count=repeat_count // 5)


def compare_iresnet(directory: Path) -> None:
    """Print the throughput of InsightFace's recipe, from a RecordIO file in `directory`."""
    record_count = 2 * IRESNET_STEP_COUNT * IRESNET_BATCH_SIZE
    write_faces(directory, record_count, IRESNET_CLASS_COUNT, 112)
    seconds = run_isolated(_time_iresnet_step, directory, tuned=True)
    baseline = run_isolated(
        _time_arcface_step, IRESNET_DEPTH, IRESNET_CLASS_COUNT, IRESNET_BATCH_SIZE
    )
    print_result(
        f"IResNet-{IRESNET_DEPTH} from RecordIO, {IRESNET_CLASS_COUNT:,} identities",
        f"{IRESNET_BATCH_SIZE / seconds:,.0f} images/s",
        f"an eager float16 loop: {IRESNET_BATCH_SIZE / baseline:,.0f}",
        baseline / seconds,
    )


def time_baseline_script(*arguments: str) -> float:
    """Return the wall time of `python -m benchmarks.gpu_baselines *arguments`."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", gpu_baselines.__name__, *arguments]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start_time


def compare_sweep(weights_path: Path, name: str) -> None:
    """Print the wall time of the six-job sweep `name`, start-up and compilation included.

    The script runs one seed of each activation, and is charged that time for every seed. On a full
    network it is timed both eager and compiled, and its later seeds get the compiler's warm cache.
    """
    epoch_count, is_frozen = SWEEP_EPOCH_COUNTS[name], name == "frozen"
    overrides = [
        *_list_vgg_overrides(weights_path, SWEEP_IDENTITY_COUNT),
        *("experiment=abrelu_figure4", "compile=auto", f"seed=range({SWEEP_SEED_COUNT})"),
        *(f"trainer.max_epochs={epoch_count}", *["backbone.freeze_until=pool5"] * is_frozen),
    ]
    with tempfile.TemporaryDirectory() as directory:
        with patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=f"{directory}/faceprobe"):
            seconds = time_command("train", *overrides, f"cache_dir={directory}")
        totals = {}
        for mode in ("frozen",) if is_frozen else ("eager", "compile"):
            totals[mode] = 0.0
            for activation in ("relu", "ab_relu"):
                run = partial(time_baseline_script, str(weights_path), activation, str(epoch_count))
                with patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=f"{directory}/script"):
                    first = run(mode)
                    later = run(mode) if mode == "compile" else first
                totals[mode] += first + (SWEEP_SEED_COUNT - 1) * later
    print_result(
        f"A sweep of {2 * SWEEP_SEED_COUNT} jobs, {name}, {epoch_count} epochs each",
        f"{seconds:.0f} s",
        "a tuned script for each job: " + ", ".join(f"{k} {v:.0f} s" for k, v in totals.items()),
        min(totals.values()) / seconds,
    )


def compare_search() -> None:
    """Print the rate of a top-10 chi-square search on the GPU and on the CPU's cores."""
    vectors, device = torch.rand(SEARCH_SHAPE).numpy(), torch.device(gpu_baselines.DEVICE)
    search = partial(nearest, gallery=vectors, k=10, distance="chi_square")
    query_counts = len(vectors), len(vectors) // 10
    searches = partial(search, device=device), search
    gpu_rate, cpu_rate = (
        count * vectors.size / 1e9 / time_median(partial(function, vectors[:count].copy()), 1)
        for count, function in zip(query_counts, searches, strict=True)
    )
    print_result(
        f"Top 10 by chi-square in {len(vectors):,} x {vectors.shape[1]:,}",
        f"{gpu_rate:,.0f} billion terms/s",
        f"faceprobe on {torch.get_num_threads()} CPU threads: {cpu_rate:,.0f}",
        gpu_rate / cpu_rate,
    )


def main() -> None:
    """Print every comparison."""
    if gpu_baselines.DEVICE == "cuda" and not torch.cuda.is_available():
        print_result("Skipped: no CUDA GPU", "")
        return
    with tempfile.TemporaryDirectory() as directory:
        save_untrained_weights(weights_path := Path(directory, "vgg16.safetensors"))
        compare_epoch(weights_path)
        compare_iresnet(Path(directory, "packed"))
        for name in SWEEP_EPOCH_COUNTS:
            compare_sweep(weights_path, name)
    compare_search()
