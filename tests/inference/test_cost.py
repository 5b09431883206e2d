import time
from dataclasses import replace

import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from faceprobe.inference.cost import count_flops, count_parameters, measure_cost
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.module_backbone import ModuleBackbone
from faceprobe.models.components import ComponentSpec
from faceprobe.models.specs import BackboneSpec, ModelSpec
from faceprobe.models.winograd.convolution import WinogradConv2d
from faceprobe.storage.cache import Cache
from tests.helpers import make_model_spec

CPU = torch.device("cpu")


def count_multiply_adds_by_hooks(backbone):
    counts = []

    def record_count(module, _inputs, output):
        counts.append(output.numel() * module.weight[0].numel())

    for module in backbone.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(record_count)
    backbone(backbone.make_dummy_images(1))
    return sum(counts)


@pytest.mark.parametrize("name", ["vgg_mini", "mobilefacenet"])
def test_flops_are_twice_the_multiply_adds_of_the_layers(name, request):
    if name == "mobilefacenet":
        request.getfixturevalue("shared_directory")
    model = make_model_spec(name)
    cost, backbone = measure_cost(model, CPU), model.build()
    assert cost.flop_count == 2 * count_multiply_adds_by_hooks(backbone)
    assert cost.parameter_count == sum(parameter.numel() for parameter in backbone.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "published_multiply_adds"), [(18, 2.6e9), (50, 6.3e9)])
def test_iresnet_has_the_cost_that_arcface_torch_publishes(depth, published_multiply_adds):
    backbone = make_model_spec("iresnet", depth=depth).build()
    assert count_flops(backbone) / 2 == pytest.approx(published_multiply_adds, abs=0.05e9)
    assert isinstance(backbone.get_module("layer1.0.conv1"), WinogradConv2d)


def test_attention_is_counted_although_inference_fuses_it():
    token_count, width, hidden_size = 3, 16, 32
    layer = nn.TransformerEncoderLayer(width, 2, hidden_size, batch_first=True)
    network = nn.Sequential(nn.Flatten(2), layer).requires_grad_(False)
    network.size = 4
    per_token = 4 * width**2 + 2 * token_count * width + 2 * width * hidden_size
    with torch.no_grad():
        assert count_flops(ModuleBackbone(network).eval()) == 2 * token_count * per_token


def test_layers_after_the_embedding_are_not_counted():
    backbone = Backbone({"conv": nn.Conv2d(3, 2, 1), "classifier": nn.Conv2d(2, 9, 1)}).eval()
    backbone.output = "conv"
    assert count_parameters(backbone) == 3 * 2 + 2
    assert count_flops(backbone) == 2 * 3 * 2 * 224**2


def test_cached_counts_are_reused_only_for_the_same_model(tmp_path, monkeypatch):
    cache, model = Cache(tmp_path), make_model_spec("vgg_mini")
    models = model, ModelSpec(replace(model.backbone, output="pool2"))
    expected = [2 * count_multiply_adds_by_hooks(item.build()) for item in models]
    assert expected[0] != expected[1]
    assert [measure_cost(item, CPU, cache).flop_count for item in models] == expected
    monkeypatch.delattr("faceprobe.inference.cost.count_flops")
    assert [measure_cost(item, CPU, cache).flop_count for item in models] == expected


class SleepingNetwork(nn.Flatten):
    size = 4

    def forward(self, x):
        time.sleep(0.02 * len(x))
        return super().forward(x)


def test_latency_is_that_of_one_image_in_milliseconds():
    component = ComponentSpec("backbone", "sleeping", target=f"{__name__}.SleepingNetwork")
    cost = measure_cost(ModelSpec(BackboneSpec(component)), CPU)
    assert 20 <= cost.latency_ms < 40
    assert f", {torch.get_num_threads()} thread" in cost.hardware


@pytest.mark.parametrize("batch_size", ["n", 2])
@pytest.mark.parametrize("last_operator", ["MatMul", "Einsum"])
def test_an_onnx_file_is_counted_from_its_graph(batch_size, last_operator, tmp_path):
    shapes = {"kernel": (4, 3, 3, 3), "wide": (5, 4 * 6 * 6), "narrow": (5, 2)}
    weights = [numpy_helper.from_array(torch.ones(s).numpy(), name) for name, s in shapes.items()]
    options = {"equation": "ni,io->no"} if last_operator == "Einsum" else {}
    nodes = [
        helper.make_node("Conv", ["x", "kernel"], ["a"]),
        helper.make_node("Flatten", ["a"], ["b"]),
        helper.make_node("Gemm", ["b", "wide"], ["c"], transB=1),
        helper.make_node(last_operator, ["c", "narrow"], ["y"], **options),
    ]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [batch_size, 3, 8, 8])]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)]
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    proto = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(proto, tmp_path / "m.onnx")
    cost = measure_cost(make_model_spec("onnx", weights=tmp_path / "m.onnx"), CPU)
    assert cost.parameter_count == 108 + 720 + 10
    assert cost.flop_count == (None if options else 2 * (108 * 6 * 6 + 720 + 10))
