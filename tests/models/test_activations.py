import pytest
import torch

from faceprobe import ABReLU, UserError
from faceprobe.models.backbones.wide_linear import WideLinear


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("alpha", [0, 0.1, 5])
@pytest.mark.parametrize("shape", [(3, 7), (2, 3, 4, 5)])
def test_ab_relu_matches_its_formula_and_passes_gradcheck(inplace, alpha, shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.manual_seed(0))
    if len(shape) == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    activation = ABReLU(alpha, inplace)
    for sample, output in zip(x, activation(x.clone()), strict=True):
        values = sample.flatten().tolist()
        expected = [max(value - alpha * sum(values) / len(values), 0) for value in values]
        assert output.flatten().tolist() == pytest.approx(expected)
    assert torch.autograd.gradcheck(lambda x: activation(x.clone()), x.requires_grad_())


def test_ab_relu_does_not_modify_its_input_by_default():
    x = torch.tensor([[-1.0, 3]])
    assert ABReLU(1)(x).tolist() == [[0, 2]]
    assert x.tolist() == [[-1, 3]]


def test_ab_relu_rejects_an_input_without_a_batch_axis():
    with pytest.raises(UserError, match="batch"):
        ABReLU(1)(torch.tensor([-1.0, 3]))


@pytest.mark.parametrize("batch_size", [1, 16])
def test_wide_linear_matches_a_linear_layer(batch_size):
    torch.manual_seed(0)
    layer, x = WideLinear(40, 24), torch.randn(batch_size, 40, requires_grad=True)
    actual, expected = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]) for y in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)
