"""`faceprobe export`: writes an ONNX model that maps face crops to feature vectors."""

from dataclasses import asdict

import pandas as pd

from faceprobe.commands.faces import uses_default_crop
from faceprobe.commands.jobs import open_job
from faceprobe.commands.model_loading import (
    build_embedder_spec,
    describe_descriptors,
    describe_model,
)
from faceprobe.commands.result import Result
from faceprobe.config.schemas import EmbedderConfig
from faceprobe.data.exported_hashes import export_trained_images
from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import require
from faceprobe.inference.export import export_onnx
from faceprobe.reporting.tables import Table


class ExportConfig(EmbedderConfig):
    """The settings of `faceprobe export`."""

    unused_keys = ("device", "logger")


def export(cfg: ExportConfig) -> Result:
    """Write the model that computes the feature vector `cfg.descriptor` as an ONNX file.

    The path is `cfg.file`, or `descriptor.onnx` in the job's directory if that is None.
    """
    require(
        not cfg.file or cfg.file.suffix.lower() == ".onnx", f"file={cfg.file} must end in .onnx."
    )
    require(
        not (cfg.file and set(cfg.context.swept_keys) - {"file"}),
        f"The jobs of this sweep would overwrite one file, {cfg.file}. Remove file=, so that each "
        "job writes descriptor.onnx in its own directory.",
    )
    require(cfg.precision == "float32", f"export needs precision=float32, not {cfg.precision}.")
    spec, stored = build_embedder_spec(cfg, cfg.descriptor), cfg.context.stored_model
    model, descriptor = spec.model, spec.descriptor
    metadata = {
        "crop": asdict(cfg.crop),
        "crop_was_default": uses_default_crop(cfg),
        "aligned": cfg.backbone.preprocessing["aligned"],
        "illumination": asdict(cfg.illumination),
    }
    with open_job(cfg, describe_model(cfg, model) | describe_descriptors(cfg, [descriptor])) as job:
        path = cfg.file or job.directory / "descriptor.onnx"
        metadata |= export_trained_images(
            stored.trained_images if stored else TrainedImages(), path
        )
        size = export_onnx(model, descriptor, metadata, path)
        job.finish()
    row = {
        "descriptor": descriptor.name,
        "input": f"uint8 RGB, batch x {size} x {size} x 3",
        "distance": descriptor.distance,
        "licence": model.backbone.backbone_class.licence,
    }
    results = pd.DataFrame([row | {"file": str(path)}])
    return Result(job.directory, results, [Table("", "", [row]), f"File: {path}"])
