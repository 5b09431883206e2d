"""Defines `EmbedderSpec`: the model and preprocessing settings that turn a photo into a vector."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from faceprobe.data.preprocessing.cropping import CropConfig, upgrade_crop_settings
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.inference.calibration import MOBILEFACENET_CALIBRATION, Calibration
from faceprobe.inference.descriptors import EMBEDDING, Descriptor
from faceprobe.models.backbone_spec import BackboneSpec
from faceprobe.models.backbones.mobilefacenet import MobileFaceNet
from faceprobe.models.components import ComponentSpec, collect_code_versions, require_same_code
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.cache import Cache
from faceprobe.storage.catalog import Catalog


@dataclass(frozen=True)
class EmbedderSpec:
    """All the settings that determine the embedding of a face in a photo.

    The face is cropped as `crop` specifies, its lighting is normalized by `illumination`, and it is
    passed through `model`. `descriptor` selects the output layer and its post-processing.
    """

    model: ModelSpec
    descriptor: Descriptor
    crop: CropConfig
    illumination: Illumination

    @classmethod
    def create_default(cls, weights: str | None, model_dir: Path, cache: Cache) -> EmbedderSpec:
        """Return the default settings: pretrained MobileFaceNet on faces aligned with YuNet.

        Args:
            weights: The path of a weights file, or None for the released weights.
            model_dir: The directory to which the released weights are downloaded.
            cache: Caches the digest of the weights.
        """
        backbone = BackboneSpec(ComponentSpec("backbone", "mobilefacenet"))
        model = ModelSpec(backbone.with_weights(weights, model_dir, cache))
        return cls(model, Descriptor(EMBEDDING, mirror=True), CropConfig("yunet"), Illumination())

    @classmethod
    def from_stored(
        cls,
        stored: Mapping[str, Any],
        trained_tensors: dict[str, Tensor],
        catalog: Catalog,
        format_version: int,
    ) -> EmbedderSpec:
        """Rebuild the model and preprocessing settings from data that was saved in a file.

        Args:
            stored: The dictionary that `to_stored` returned.
            trained_tensors: The tensors that training changed, by state-dict key.
            catalog: Resolves the stored backbone and activation names to their configurations.
            format_version: The version of the file's format.
        """
        descriptor = Descriptor.from_stored(stored["descriptor"], catalog)
        activations = descriptor.activations.values()
        require_same_code(activations, stored["descriptor_code"], catalog, format_version)
        return cls(
            ModelSpec.from_stored(stored["model"], trained_tensors, catalog, format_version),
            descriptor,
            CropConfig(**upgrade_crop_settings(stored["crop"])),
            Illumination(**stored["illumination"]),
        )

    def to_stored(self) -> dict[str, Any]:
        """Return the model and preprocessing settings as a JSON-serializable dictionary.

        It omits `model.trained_tensors`, which the caller must save separately for `from_stored`.
        """
        return {
            "model": self.model.to_stored(),
            "descriptor": self.descriptor.to_stored(),
            "descriptor_code": collect_code_versions(self.descriptor.activations.values()),
            "crop": asdict(self.crop),
            "illumination": asdict(self.illumination),
        }

    @property
    def calibration(self) -> Calibration | None:
        """The default match and quality thresholds for this model, or None if there are none.

        They exist only for MobileFaceNet's default embedding of YuNet-aligned faces, without
        illumination normalization.
        """
        backbone_class = self.model.backbone.backbone_class
        is_calibrated = (
            issubclass(backbone_class, MobileFaceNet)
            and self.descriptor == Descriptor(self.descriptor.name, mirror=backbone_class.mirrored)
            and self.crop.method == "yunet"
            and self.illumination.method == "none"
        )
        return MOBILEFACENET_CALIBRATION if is_calibrated else None

    @property
    def is_unmodified_pretrained(self) -> bool:
        """Whether the model has its default weights, no fine-tuning and no replaced activations."""
        model, backbone = self.model, self.model.backbone
        is_default = backbone.weights_sha256 == backbone.backbone_class.default_weights_sha256
        return is_default and not (model.trained_tensors or model.activations)

    def list_differences(self, other: EmbedderSpec) -> list[str]:
        """Return the names of the fields, such as `model` or `crop`, in which `other` differs.

        Only differences that affect the embeddings or their distance metric count, so an empty list
        means that embeddings from `self` and `other` can be compared.
        """
        other_fingerprints = other._compute_fingerprints()
        fingerprints = self._compute_fingerprints().items()
        return [name for name, value in fingerprints if value != other_fingerprints[name]]

    def _compute_fingerprints(self) -> dict[str, Any]:
        return vars(self) | {
            "model": self.model.fingerprint,
            # `detection_size` affects which faces are detected, but not their vectors.
            "crop": [self.crop.method, self.crop.choose, self.crop.refine],
            "descriptor": [self.descriptor.compute_fingerprint(), self.descriptor.distance],
        }
