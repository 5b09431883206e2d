"""Exports a model to ONNX as one graph from uint8 face crops to final feature vectors."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from faceprobe.errors import import_extra, require
from faceprobe.inference.descriptors import Descriptor
from faceprobe.inference.embedder import build_inference_network
from faceprobe.inference.network import DescriptorNetwork
from faceprobe.models.backbones.onnx import FORMAT_VERSION, METADATA_KEY, compute_model_checksum
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.atomic import write_atomically


class _SingleOutputNetwork(nn.Module):
    def __init__(self, network: DescriptorNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        if self.network.backbone.accepts_single_image:
            return self.network(images)[0]
        # The graph cannot branch on the batch size, so every batch gets one more image.
        return self.network(torch.cat([images, images[:1]]))[0][:-1]


def export_onnx(
    model: ModelSpec, descriptor: Descriptor, metadata: dict[str, Any], path: Path
) -> int:
    """Write `model` to `path` as an ONNX graph, and return its input side length `size` in pixels.

    The graph's input `images` is (B, size, size, 3) uint8 RGB, and its output `descriptor` is (B,
    D) float32.

    Args:
        model: The model to export.
        descriptor: The backbone layer and the post-processing that produce the graph's output.
        metadata: JSON-serializable data to store in the file, such as the crop and illumination
            settings that must be applied before the graph.
        path: The file to write.
    """
    import_extra("onnxscript", "onnx")
    require(
        model.backbone.name != "onnx",
        "Cannot export backbone=onnx, because it is already an ONNX file. Use that file directly.",
    )
    size = model.backbone.meta_backbone.size
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _SingleOutputNetwork(build_inference_network(model, [descriptor])).eval(),
            (example,),
            input_names=["images"],
            output_names=["descriptor"],
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # It holds stack traces with this machine's paths.
    metadata = metadata | {"distance": descriptor.distance, "format_version": FORMAT_VERSION}
    proto = program.model_proto
    proto.producer_name = METADATA_KEY
    metadata["checksum"] = compute_model_checksum(proto, metadata)
    proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(metadata))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(proto.SerializeToString())
    return size
