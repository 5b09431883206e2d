"""The pydantic models for commands that read faces, build a model or score one.

They validate settings after the defaults are filled in. The defaults themselves are in `conf/`.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from faceprobe.config.base_schema import InputPath, OutputPath
from faceprobe.config.component_schemas import ActivationConfig, BackboneConfig
from faceprobe.config.report_schema import ComparisonSchema
from faceprobe.config.run_schema import RunConfig
from faceprobe.config.unused_settings import UnusedSetting, declare_unused
from faceprobe.data.preprocessing.cropping import CropConfig
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.field_traits import Trait

_YUNET_KEYS = ("crop.refine", "dataset.find_named_face")
_UNUSED_KEYS_BY_CROP_METHOD: dict[str | None, tuple[str, ...]] = {
    "viola_jones": _YUNET_KEYS,
    "none": (*_YUNET_KEYS, "crop.choose", "crop.detection_size", "dataset.cropped"),
}


class PreprocessingConfig(RunConfig):
    """The settings of a command that crops faces and normalizes their illumination.

    If `checkpoint` is set, `crop` and `illumination` default to the values saved in it.
    """

    checkpoint: Annotated[InputPath | None, Trait.CHECKPOINT]
    crop: CropConfig
    illumination: Illumination

    @property
    def crop_method(self) -> str | None:
        """The one method that crops all the job's images, or None if they can have several."""
        return self.crop.method

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and the options that the crop method lacks."""
        yield from super().iter_unused_settings()
        yield from declare_unused(
            _UNUSED_KEYS_BY_CROP_METHOD.get(self.crop_method, ()),
            f"the crop method is {self.crop_method}",
            ("crop", "dataset", "backbone", "checkpoint", "pairs"),
        )


class DataConfig(PreprocessingConfig):
    """The settings of a command that reads a data set."""

    dataset: DatasetConfig


class ModelConfig(PreprocessingConfig):
    """The settings of a command that builds a model."""

    backbone: BackboneConfig
    activation: ActivationConfig


class EmbeddingConfig(ModelConfig):
    """The settings of a command that runs a model without training it."""

    mirror: bool | None
    precision: Literal["float32", "bfloat16"]
    device: Annotated[str, Trait.UNHASHED]


class EmbedderConfig(EmbeddingConfig):
    """The settings in `conf/export.yaml`, which `faceprobe export` and `faceprobe.load` share."""

    descriptor: dict[str, Any]
    file: OutputPath | None


class ScoringConfig(EmbeddingConfig, DataConfig, ComparisonSchema):
    """The settings of a command that scores a model on a data set, such as `verify`.

    Attributes:
        draws_faces: Whether the command makes figures of faces, which `logger.images` can log.
    """

    draws_faces: ClassVar[bool] = False

    optimized_metric: Annotated[str, Trait.UNHASHED]
    include_trained: bool

    def list_descriptor_names(self) -> list[str]:
        """Return the names of the features that the job scores, such as `embedding`."""
        return getattr(self, "descriptors", ["embedding"])

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and those for a model that the job lacks."""
        yield from super().iter_unused_settings()
        if not self.draws_faces:
            yield UnusedSetting("logger.images", f"`faceprobe {self.command}` draws no faces")
        if not self.context.stored_model:
            reason = "no checkpoint or exported model is scored"
            yield UnusedSetting("include_trained", reason, ("checkpoint", "backbone"))
        names = set(map(str.lower, self.list_descriptor_names()))
        causes = "descriptors", "pipelines", "backbone", "checkpoint", "activation"
        if names == {"pixels"}:
            keys = ["activation", "precision", "mirror", "backbone.weights"]
            yield from declare_unused(keys, "only pixels are scored", causes)
        catalog = self.context.catalog
        stems = [stem for stem in catalog.list_files("descriptor") if stem.lower() in names]
        if all(catalog.read_config("descriptor", stem).get("layer") for stem in stems):
            keys = ["backbone.output", "backbone.preprocessing.mirrored"]
            yield from declare_unused(keys, "no descriptor is the backbone's embedding", causes)
