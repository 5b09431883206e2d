"""Times the forward pass of VGG-16 (to layer 35) and of MobileFaceNet, against ONNX Runtime."""

from unittest.mock import patch

from benchmarks.harness import print_result, run_isolated, time_median
from faceprobe.storage.directories import get_default_directory

IMAGE_COUNT = 64
BASELINE_BATCH_SIZES = (2, 8, 32)
BACKBONE_LABELS = {"vgg16_imagenet": "VGG-16", "mobilefacenet": "MobileFaceNet"}
REPEAT_COUNTS = {"mobilefacenet": 15}  # Its passes are short. The default is 3.


def measure_onnx_runtime_throughput(backbone: str) -> float:
    """Return ONNX Runtime's images per second on `backbone`, at its best batch size."""
    import torch

    from benchmarks.baselines import build_vgg16, create_onnx_session, make_vgg_inputs
    from faceprobe.models.backbones.mobilefacenet import MobileFaceNet

    if backbone == "mobilefacenet":
        weights = MobileFaceNet.fetch_default_weights(get_default_directory("models"))
        network, images = MobileFaceNet(weights).layers[1:], torch.randn(IMAGE_COUNT, 3, 112, 112)
    else:
        network, images = build_vgg16(), make_vgg_inputs(IMAGE_COUNT // 2)
    session = create_onnx_session(network, images.shape[-1])

    def time_batches(batch_size: int) -> float:
        batches = [batch.numpy() for batch in images.split(batch_size)]
        repeat_count = REPEAT_COUNTS.get(backbone, 3)
        return time_median(lambda: [session.run(None, {"x": x}) for x in batches], repeat_count)

    return len(images) / min(map(time_batches, BASELINE_BATCH_SIZES))


def _measure_throughput(backbone: str, precision: str) -> float:
    """Return faceprobe's images per second."""
    import numpy as np

    import faceprobe

    overrides = "mirror=false", f"precision={precision}", "device=cpu"
    embedder = faceprobe.load(backbone, overrides).embedder
    shape = IMAGE_COUNT, embedder.input_size, embedder.input_size, 3
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return IMAGE_COUNT / time_median(lambda: embedder(images), REPEAT_COUNTS.get(backbone, 3))


def _measure_unfused_throughput() -> float:
    """Return MobileFaceNet's images per second without PyTorch's private oneDNN operators."""
    with patch("faceprobe.models.backbones.mobilefacenet.can_fuse_activation", lambda _: False):
        return _measure_throughput("mobilefacenet", "float32")


def main() -> None:
    """Print each backbone's throughput in float32, and in bfloat16 if the CPU supports it."""
    import torch

    for backbone, label in BACKBONE_LABELS.items():
        throughput = run_isolated(_measure_throughput, backbone, "float32", tuned=True)
        baseline_throughput = run_isolated(measure_onnx_runtime_throughput, backbone, tuned=True)
        print_result(
            f"{label} features, float32",
            f"{throughput:.1f} images/s",
            f"ONNX Runtime: {baseline_throughput:.1f}",
            throughput / baseline_throughput,
        )
        if backbone == "mobilefacenet":
            unfused_throughput = run_isolated(_measure_unfused_throughput, tuned=True)
            print_result(
                f"{label} features, float32",
                f"{throughput:.1f} images/s",
                f"PyTorch's public operators: {unfused_throughput:.1f}",
                throughput / unfused_throughput,
            )
        if torch.cpu.get_capabilities().get("avx512_bf16"):
            throughput = run_isolated(_measure_throughput, backbone, "bfloat16", tuned=True)
            print_result(f"{label} features, bfloat16", f"{throughput:.1f} images/s")
