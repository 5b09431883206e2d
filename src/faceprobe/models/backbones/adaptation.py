"""Adapts a newly constructed backbone to what its layers support, by trial forward passes."""

from itertools import chain

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from faceprobe.errors import UserError, format_single_line, require
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.module_backbone import ModuleBackbone

_AVX512_FLOAT_COUNT = 16


def initialize_lazy_parameters(backbone: Backbone) -> None:
    """Run a forward pass if `backbone` has lazy layers, which initializes their weights.

    Raises `UserError` for a lazy layer that the pass does not call.
    """
    if not _list_lazy_tensors(backbone):
        return
    backbone.trace_shapes(2)
    backbone.had_lazy_parameters = True
    names = _list_lazy_tensors(backbone)
    require(
        not names,
        f"The backbone's forward pass does not initialize the lazy tensors {', '.join(names)}, so "
        "they cannot be trained or saved. Remove their layers, or give their input sizes.",
    )


def _list_lazy_tensors(backbone: Backbone) -> list[str]:
    tensors = chain(backbone.layers.named_parameters(), backbone.layers.named_buffers())
    return [name.removeprefix(backbone.path_prefix) for name, item in tensors if is_lazy(item)]


@torch.no_grad()
def choose_memory_format(backbone: Backbone, channels_last: bool | None) -> None:
    """Set `backbone.channels_last` to `channels_last` or, if that is None, to what is supported.

    The channels-last format is faster, but some operations, such as `Tensor.view`, can reject it.
    """
    if channels_last is not None:
        backbone.channels_last = channels_last
    elif any(map(_crashes_in_channels_last, backbone.modules())):
        backbone.channels_last = False
    if not (backbone.channels_last and isinstance(backbone, ModuleBackbone)):
        return
    try:
        backbone.layers[1:](backbone.make_dummy_input().to(memory_format=torch.channels_last))
    except (RuntimeError, AssertionError) as error:
        backbone.channels_last = False
        if channels_last:
            backbone.trace_shapes(2)  # This raises if the memory format is not the cause.
            raise UserError(
                f"The backbone fails with backbone.channels_last=true: {format_single_line(error)}"
            ) from error


def _crashes_in_channels_last(module: nn.Module) -> bool:
    """Return whether `module` is a strided 1 x 1 convolution with under 16 input channels.

    In the channels-last format, PyTorch 2.16's backward pass of such a convolution corrupts the
    heap on a CPU with AVX-512.
    """
    return (
        isinstance(module, nn.Conv2d)
        and module.kernel_size == (1, 1)
        and max(module.stride) > 1
        and module.in_channels < _AVX512_FLOAT_COUNT
    )


@torch.no_grad()
def can_run_single_image(backbone: Backbone) -> bool:
    """Return whether the embedding of a batch of one image keeps its batch dimension."""
    try:
        output = backbone.run_stages(backbone.make_dummy_input(1), backbone.list_stages()[1:])
    except RuntimeError, AssertionError, IndexError, ValueError:
        return False
    return output.ndim > 1 and len(output) == 1
