"""Runs a few images through a built network, and refuses it if it differs from its description.

A probe leaves the weights, the buffers, the modes and the random number generators unchanged.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor, nn

from faceprobe.errors import UserError, require
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.hooks import (
    find_upstream_parameters,
    intercept_forward,
    use_eval_mode,
)
from faceprobe.models.backbones.preprocessing import translate_input_size_errors
from faceprobe.models.initial_weights import use_seed

type SiteModules = Collection[tuple[str, nn.Module]]
type Embed = Callable[[Tensor], list[Tensor]]

_MAX_RELATIVE_DIFFERENCE = 1e-2  # Far above rounding errors, and far below the effect of dropout.
_MAX_TRAINING_PASS_COUNT = 16  # Stochastic depth may skip a block in any one pass.


@torch.no_grad()
def probe_inference(backbone: Backbone, embed: Embed, activations: SiteModules) -> None:
    """Raise `UserError` unless inference runs all `activations`, and embeds each image by itself.

    The batch has one image twice, and an image of NaN. NaN reaches the other embeddings through any
    operation that mixes samples, even if weights that are still zero would hide a changed value.

    Args:
        backbone: The network, in evaluation mode.
        embed: Maps (B, size, size, 3) images to one or more (B, D) tensors by running `backbone`.
        activations: The site and the module of each replacement activation.
    """
    with use_seed(0), _track_uncalled(activations) as uncalled:
        finite_images = _draw_images(backbone)[[0, 0, 1]].float()
        images = finite_images.index_fill(0, torch.tensor(2), nan)
        embeddings = None
        with suppress(Exception):  # Some operations, such as decompositions, reject NaN.
            embeddings = _concatenate_outputs(embed, images)
        if embeddings is None or embeddings[:2].isnan().any():
            has_spread = embeddings is not None
            with translate_input_size_errors(backbone.size):
                embeddings = _concatenate_outputs(embed, finite_images)
            # An untrained network can overflow on any image, which says nothing about the batch.
            if has_spread and embeddings.isfinite().all():
                raise UserError(
                    "An image's embedding depends on the other images in its batch, starting at "
                    f"the backbone module '{_find_mixing_module(backbone, embed, images)}'. In "
                    "evaluation mode, every module must treat the samples separately. For AB-ReLU, "
                    "axis 0 must be the batch, as with batch_first=True."
                )
    _require_all_called(uncalled, "inference")
    difference = (embeddings[0] - embeddings[1]).norm()
    require(
        not difference > _MAX_RELATIVE_DIFFERENCE * embeddings[0].norm(),
        "The backbone gives two copies of one image different embeddings in evaluation mode. Look "
        "for a random operation that ignores the mode, such as F.dropout without training=.",
    )


def probe_training(backbone: Backbone, activations: SiteModules) -> None:
    """Raise `UserError` unless training runs all `activations`, and leaves frozen modules constant.

    Args:
        backbone: The network, after any call to `freeze_until`.
        activations: The site and the module of each replacement activation.
    """
    frozen_modules = [backbone.get_module(name) for name in backbone.frozen_module_names]
    if not (frozen_modules or activations):
        return
    with use_seed(0), use_eval_mode(backbone), _restore_buffers(backbone):
        images = _draw_images(backbone)
        backbone.train()
        with _track_uncalled(activations) as uncalled, torch.no_grad():
            for _ in range(_MAX_TRAINING_PASS_COUNT):
                if uncalled:
                    backbone(images)
        _require_all_called(uncalled, "training")
        leaked = {p for module in frozen_modules for p in module.parameters() if p.requires_grad}
        # A frozen top-level layer contains all of its parameters, so it needs no forward pass.
        frozen_layers = set(backbone.frozen_layers)
        if not frozen_layers.issuperset(
            map(backbone.get_containing_layer, backbone.frozen_module_names)
        ):
            leaked |= set(find_upstream_parameters(backbone, frozen_modules, images))
    names = [
        name.removeprefix(backbone.path_prefix)
        for name, parameter in backbone.layers.named_parameters()
        if parameter in leaked
    ]
    require(
        not names,
        f"backbone.freeze_until cannot freeze {', '.join(names[:3])}: in training mode, the frozen "
        "modules depend on it and it requires a gradient. Freeze it in the network's own code.",
    )


def _concatenate_outputs(embed: Embed, images: Tensor) -> Tensor:
    outputs = embed(images)
    for output in outputs:
        require(
            len(output) == len(images),
            f"The backbone outputs {len(output)} rows for {len(images)} images. Axis 0 must be the "
            "batch in the layer that backbone.output or a descriptor selects.",
        )
    return torch.cat(outputs, dim=1)


def _draw_images(backbone: Backbone) -> Tensor:
    return torch.randint_like(backbone.make_dummy_images(), 256)


@contextmanager
def _track_uncalled(activations: SiteModules) -> Iterator[dict[nn.Module, str]]:
    """Yield the sites of `activations` by module. A call to a module removes its entry."""
    uncalled = {module: site for site, module in activations}

    def record_call(module: nn.Module, forward: Any, *arguments: Any, **options: Any) -> Any:
        uncalled.pop(module, None)
        return forward(*arguments, **options)

    with ExitStack() as stack:
        for module in uncalled:
            stack.enter_context(intercept_forward(module, partial(record_call, module)))
        yield uncalled


def _require_all_called(uncalled: dict[nn.Module, str], mode: str) -> None:
    require(
        not uncalled,
        f"The backbone does not call the new activation at {', '.join([*uncalled.values()][:3])} "
        f"in {mode}. Choose activation sites that run both in training and in inference.",
    )


@contextmanager
def _restore_buffers(network: nn.Module) -> Iterator[None]:
    """Undo any change that the `with` block makes to the buffers of `network`."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            buffer.detach().copy_(values)
            setattr(module, name, buffer)


def _find_mixing_module(backbone: Backbone, embed: Embed, images: Tensor) -> str:
    """Return the name of the first module whose output is mostly NaN, though `images` is not."""
    names = []

    def record_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.isnan().float().mean() > 0.5:
            names.append(name)

    with ExitStack() as hooks:
        for name in backbone.module_paths:
            module = backbone.get_module(name)
            hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        embed(images)
    return next(iter(names), backbone.list_stages()[-1])
