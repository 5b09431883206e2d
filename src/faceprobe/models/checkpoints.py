"""Reads checkpoint files, and defines the metadata that they store.

A checkpoint is PyTorch Lightning's dictionary with an extra key, `faceprobe`, whose value describes
the model and its training data in plain Python types.
"""

import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import require
from faceprobe.models.components import ComponentSpec, collect_code_versions, require_same_code
from faceprobe.models.specs import ModelSpec
from faceprobe.models.weight_files import METADATA_KEY, load_torch_file, translate_read_errors
from faceprobe.runs.jobs import LAST_CHECKPOINT_FILENAME, read_record
from faceprobe.storage.catalog import Catalog

FORMAT_VERSION = 2
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointMetadata:
    """The description of the model, training data and preprocessing that a checkpoint stores.

    The field names are keys in the checkpoint file, so renaming one changes the file format.

    Attributes:
        model: The backbone, its replacement activations and its trained tensors.
        head: The classification head's config, from `serialize_head`. It remains a dictionary until
            it is needed, so that evaluating a checkpoint does not require the head's code.
        identities: The identity name for each class index of the head.
        trained_on: Hashes of all images that the model was trained on, in this run or an earlier
            one.
        crop: The face cropping settings that training used.
        crop_was_default: Whether the crop method was a default rather than the user's choice. If
            so, using the model on another data set selects the default method for that data set.
        illumination: The illumination normalization settings that training used.
        training: The settings and the seed of the training job. None in file format version 1.
    """

    model: ModelSpec
    head: dict[str, Any]
    identities: list[str]
    trained_on: TrainedImages
    crop: dict[str, Any]
    crop_was_default: bool
    illumination: dict[str, Any]
    training: dict[str, Any] | None = None

    def to_entry(self) -> dict[str, Any]:
        """Return the metadata as plain data, to store under the checkpoint's `faceprobe` key."""
        serialized = {"model": self.model.to_stored()} | self.trained_on.to_checkpoint_entries()
        return {"format_version": FORMAT_VERSION, **vars(self), **serialized}


@dataclass(frozen=True)
class Checkpoint:
    """A loaded checkpoint: its file path, its metadata and the state dict of its head.

    The backbone's tensors are in `metadata.model.trained_tensors`.
    """

    path: Path
    metadata: CheckpointMetadata
    head_state: dict[str, Tensor]

    def load_head_spec(self, catalog: Catalog) -> ComponentSpec:
        """Return the class and options of the checkpoint's head, using the configs in `catalog`.

        Raises `UserError` if a custom head's source code has changed since the checkpoint was
        saved.
        """
        stored = self.metadata.head
        head = ComponentSpec.from_stored(stored, catalog)
        require_same_code([head], stored["own_code"], catalog, FORMAT_VERSION)
        return head


def serialize_head(head: ComponentSpec) -> dict[str, Any]:
    """Return the head's config as a dictionary for a checkpoint, with a hash of any custom code."""
    return head.to_stored() | {"own_code": collect_code_versions([head])}


def find_checkpoint(location: Path) -> Path:
    """Return the path of the checkpoint file that `location`, a file or a directory, refers to.

    A directory must contain exactly one `last.ckpt`, directly or in an immediate subdirectory, and
    the training job that wrote it must have finished. Otherwise, `UserError` is raised.
    """
    if not location.is_dir():
        return location
    filename = LAST_CHECKPOINT_FILENAME
    paths = sorted([*location.glob(filename), *location.glob(f"*/{filename}")])
    require(
        paths,
        f"There is no checkpoint file {filename} in {location} or its immediate subdirectories.",
    )
    job_directory = paths[0].parent
    require(
        len(paths) == 1,
        f"{location} contains the checkpoints of {len(paths)} training jobs. Add -m (multirun) to "
        f"run the command once for each, or select one, as in checkpoint={job_directory}",
    )
    record = read_record(job_directory)
    require(
        record is None or record.finished,
        f"The training job in {job_directory} has not finished. Repeat its train command to resume "
        f"it, or use the partly trained model with checkpoint={paths[0]}",
    )
    return paths[0]


def read_checkpoint(location: Path, catalog: Catalog | None = None) -> Checkpoint:
    """Load a checkpoint that this version of faceprobe, or an earlier one, wrote.

    Args:
        location: A checkpoint file, or a directory that contains exactly one finished training job.
        catalog: The YAML configs that map the stored backbone and activation names to classes. None
            selects only faceprobe's built-in configs.
    """
    path = find_checkpoint(location)
    with translate_read_errors(path, "a faceprobe checkpoint"):
        content = load_torch_file(path)
        entry = dict(content[METADATA_KEY])
        version = entry.pop("format_version")
        require(
            version <= FORMAT_VERSION,
            f"{path} was written by a newer faceprobe: its format version is {version}, and this "
            f"installation reads up to {FORMAT_VERSION}. Upgrade faceprobe to read it.",
        )
        if version == 1:
            entry["head"] = entry["head"] | {"own_code": {}}
            entry["crop_was_default"] = entry["crop"]["method"] == "auto"
        entry.setdefault("training", None)
        if (entry["training"] or {}).get("stage") == "best" and content["epoch"] == 0:
            log.warning("%s is from epoch 0: it holds the weights from before training.", path)
        backbone_state = _extract_submodule_state("backbone.", content["state_dict"])
        head_state = _extract_submodule_state("head.", content["state_dict"])
    catalog = catalog or Catalog()
    entry["model"] = ModelSpec.from_stored(entry["model"], backbone_state, catalog, version)
    entry["trained_on"] = TrainedImages.from_stored(entry)
    metadata = CheckpointMetadata(*(entry[field.name] for field in fields(CheckpointMetadata)))
    return Checkpoint(path, metadata, head_state)


def _extract_submodule_state(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
