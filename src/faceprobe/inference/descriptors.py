"""Descriptors: which layer of a backbone represents a face, and how its output is processed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from faceprobe.errors import require_choice
from faceprobe.matching.distances import DISTANCES
from faceprobe.models.components import ComponentSpec
from faceprobe.storage.catalog import Catalog

EMBEDDING = "embedding"  # The name of the descriptor that is a backbone's final output.
PIXELS = "pixels"  # As a layer, the grayscale crop, with no network.
ALL_SITES = "all"


@dataclass(frozen=True)
class Descriptor:
    """Specifies which backbone layer provides a face's feature vector, and its post-processing.

    Attributes:
        name: The name that identifies this descriptor in result tables.
        layer: The name of the backbone module whose output is used, or `pixels` for the grayscale
            crop itself. None means the backbone's final output.
        activations: Maps the name of an activation module in the backbone, or `all`, to the
            activation function that replaces it while this descriptor is computed.
        absolute: Whether to take the absolute value of each feature before normalization.
        scaling: The normalization: `unit` for an L2 norm of 1, `sum` for an L1 norm of 1, or
            `none`.
        distance: The name of the metric for comparing two feature vectors, such as `cosine`.
        mirror: Whether to add the layer's output for the horizontally flipped image before
            normalization.
    """

    name: str
    layer: str | None = None
    activations: dict[str, ComponentSpec] = field(default_factory=dict)
    absolute: bool = False
    scaling: str = "unit"
    distance: str = "cosine"
    mirror: bool = False

    def __post_init__(self) -> None:
        require_choice("scaling", self.scaling, ("unit", "sum", "none"))
        require_choice("distance", self.distance, DISTANCES)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], catalog: Catalog) -> Descriptor:
        """Rebuild a `Descriptor` from the dictionary that `to_stored` returned.

        `catalog` resolves the stored activation names to their configurations.
        """
        nodes = stored["activations"].items()
        activations = {site: parse_activation_spec(node, catalog) for site, node in nodes}
        return cls(**{**stored, "activations": activations})

    def to_stored(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary, which `from_stored` reads."""
        specs = self.activations.items()
        nodes = {site: {"name": spec.name} | spec.options for site, spec in specs}
        return vars(self) | {"activations": nodes}

    def compute_fingerprint(self) -> list[Any]:
        """Return the field values that determine the feature vectors, for use in cache keys.

        `name` and `distance` are omitted, because they do not affect the vectors.
        """
        activations = {site: spec.compute_fingerprint() for site, spec in self.activations.items()}
        return [self.layer, activations, self.absolute, self.scaling, self.mirror]

    def finalize_features(self, outputs: Tensor) -> Tensor:
        """Convert a batch of layer `outputs` to (B, D) float32 feature vectors.

        Each output is flattened in channel, row, column order, and then `absolute` and `scaling`
        are applied. A zero vector stays zero.
        """
        vectors = outputs.flatten(1).float()
        if self.absolute:
            vectors = vectors.abs()
        if self.scaling == "none":
            return vectors
        return F.normalize(vectors, p=1 if self.scaling == "sum" else 2, eps=torch.finfo().tiny)


def parse_activation_spec(node: Mapping[str, Any], catalog: Catalog) -> ComponentSpec:
    """Convert an activation's config, such as `{name: ab_relu, alpha: 1}`, to a `ComponentSpec`.

    `node["name"]` is looked up in `catalog`. The other keys of `node` are the activation's options.
    """
    options = {key: value for key, value in node.items() if key != "name"}
    stored = {"kind": "activation", "name": node["name"], "options": options}
    return ComponentSpec.from_stored(stored, catalog)
