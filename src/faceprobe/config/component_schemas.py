"""The pydantic models for the settings of an object that a Hydra `_target_` names."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from faceprobe.config.base_schema import BaseSchema, OneOrMany
from faceprobe.field_traits import INPUT_PATH, OptionTraits, Trait
from faceprobe.models.components import ComponentSpec
from faceprobe.storage.catalog import is_built_in

# The activation name that records a stored model whose sites have different activations.
MIXED_ACTIVATIONS = "mixed"


class ComponentConfig(BaseSchema):
    """The settings of an object built from a Hydra `_target_`, such as a head or an optimizer.

    Every key that is not a declared field is passed to the `_target_` as a keyword argument.
    """

    model_config = ConfigDict(extra="allow")
    name: str
    target: str = Field(alias="_target_")
    # Hashes of earlier versions of its code that compute the same function.
    same_as: Annotated[OneOrMany[str], Trait.UNHASHED] = Field(default=[])

    def to_spec(self, kind: str) -> ComponentSpec:
        """Return the name, `_target_` and options as a `ComponentSpec`, which builds the object.

        `kind` is the object's Hydra config group, such as `optimizer`.
        """
        return ComponentSpec(kind, self.name, dict(self.model_extra or {}), self.target)


class BackboneConfig(ComponentConfig):
    """The `backbone` settings, which select the feature extraction network and its weights."""

    weights: Annotated[str | None, INPUT_PATH]
    output: str | None = None
    channels_last: Annotated[bool | None, Trait.UNHASHED_IF_NULL] = None
    preprocessing: Annotated[dict[str, Any], OptionTraits(channels=Trait.UNHASHED_IF_NULL)]

    @property
    def weights_file(self) -> str | None:
        """The path in `weights`. None if it is unset, or is a name such as `IMAGENET1K_V1`."""
        if self.weights is None or Path(self.weights).expanduser().exists():
            return self.weights
        spec = super().to_spec("backbone")
        is_name = self.weights.isidentifier() and spec.has_parameter("weights")
        return None if is_name and not is_built_in("backbone", self.name) else self.weights

    def to_spec(self, kind: str = "backbone") -> ComponentSpec:
        """Return the `ComponentSpec` (name, `_target_` and options) that builds the backbone.

        If `weights` is a name such as `IMAGENET1K_V1`, not a path, it becomes a constructor option.
        """
        spec = super().to_spec(kind)
        if self.weights == self.weights_file:
            return spec
        return replace(spec, options=spec.options | {"weights": self.weights})


class ActivationConfig(ComponentConfig):
    """The `activation` settings: the function that replaces the backbone modules named in `sites`.

    `target` is the function's import path, or None for `activation=native`, which replaces nothing.
    """

    target: str | None = Field(alias="_target_")  # type: ignore[assignment]
    sites: OneOrMany[str]
