"""Runs a model on the CPU or GPU to convert batches of face crops to NumPy feature vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from faceprobe.errors import require_choice
from faceprobe.inference.descriptors import Descriptor
from faceprobe.inference.network import DescriptorNetwork
from faceprobe.models.hardware import choose_device, disable_tf32
from faceprobe.models.initial_weights import use_seed
from faceprobe.models.probes import probe_inference
from faceprobe.models.specs import ModelSpec


@dataclass(frozen=True)
class InferenceConfig:
    """The floating-point precision (`float32` or `bfloat16`) and the device for inference."""

    precision: str = "float32"
    device: str = "auto"

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, ("float32", "bfloat16"))


class Embedder:
    """A callable that computes feature vectors for (B, size, size, 3) uint8 RGB face crops.

    It returns one (B, D) float32 array for each of `descriptors`.

    Args:
        model: The specification of the backbone and its weights.
        descriptors: The feature vectors to compute, each defined by a backbone layer and its
            post-processing.
        config: The floating-point precision and the device.
    """

    def __init__(
        self, model: ModelSpec, descriptors: Sequence[Descriptor], config: InferenceConfig
    ) -> None:
        self.input_size = model.backbone.meta_backbone.size
        self.device = choose_device(config.device)
        self.network = build_inference_network(model, descriptors).to(self.device)
        self.uses_bfloat16 = config.precision == "bfloat16"

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16),
            disable_tf32(),
        ):
            features = self.network(torch.from_numpy(images).to(self.device))
        return [vectors.cpu().numpy() for vectors in features]


def build_inference_network(
    model: ModelSpec, descriptors: Sequence[Descriptor]
) -> DescriptorNetwork:
    """Build an eval-mode network that maps images to one feature tensor per item of `descriptors`.

    If the backbone supports it, batch normalization is folded into its convolutions, unless a
    descriptor needs the output of a module nested inside a top-level layer.
    """
    backbone = model.build()
    with use_seed(model.backbone.seed or 0):
        network = DescriptorNetwork(backbone, descriptors).eval()
    specs = [spec for descriptor in descriptors for spec in descriptor.activations.values()]
    # `build` has probed the embedding, but not a descriptor's own layer or activations.
    is_embedding = not (specs or any(descriptor.layer for descriptor in descriptors))
    if not is_embedding and model.needs_probe(backbone, specs):
        activations = [item for plan in network.plans for item in plan.activations.items()]
        probe_inference(backbone, network, activations)
    # Folding merges the modules inside a layer, so no descriptor may need the output of one.
    output_names = (backbone.list_stages(descriptor.layer)[-1] for descriptor in descriptors)
    if all(name in backbone.layer_names for name in output_names):
        backbone.fold_batch_norms()
    return network
