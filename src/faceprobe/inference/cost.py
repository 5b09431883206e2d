"""Measures what a model costs to run: its parameters, its FLOPs and its latency."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from faceprobe.inference.onnx_cost import count_onnx_flops, count_onnx_parameters
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.onnx import OnnxBackbone
from faceprobe.models.hardware import disable_tf32
from faceprobe.models.specs import ModelSpec
from faceprobe.models.winograd.convolution import WinogradConv2d, use_winograd
from faceprobe.storage.cache import Cache

_MIN_TIMED_SECONDS = 0.2
_MIN_TIMED_PASS_COUNT = 3


@dataclass(frozen=True)
class ModelCost:
    """The cost of one forward pass of one image to the embedding, without the flipped image.

    Attributes:
        parameter_count: The number of parameters, frozen or not, without the training head's.
        flop_count: The floating-point operations of the convolutions and matrix products. A
            multiply-add counts as two. None for an ONNX file that cannot be counted.
        latency_ms: The median time of the pass in float32, in milliseconds.
        hardware: The processor that was timed, as `describe_hardware` names it.
    """

    parameter_count: int
    flop_count: int | None
    latency_ms: float
    hardware: str


def measure_cost(model: ModelSpec, device: torch.device, cache: Cache | None = None) -> ModelCost:
    """Build `model`, count its parameters and FLOPs, and time it on `device`.

    An ONNX file is timed on the CPU, where faceprobe always runs it. Its whole graph counts, even
    if that includes the flipped image.

    Args:
        model: The model to measure.
        device: The processor to time.
        cache: Stores the two counts, because PyTorch's FLOP counter takes a second to import. The
            latency is always measured.
    """
    backbone = model.build()
    key = Cache.make_key(model.fingerprint, "cost counts", torch.__version__)
    if not (counts := cache and cache.read_json(key)):
        counts = _count_parameters_and_flops(backbone)
        if cache:
            cache.write_json(key, counts)
    parameter_count, flop_count = counts
    if isinstance(backbone, OnnxBackbone):
        device = torch.device("cpu")
    if backbone.list_stages()[-1] in backbone.layer_names:  # Folding merges a layer's modules.
        backbone.fold_batch_norms()
    latency_ms = _measure_latency_ms(backbone.to(device))
    return ModelCost(parameter_count, flop_count, latency_ms, describe_hardware(device))


def _count_parameters_and_flops(backbone: Backbone) -> tuple[int, int | None]:
    if isinstance(backbone, OnnxBackbone):
        return count_onnx_parameters(backbone), count_onnx_flops(backbone)
    return count_parameters(backbone), count_flops(backbone)


def describe_hardware(device: torch.device) -> str:
    """Return the product name of the GPU `device`, or the CPU's name and the thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, thread_count = torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads()
    return f"{name}, {thread_count} thread{'s' * (thread_count != 1)}"


def count_parameters(backbone: Backbone) -> int:
    """Return the number of parameters that the embedding depends on, and unfreeze all of them."""
    backbone.requires_grad_(True).freeze_unused_parameters()
    return sum(parameter.numel() for parameter in backbone.parameters() if parameter.requires_grad)


def count_flops(backbone: Backbone) -> int:
    """Return the FLOPs of one image's embedding. The batch norms must not be folded yet.

    PyTorch's counter does not see inside Winograd convolutions or fused attention kernels, so the
    pass runs without them. It has gradients enabled, which turns off `nn.MultiheadAttention`'s.
    """
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton.

    for module in backbone.modules():
        if isinstance(module, WinogradConv2d):
            module.__class__ = nn.Conv2d  # type: ignore[assignment]
    image_count = 1 if backbone.accepts_single_image else 2
    backbone.requires_grad_(True)
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        backbone(backbone.make_dummy_images(image_count))
    use_winograd(backbone)
    return counter.get_total_flops() // image_count


@torch.no_grad()
def _measure_latency_ms(backbone: Backbone) -> float:
    image = backbone.make_dummy_images(1)

    def time_pass() -> float:
        start = perf_counter()
        backbone(image).cpu()  # The copy waits for a GPU.
        return perf_counter() - start

    durations: list[float] = []
    with disable_tf32():
        time_pass()  # The first pass compiles kernels and packs weights.
        while len(durations) < _MIN_TIMED_PASS_COUNT or sum(durations) < _MIN_TIMED_SECONDS:
            durations.append(time_pass())
    return 1000 * median(durations)
