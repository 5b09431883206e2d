"""Reads the model and preprocessing settings saved in a checkpoint, gallery or ONNX file."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from faceprobe.data.exported_hashes import import_trained_images
from faceprobe.data.preprocessing.cropping import upgrade_crop_settings
from faceprobe.data.trained_images import TrainedImages
from faceprobe.gallery.store import GalleryStore
from faceprobe.models.checkpoints import Checkpoint, read_checkpoint
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.catalog import Catalog


@dataclass(frozen=True)
class StoredModel:
    """The settings saved with a model in a checkpoint, a face gallery or an exported ONNX file.

    They are the defaults for the settings that the user leaves unset.

    Attributes:
        crop: The face cropping settings that the model was saved with.
        illumination: The illumination normalization settings that the model was saved with.
        crop_was_default: Whether `crop.method` was a default, not the user's choice. If so, the
            default is derived again for the current data set.
        model: The definition of the backbone and its activations. None for an ONNX file.
        checkpoint: The loaded checkpoint. None for a gallery or an ONNX file.
        trained_images: The record of the model's training images, which scoring excludes by
            default.
        descriptor: The settings that define a gallery's feature vector, such as its layer and
            scaling. None for a checkpoint or an ONNX file.
        distance: The distance function, such as `cosine`, for an ONNX file's output vectors. None
            for a checkpoint or a gallery.
    """

    crop: dict[str, Any]
    illumination: dict[str, Any]
    crop_was_default: bool = False
    model: ModelSpec | None = None
    checkpoint: Checkpoint | None = None
    trained_images: TrainedImages = field(default_factory=TrainedImages)
    descriptor: dict[str, Any] | None = None
    distance: str | None = None

    @classmethod
    def from_checkpoint(cls, path: Path, catalog: Catalog) -> StoredModel:
        """Read the settings saved in `path`, a checkpoint file or a training job's directory.

        `catalog` provides the YAML files of custom components, such as a user's backbone.
        """
        checkpoint = read_checkpoint(path, catalog)
        metadata = checkpoint.metadata
        return cls(
            upgrade_crop_settings(metadata.crop),
            metadata.illumination,
            metadata.crop_was_default,
            metadata.model,
            checkpoint,
            metadata.trained_on,
        )

    @classmethod
    def from_gallery(cls, path: Path, catalog: Catalog) -> StoredModel:
        """Read the model and preprocessing settings saved in the face gallery file at `path`.

        `catalog` provides the YAML files of custom components, such as a user's backbone.
        """
        spec = GalleryStore(path).read_spec(catalog)
        descriptor = spec.descriptor.to_stored()
        return cls(
            asdict(spec.crop), asdict(spec.illumination), model=spec.model, descriptor=descriptor
        )

    @classmethod
    def from_export(cls, metadata: Mapping[str, Any], path: Path) -> StoredModel:
        """Read the `metadata` of the ONNX file at `path`, which `faceprobe export` wrote."""
        return cls(
            upgrade_crop_settings(metadata["crop"]),
            metadata["illumination"],
            metadata.get("crop_was_default", metadata["crop"]["method"] == "auto"),
            trained_images=import_trained_images(metadata, path),
            distance=metadata["distance"],
        )
