"""The EdgeFace backbones (George et al. 2024): timm's EdgeNeXt, with the authors' weights."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import nn

from faceprobe.errors import import_extra, require, require_choice
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.weight_assignment import assign_weights
from faceprobe.models.weight_files import read_state_dict
from faceprobe.storage.downloads import Download

_BASE_URL = (
    "https://github.com/otroshi/edgeface/raw/ba955538e06a03249ce4f6a3217a1031b44b631f/checkpoints"
)
_EMBEDDING_SIZE = 512


class _Variant(NamedTuple):
    """An EdgeFace model. `rank_ratio` is the paper's gamma, or None for full-rank linear layers."""

    timm_name: str
    rank_ratio: float | None
    sha256: str


_VARIANTS = {
    "xxs": _Variant(
        "edgenext_xx_small",
        None,
        "5b6bac48ea660aca185be8a8ac934db2093b51259461721da53c468230bc24c9",
    ),
    "xs_gamma_06": _Variant(
        "edgenext_x_small", 0.6, "5ae7504cd9aee0a5d52c2115fd2eb66b0985dd1730f40134b5854e0cb658ce16"
    ),
    "s_gamma_05": _Variant(
        "edgenext_small", 0.5, "dc59abda2e8580399fd115a1eeb07e1f21156196db604b884407bcf0f17efb07"
    ),
    "base": _Variant(
        "edgenext_base", None, "95861c09b22810136f43ec98845e7f09bfc3c43f5a804984a7bd2eac20abc30c"
    ),
}


class EdgeFace(Backbone):
    """A small network that maps aligned 112 x 112 face images to 512-dimensional embeddings.

    Its layers are `stem`, `stage1` to `stage4`, and `head`.

    Args:
        weights: The path of a state dict, or None for random weights.
        model: The variant: `xxs`, `xs_gamma_06`, `s_gamma_05` or `base`.
        pretrained: Whether the authors' weights are the default.
        drop_path_rate: The last block's probability of being skipped in training.
    """

    size = 112
    mean = deviation = 127.5
    aligned = mirrored = True
    licence = "CC BY-NC-SA 4.0 for the published weights (George et al. 2024)"
    learning_rates: ClassVar[Mapping[str, float]] = {"sgdm": 1e-4, "adamw": 1e-4}
    random_init_options: ClassVar[Mapping[str, Any] | None] = {"pretrained": False}

    def __init__(
        self,
        weights: Path | None,
        model: str = "xxs",
        pretrained: bool = True,
        drop_path_rate: float = 0.0,
    ) -> None:
        require(weights or not pretrained, "EdgeFace needs weights, or pretrained=False.")
        variant = _get_variant(model)
        network = import_extra("timm", "timm").create_model(
            variant.timm_name, num_classes=_EMBEDDING_SIZE, drop_path_rate=drop_path_rate
        )
        if variant.rank_ratio:
            _factorize_linear_layers(network, variant.rank_ratio)
        if weights:
            assign_weights(network, read_state_dict(weights, "EdgeFace weights"), weights)
        # As `nn.Sequential`, a stage gives each of its blocks a rate of `optimizer.layer_decay`.
        stages = {
            f"stage{number}": nn.Sequential(OrderedDict(stage.named_children()))
            for number, stage in enumerate(network.stages, 1)
        }
        super().__init__({"stem": network.stem, **stages, "head": network.head})

    @classmethod
    def select_download(cls, options: Mapping[str, Any]) -> Download | None:
        """Return the authors' weights for `options["model"]`, unless `pretrained` is false."""
        if not options.get("pretrained", True):
            return None
        model = options.get("model", "xxs")
        filename = f"edgeface_{model}.pt"
        return Download(f"{_BASE_URL}/{filename}", f"sha256:{_get_variant(model).sha256}", filename)


def _get_variant(model: str) -> _Variant:
    require_choice("backbone.model", model, _VARIANTS)
    return _VARIANTS[model]


def _factorize_linear_layers(network: nn.Module, rank_ratio: float) -> None:
    """Replace each linear layer of `network` with two, of `rank_ratio` times its maximum rank."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear):
            rank = max(2, int(rank_ratio * min(layer.in_features, layer.out_features)))
            factors: OrderedDict[str, nn.Module] = OrderedDict(
                linear1=nn.Linear(layer.in_features, rank, bias=False),
                linear2=nn.Linear(rank, layer.out_features, bias=layer.bias is not None),
            )
            network.set_submodule(name, nn.Sequential(factors))
