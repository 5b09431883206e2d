"""Decides how a training job's head gets its initial weights."""

from typing import Literal

from faceprobe.config.training_schema import TrainConfig
from faceprobe.models.heads.base import Head

type HeadInitialization = Literal["random", "class_means", "checkpoint", "refitted"]


def select_head_initialization(
    cfg: TrainConfig, head: Head | type[Head], identities: list[str]
) -> HeadInitialization:
    """Return the source of the head's initial weights: `head.init`, or else the head's default.

    `refitted` means that they are computed from the embeddings before every epoch. `checkpoint`
    requires that training starts from one with the same head name and the same identities.

    Args:
        cfg: The resolved settings.
        head: The head, or its class if it is not built yet.
        identities: The identity of each of the head's classes.
    """
    if cfg.head.initialization:
        return "random" if cfg.head.initialization == "random" else "class_means"
    checkpoint = cfg.context.stored_model and cfg.context.stored_model.checkpoint
    metadata = checkpoint.metadata if checkpoint else None
    if metadata and metadata.identities == identities and metadata.head["name"] == cfg.head.name:
        return "checkpoint"
    if head.fits == "every_epoch":
        return "refitted"
    # A fit would take a pass over the whole of a packed set.
    is_skipped = head.is_fit_optional and any(dataset.is_packed for dataset in cfg.list_datasets())
    return "class_means" if head.fits == "once" and not is_skipped else "random"
