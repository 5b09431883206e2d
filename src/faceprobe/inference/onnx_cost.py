"""Counts the parameters and the FLOPs of an ONNX model from its graph."""

from math import prod
from typing import Any

import numpy as np

from faceprobe.data.onnx_sessions import open_session
from faceprobe.models.backbones.onnx import OnnxBackbone, get_input_dtype, read_model

_COUNTED_OPERATORS = ("Conv", "Gemm", "MatMul")
# Any other operator with one of these in its name, such as QLinearConv, also has multiply-adds.
_PRODUCT_NAMES = (*_COUNTED_OPERATORS, "Attention", "Einsum", "LSTM", "GRU", "Loop")
_MAX_SERIALIZED_BYTES = 2 * 10**9  # Protobuf's limit is 2 GiB.


def count_onnx_parameters(backbone: OnnxBackbone) -> int:
    """Return the number of weights, without batch norm statistics and int64 constants (shapes)."""
    graph = read_model(backbone.path).graph
    norms = (node for node in graph.node if node.op_type == "BatchNormalization")
    statistics = {name for node in norms for name in node.input[3:]}
    return sum(
        prod(tensor.dims)
        for tensor in graph.initializer
        if tensor.name not in statistics and tensor.data_type != tensor.INT64
    )


def count_onnx_flops(backbone: OnnxBackbone) -> int | None:
    """Return twice the multiply-adds of one image in the convolutions and matrix products.

    Returns None if the graph has a quantized or fused product, or its files exceed 2 GB.
    """
    import onnx

    files = backbone.list_weight_files(backbone.path)
    if sum(file.stat().st_size for file in files) > _MAX_SERIALIZED_BYTES:
        return None
    model = onnx.load(backbone.path)
    nodes = [node for node in model.graph.node if any(n in node.op_type for n in _PRODUCT_NAMES)]
    if any(node.op_type not in _COUNTED_OPERATORS for node in nodes):
        return None
    names = {name for node in nodes for name in (node.input[1], node.output[0])}
    shapes, image_count = _trace_shapes(model, names, backbone.size)
    counts = (
        _count_multiply_adds(node.op_type, shapes[node.input[1]], shapes[node.output[0]])
        for node in nodes
    )
    return 2 * sum(counts) // image_count


def _trace_shapes(model: Any, names: set[str], size: int) -> tuple[dict[str, list[int]], int]:
    """Run `model` on black images, and return the shapes of the tensors `names` and the batch size.

    Static shape inference does not get through the dynamic reshapes of an exported network.
    """
    shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    for name in names - shapes.keys() - {output.name for output in model.graph.output}:
        model.graph.output.add(name=name)
    session = open_session(model.SerializeToString(), 1)
    (spec,) = session.get_inputs()
    defaults = zip(spec.shape, (1, size, size, size), strict=True)
    shape = [length if isinstance(length, int) else default for length, default in defaults]
    arrays = session.run(None, {spec.name: np.zeros(shape, get_input_dtype(spec))})
    outputs = zip(session.get_outputs(), arrays, strict=True)
    return shapes | {output.name: list(array.shape) for output, array in outputs}, shape[0]


def _count_multiply_adds(operator: str, weight_shape: list[int], output_shape: list[int]) -> int:
    if operator == "Conv":
        return prod(output_shape) * prod(weight_shape[1:])
    if operator == "Gemm":
        return output_shape[0] * prod(weight_shape)
    return prod(output_shape) * weight_shape[-2:][0]
