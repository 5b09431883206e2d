"""Stores the record of training images with an ONNX file, without making that file large."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from faceprobe.data.compact_hashes import WORD_COUNT, make_empty_hashes
from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import CorruptFileError
from faceprobe.storage.atomic import write_atomically

_MAX_EMBEDDED_HASH_COUNT = 50_000  # They take 2 MB.
_SIDECAR_KEY, _SIDECAR_SUFFIX = "crop_hash_file", ".trained"


def export_trained_images(trained_images: TrainedImages, model_path: Path) -> dict[str, Any]:
    """Return `trained_images` as metadata for the ONNX file at `model_path`.

    If there are many crop hashes, they are written to a separate file next to the model instead.
    """
    arrays = trained_images.crop_hashes, trained_images.unseen_crop_hashes
    if len(arrays[0]) <= _MAX_EMBEDDED_HASH_COUNT:
        return trained_images.to_stored()
    with write_atomically(model_path.with_suffix(_SIDECAR_SUFFIX)) as partial_path:
        np.concatenate(arrays).tofile(partial_path)
    sidecar = {"count": len(arrays[0]), "fingerprint": trained_images.compute_fingerprint()}
    embedded = replace(trained_images, crop_hashes=make_empty_hashes())
    return embedded.to_stored() | {_SIDECAR_KEY: sidecar}


def import_trained_images(metadata: Mapping[str, Any], model_path: Path) -> TrainedImages:
    """Return the record that `export_trained_images` stored in `metadata` and by `model_path`."""
    trained_images, path = (
        TrainedImages.from_stored(metadata),
        model_path.with_suffix(_SIDECAR_SUFFIX),
    )
    if not (sidecar := metadata.get(_SIDECAR_KEY)):
        return trained_images
    if not path.exists():
        return replace(trained_images, missing_path=path)
    hashes = np.fromfile(path, (np.uint64, WORD_COUNT))
    trained, unseen = np.split(hashes, [sidecar["count"]])
    trained_images = replace(trained_images, crop_hashes=trained, unseen_crop_hashes=unseen)
    if trained_images.compute_fingerprint() != sidecar["fingerprint"]:
        raise CorruptFileError(path, f" Export {model_path.name} again.")
    return trained_images
