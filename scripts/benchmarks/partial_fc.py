"""Times an ArcFace head's step with SGDM: Partial FC, the full head, and a dense update."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import get_peak_rss_gb, print_result, run_isolated, time_median

IDENTITY_COUNTS = (100_000, 1_000_000)
FEATURE_COUNT, BATCH_SIZE, SAMPLE_RATE = 512, 128, 0.1

type Step = Callable[[Tensor, Tensor], None]  # Takes embeddings and labels.


def _build_optimizer(parameter: nn.Parameter) -> torch.optim.SGD:
    return torch.optim.SGD([parameter], lr=0.1, momentum=0.9, weight_decay=5e-4, fused=True)


def _build_faceprobe_step(identity_count: int, sample_rate: float | None) -> Step:
    from faceprobe.models.heads.margin import ArcFaceHead
    from faceprobe.training.sampled_updates import SampledUpdates

    head = ArcFaceHead(FEATURE_COUNT, identity_count)
    if sample_rate:
        head.sample_rate = sample_rate
        head.shard_centers(torch.device("cpu"))
    optimizer, updates = _build_optimizer(head.centres), SampledUpdates(head)

    def run_step(embeddings: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        head.training_loss(embeddings, labels).backward()
        if sample_rate:
            updates.collect_gradients()
            updates.load_rows(optimizer)
        optimizer.step()
        if sample_rate:
            updates.store_rows(optimizer)

    return run_step


def _build_dense_step(identity_count: int, sample_rate: float) -> Step:
    """Return a step that samples centers by indexing one parameter, and updates all of it."""
    centers = nn.Parameter(torch.empty(identity_count, FEATURE_COUNT).normal_(std=0.01))
    optimizer = _build_optimizer(centers)

    def run_step(embeddings: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        priorities = torch.rand(identity_count).index_fill_(0, labels, 2)
        indices = priorities.topk(int(sample_rate * identity_count)).indices.sort().values
        targets, rows = torch.searchsorted(indices, labels), torch.arange(len(labels))
        cosines = F.linear(F.normalize(embeddings), F.normalize(centers[indices])).clamp(-1, 1)
        with torch.no_grad():
            cosines[rows, targets] = (cosines[rows, targets].acos() + 0.5).cos()
        F.cross_entropy(64 * cosines, targets).backward()
        optimizer.step()

    return run_step


def _measure_step(
    build_step: Callable[..., Step], identity_count: int, sample_rate: float | None
) -> tuple[float, float]:
    """Return the seconds of a step, and the process's peak memory in GB."""
    step = build_step(identity_count, sample_rate)
    embeddings = torch.randn(BATCH_SIZE, FEATURE_COUNT, requires_grad=True)
    seconds = time_median(
        lambda: step(embeddings, torch.randint(identity_count, (BATCH_SIZE,))), 5, 2
    )
    return seconds, get_peak_rss_gb()


def main() -> None:
    """Print the time and the memory of each variant, for each of `IDENTITY_COUNTS`."""
    baselines = {
        "full head": (_build_faceprobe_step, None),
        "dense update": (_build_dense_step, SAMPLE_RATE),
    }
    for count in IDENTITY_COUNTS:
        seconds, peak_gb = run_isolated(
            _measure_step, _build_faceprobe_step, count, SAMPLE_RATE, tuned=True
        )
        for name, (build_step, rate) in baselines.items():
            baseline_seconds, baseline_gb = run_isolated(
                _measure_step, build_step, count, rate, tuned=True
            )
            print_result(
                f"A head's step at rate {SAMPLE_RATE}, {count:,} identities",
                f"{seconds:.3f} s, {peak_gb:.1f} GB",
                f"{name}: {baseline_seconds:.3f} s, {baseline_gb:.1f} GB",
                baseline_seconds / seconds,
            )
