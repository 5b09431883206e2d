"""Hand-written GPU training loops. As a script, it runs one VGG-16 job, for timing a sweep.

Usage: python -m benchmarks.gpu_baselines WEIGHTS ACTIVATION EPOCH_COUNT eager|compile|frozen
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import baselines
from benchmarks.baselines import ReferenceABReLU, build_optimizer, build_vgg16

DEVICE = "cuda"
IMAGES_PER_IDENTITY = 10
_CLASSIFIER_LAYER_COUNT = 6  # fc6 and fc7, each with its activation and its dropout.


def compute_mean_average_precision(features: Tensor, labels: Tensor) -> float:
    """Return the leave-one-out mAP of the (N, D) `features` under the cosine distance."""
    unit = F.normalize(features.float())
    order = (unit @ unit.T).fill_diagonal_(-2).argsort(1, descending=True)[:, :-1]
    is_hit = labels[order] == labels[:, None]
    precisions = is_hit.cumsum(1) / torch.arange(1, len(labels), device=labels.device)
    return float(((precisions * is_hit).sum(1) / is_hit.sum(1)).mean())


def iter_vgg_epochs(
    weights_path: str,
    activation: str,
    identity_count: int,
    batch_size: int,
    is_frozen: bool,
    is_compiled: bool,
) -> Iterator[tuple[float, float]]:
    """Fine-tune VGG-16 in bfloat16, and yield the validation error and mAP of each epoch.

    The loop has channels-last tensors, fused SGD, cuDNN's autotuning and its images on the device.

    Args:
        weights_path: The safetensors file of the pretrained weights.
        activation: `relu` or `ab_relu`, for the layers that train.
        identity_count: The number of classes. Half of their images train and half validate.
        batch_size: The size of a training batch.
        is_frozen: Whether to run the convolutions only once for each image.
        is_compiled: Whether to use `torch.compile`, for training and for validation.
    """
    torch.backends.cudnn.benchmark = True
    make_activation = ReferenceABReLU if activation == "ab_relu" else nn.ReLU
    with torch.device("meta"):
        network: Any = build_vgg16(make_activation)
    weights = load_file(weights_path, device=DEVICE)
    names = sorted(weights, key=lambda name: (name.rpartition(".")[0], name.endswith("bias")))
    state = dict(zip(network.state_dict(), map(weights.get, names), strict=True))
    network.load_state_dict(state, assign=True)
    network.to(memory_format=torch.channels_last)
    image_count = identity_count * IMAGES_PER_IDENTITY // 2
    inputs = baselines.make_vgg_inputs(2 * image_count, DEVICE)
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    labels = torch.arange(image_count, device=DEVICE) % identity_count
    autocast = torch.autocast(DEVICE, torch.bfloat16)
    if is_frozen:
        trunk, network = network[:-_CLASSIFIER_LAYER_COUNT], network[-_CLASSIFIER_LAYER_COUNT:]
        with torch.no_grad(), autocast:
            inputs = torch.cat([trunk(batch) for batch in inputs.split(64)])
    head = nn.Linear(baselines.VGG_HIDDEN_SIZE, identity_count, device=DEVICE)
    optimizer = build_optimizer(nn.ModuleList([network, head]))
    network = torch.compile(network, disable=not is_compiled)
    while True:
        network.train()
        for indices in torch.randperm(image_count, device=DEVICE).split(batch_size):
            with autocast:
                loss = F.cross_entropy(head(network(inputs[indices])), labels[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        network.eval()
        with torch.no_grad(), autocast:
            batches = inputs[image_count:].split(max(64, batch_size))
            features = torch.cat([network(batch) for batch in batches])
            error = float((head(features).argmax(1) != labels).float().mean())
        yield error, compute_mean_average_precision(features, labels)


def time_vgg_epoch(*arguments: Any) -> float:
    """Return the median seconds of a warm epoch of `iter_vgg_epochs(*arguments)`."""
    end_times = [time.perf_counter() for _ in islice(iter_vgg_epochs(*arguments), 5)]
    return statistics.median(end - start for start, end in pairwise(end_times[1:]))


def build_arcface_step(depth: int, class_count: int, batch_size: int) -> Callable[[], None]:
    """Return a step of IResNet as arcface_torch takes it: eager, float16, NCHW, clipped at 5.

    Its batch is on the device already, so it is charged nothing for loading.
    """
    from faceprobe.models.backbones.iresnet import IResNet

    torch.backends.cudnn.benchmark = True
    network = IResNet(None, depth).layers[1:].to(DEVICE).train()
    centers = nn.Parameter(0.01 * torch.randn(class_count, 512, device=DEVICE))
    optimizer = torch.optim.SGD([*network.parameters(), centers], 1e-6, 0.9, weight_decay=5e-4)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=128)
    images = torch.randn(batch_size, 3, 112, 112, device=DEVICE)
    labels = torch.randint(class_count, (batch_size, 1), device=DEVICE)

    def run_step() -> None:
        with torch.autocast(DEVICE, torch.float16):
            cosines = F.linear(F.normalize(network(images)), F.normalize(centers)).float()
        targets = (cosines.gather(1, labels).clamp(-1 + 1e-6, 1 - 1e-6).acos() + 0.5).cos()
        loss = F.cross_entropy(64 * cosines.scatter(1, labels, targets), labels[:, 0])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(network.parameters(), 5)
        scaler.step(optimizer)  # This waits for the device, to see whether a gradient overflowed.
        scaler.update()

    return run_step


def run_job(weights_path: str, activation: str, epoch_count: str, mode: str) -> None:
    """Train on a set of AT&T's size, and print the last scores. The arguments are the script's."""
    epochs = iter_vgg_epochs(weights_path, activation, 40, 16, mode == "frozen", mode == "compile")
    print(list(islice(epochs, int(epoch_count)))[-1])


if __name__ == "__main__":
    run_job(*sys.argv[1:])
