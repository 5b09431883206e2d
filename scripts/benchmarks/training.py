"""Times a VGG-16 step, and an epoch with frozen convolutions, of `faceprobe train` on the CPU."""

import io
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from typing import Any, Literal
from unittest.mock import patch

from benchmarks.harness import (
    get_peak_rss_gb,
    make_synthetic_overrides,
    print_result,
    run_isolated,
    time_median,
)

BACKBONE = "vgg16_imagenet"
IDENTITY_COUNT = 40
BATCH_SIZE = 16
STEP_COUNT = 8
EPOCH_COUNT = 7


def record_hook_times(hook_name: str, overrides: list[str]) -> list[float]:
    """Run `train` in this process, and return the `perf_counter` time of each call of a hook.

    Args:
        hook_name: A method of `FaceModule`.
        overrides: The command's arguments.
    """
    from faceprobe.cli.main import run_command
    from faceprobe.training.module import FaceModule

    hook, call_times = getattr(FaceModule, hook_name), []

    def record_call(*arguments: Any) -> Any:
        call_times.append(time.perf_counter())
        return hook(*arguments)

    with patch.object(FaceModule, hook_name, record_call), redirect_stdout(io.StringIO()):
        if exit_status := run_command("train", overrides):
            sys.exit(exit_status)
    return call_times


def time_training(unit: Literal["step", "epoch"], *overrides: str) -> tuple[float, float]:
    """Run `train` with `overrides`. Return the median seconds of a warm `unit`, and the peak GB."""
    hook_name = "training_step" if unit == "step" else "on_validation_end"
    with tempfile.TemporaryDirectory() as directory:
        defaults = ["optimizer.lr=1e-6", "checkpoints.keep=false"]
        defaults += [f"output_dir={directory}", f"cache_dir={directory}"]
        call_times = record_hook_times(hook_name, [*defaults, *overrides])
    seconds = statistics.median(end - start for start, end in pairwise(call_times[2:]))
    return seconds, get_peak_rss_gb()


def _time_baseline_step() -> float:
    """Time a loop with channels-last tensors, fused SGD and faceprobe's in-place AB-ReLU."""
    import torch

    from benchmarks.baselines import build_classifier, build_optimizer, make_vgg_inputs
    from faceprobe import ABReLU

    network = build_classifier(IDENTITY_COUNT, partial(ABReLU, 0.1, inplace=True))
    network.to(memory_format=torch.channels_last)
    optimizer = build_optimizer(network)
    images = make_vgg_inputs(BATCH_SIZE).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(IDENTITY_COUNT, (BATCH_SIZE,))

    def run_step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()

    return time_median(run_step)


def _time_on_cpu(unit: str, images_per_identity: int, *overrides: str) -> tuple[float, float]:
    dataset = make_synthetic_overrides(IDENTITY_COUNT, images_per_identity)
    common = f"backbone={BACKBONE}", f"batch_size={BATCH_SIZE}", "trainer.accelerator=cpu"
    return run_isolated(time_training, unit, *dataset, *common, *overrides, tuned=True)


def _time_step(precision: str, *overrides: str) -> tuple[float, float]:
    limits = "split.train=5", f"trainer.max_steps={STEP_COUNT}", "trainer.num_sanity_val_steps=0"
    return _time_on_cpu("step", 6, *limits, f"trainer.precision={precision}", *overrides)


def main() -> None:
    """Print the step's throughput by activation and precision, and the frozen epoch's time."""
    import torch

    baseline_seconds = run_isolated(_time_baseline_step, tuned=True)
    seconds, peak_gb = _time_step("32-true")
    print_result(
        "VGG-16 training step with AB-ReLU, float32",
        f"{BATCH_SIZE / seconds:.1f} images/s, {peak_gb:.1f} GB",
        f"channels-last, fused SGD and faceprobe's allocator: {BATCH_SIZE / baseline_seconds:.2f}",
        baseline_seconds / seconds,
    )
    relu_seconds, _ = _time_step("32-true", "activation=relu")
    print_result(
        "AB-ReLU's cost over ReLU",
        f"{seconds / relu_seconds - 1:+.1%}",
        f"ReLU: {BATCH_SIZE / relu_seconds:.1f} images/s",
    )
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        bfloat16_seconds, _ = _time_step("bf16-mixed")
        print_result(
            "The same step in bfloat16",
            f"{BATCH_SIZE / bfloat16_seconds:.1f} images/s",
            "faceprobe in float32",
            seconds / bfloat16_seconds,
        )
    epoch_seconds, _ = _time_on_cpu(
        "epoch", 10, "backbone.freeze_until=pool5", f"trainer.max_epochs={EPOCH_COUNT}"
    )
    train_count = 5 * IDENTITY_COUNT
    print_result(
        f"Epoch of {train_count} + {train_count} images, frozen to pool5", f"{epoch_seconds:.2f} s"
    )
