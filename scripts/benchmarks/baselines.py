"""Baselines that several parts use: VGG-16 and AB-ReLU in stock PyTorch, and common libraries."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (width, convolution count)
VGG_HIDDEN_SIZE = 4096
VGG_INPUT_SIZE = 224


class ReferenceABReLU(nn.Module):
    """AB-ReLU with alpha 0.1, written directly from its formula."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x - 0.1 * x.mean(dim=tuple(range(1, x.ndim)), keepdim=True))


def build_vgg16(make_activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    """Build a randomly initialized VGG-16 up to fc7, with activations from `make_activation`."""
    layers: list[nn.Module] = []
    channel_count = 3
    for width, convolution_count in VGG_STAGES:
        for _ in range(convolution_count):
            layers += [nn.Conv2d(channel_count, width, 3, padding=1), make_activation()]
            channel_count = width
        layers.append(nn.MaxPool2d(2))
    layers.append(nn.Flatten())
    for in_features in (channel_count * (VGG_INPUT_SIZE // 32) ** 2, VGG_HIDDEN_SIZE):
        layers += [nn.Linear(in_features, VGG_HIDDEN_SIZE), make_activation(), nn.Dropout()]
    # With the default initialization, activations decay to denormal numbers, which are slow.
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers)


def build_classifier(
    class_count: int, make_activation: Callable[[], nn.Module] = ReferenceABReLU
) -> nn.Sequential:
    """Build `build_vgg16(make_activation)` followed by a linear layer of `class_count` outputs."""
    return nn.Sequential(build_vgg16(make_activation), nn.Linear(VGG_HIDDEN_SIZE, class_count))


def build_optimizer(network: nn.Module) -> torch.optim.SGD:
    """Build a fused SGD optimizer with momentum for the parameters of `network`."""
    return torch.optim.SGD(network.parameters(), 1e-6, 0.95, weight_decay=1e-4, fused=True)


def make_vgg_inputs(image_count: int, device: str = "cpu") -> Tensor:
    """Return a random (`image_count`, 3, 224, 224) float32 batch on `device`."""
    return torch.randn(image_count, 3, VGG_INPUT_SIZE, VGG_INPUT_SIZE, device=device)


def create_onnx_session(network: nn.Module, input_size: int, thread_count: int = 0) -> Any:
    """Export a network and return an ONNX Runtime session for it, whose input is named `x`.

    Args:
        network: Takes (B, 3, input_size, input_size) float32 batches.
        input_size: The side length of an input image, in pixels.
        thread_count: The number of intra-op threads; 0 selects ONNX Runtime's default.
    """
    import onnxruntime

    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (torch.randn(2, 3, input_size, input_size),),
            buffer,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
            dynamo=False,
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    return onnxruntime.InferenceSession(buffer.getvalue(), options)


def create_two_worker_loader(dataset: Any, **options: Any) -> DataLoader:
    """Return a DataLoader of `dataset` with two persistent workers and the further `options`."""
    return DataLoader(
        dataset, num_workers=2, persistent_workers=True, multiprocessing_context="fork", **options
    )
