import copy

import pytest
import torch
from torch import nn

from faceprobe.models.winograd import convolution
from faceprobe.models.winograd.convolution import WinogradConv2d, use_winograd


def make_convolutions(in_channels, out_channels, **options):
    """Return a convolution after `use_winograd`, and an unconverted float64 copy of it."""
    conv = nn.Conv2d(in_channels, out_channels, 3, **{"padding": 1, **options})
    reference = copy.deepcopy(conv).double()
    use_winograd(conv)
    return conv, reference


def make_input(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()


def is_winograd_output(y):
    return type(y.grad_fn).__name__ == "_WinogradFunctionBackward"


def compute_relative_error(actual, expected):
    return (actual - expected).abs().max() / expected.abs().max()


@pytest.fixture
def thread_count(request):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(previous_count)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("thread_count", [1, 3], indirect=True)
def test_outputs_and_gradients_match_pytorch_on_irregular_sizes(seed, thread_count):
    torch.manual_seed(seed)
    in_channels, out_channels = torch.randint(64, 100, (2,)).tolist()
    height, width = torch.randint(10, 50, (2,)).tolist()
    conv, reference = make_convolutions(in_channels, out_channels, bias=seed % 2 == 0)
    x = make_input(11, in_channels, height, width)
    output_gradient = torch.randn(11, out_channels, height, width)
    y, expected_y = conv(x), reference(x.double())
    assert is_winograd_output(y)
    gradients = torch.autograd.grad(y, [x, *conv.parameters()], output_gradient)
    expected_gradients = torch.autograd.grad(
        expected_y, [x, *reference.parameters()], output_gradient.double()
    )
    for actual, expected in zip((y, *gradients), (expected_y, *expected_gradients), strict=True):
        assert compute_relative_error(actual, expected) < 3e-5


@pytest.mark.parametrize("thread_count", [1], indirect=True)
def test_a_gradient_penalty_is_differentiable(thread_count):
    torch.manual_seed(0)
    conv, reference = make_convolutions(64, 64)
    x = make_input(8, 64, 16, 16)
    assert is_winograd_output(conv(x))
    for layer, inputs in ((conv, x), (reference, x.double())):
        (gradient,) = torch.autograd.grad(layer(inputs).square().sum(), inputs, create_graph=True)
        gradient.square().sum().backward()
    assert compute_relative_error(conv.weight.grad, reference.weight.grad) < 1e-4


def test_unsupported_convolutions_are_not_converted():
    for options in ({"stride": 2}, {"padding": 0}, {"groups": 2}, {"padding_mode": "reflect"}):
        assert type(make_convolutions(64, 64, **options)[0]) is nn.Conv2d
    assert type(make_convolutions(32, 64)[0]) is nn.Conv2d


def test_unsuitable_inputs_autocast_and_export_use_pytorchs_convolution(monkeypatch):
    conv, reference = make_convolutions(64, 64)
    x = make_input(8, 64, 16, 16)
    assert type(conv) is WinogradConv2d
    assert conv.state_dict().keys() == reference.state_dict().keys()
    monkeypatch.setattr(convolution, "_WinogradFunction", None)  # Any use of it now raises.
    for unsuitable_input in (make_input(1, 64, 8, 8), make_input(64, 64, 5, 5), x.contiguous()):
        conv(unsuitable_input)
    with torch.autocast("cpu", torch.bfloat16):
        assert conv(x).dtype == torch.bfloat16
    assert "conv2d" in str(torch.export.export(conv, (x,)).graph)
