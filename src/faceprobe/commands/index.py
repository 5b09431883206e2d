"""`faceprobe index`: adds a directory of photos to a searchable face gallery, or removes one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from faceprobe.commands.jobs import JobSpec, open_job, write_counts, write_excluded_images
from faceprobe.commands.model_loading import build_embedder_spec, build_inference_config
from faceprobe.commands.result import Result
from faceprobe.config.base_schema import InputPath, OutputPath
from faceprobe.config.schemas import DataConfig, EmbeddingConfig
from faceprobe.data.records import IDENTITY_MISMATCH_REASON, NO_FACE_REASON, Box
from faceprobe.errors import require
from faceprobe.formatting import format_count
from faceprobe.gallery.gallery import Gallery
from faceprobe.gallery.indexing import IndexReport
from faceprobe.models.hardware import get_gpu_name
from faceprobe.reporting.labels import format_box_position
from faceprobe.reporting.tables import Table
from faceprobe.runs.results import write_csv

_MAX_DISPLAYED_IDENTITIES = 8


class IndexConfig(EmbeddingConfig, DataConfig):
    """The settings of `faceprobe index`."""

    default_backbone = "mobilefacenet"
    unused_keys = (
        "logger",
        "dataset.download",
        "dataset.duplicates",
        "dataset.find_named_face",
        "dataset.max_left_out",
        "dataset.obtain",
        "dataset.queries_per_person",
    )

    gallery: InputPath
    descriptor: dict[str, Any]
    named: bool | None
    forget: OutputPath | None
    false_accept_rate: float | None


def index(cfg: IndexConfig) -> Result:
    """Index the photos under `cfg.dataset.root` into the face gallery file `cfg.gallery`.

    If `cfg.forget` is set, the photos under that directory are then removed from the gallery, not
    from the disk. The result has the photo and face counts.
    """
    dataset = cfg.dataset
    is_directory = dataset.layout == "folders" and not dataset.pattern
    require(
        is_directory and (dataset.root or cfg.forget),
        "`faceprobe index` needs a directory of photos. Set dataset=folder dataset.root=DIR, "
        "without dataset.layout or dataset.pattern.",
    )
    require(
        dataset.min_images == 1 and not dataset.exclude,
        "`faceprobe index` reads every photo under dataset.root, and cannot filter them. Remove "
        "dataset.min_images and dataset.exclude.",
    )
    stored = cfg.context.stored_model
    has_training_record = stored and (stored.checkpoint or stored.trained_images)
    gallery = Gallery(
        cfg.gallery,
        build_embedder_spec(cfg, cfg.descriptor),
        config_dir=cfg.context.catalog,
        model_dir=cfg.model_dir,
        cache=cfg.cache,
        inference=build_inference_config(cfg),
        trained_images=stored.trained_images if stored and has_training_record else None,
    )
    report = IndexReport()
    if dataset.root:
        report = gallery.index(
            dataset.root,
            named=cfg.named,
            cropped=dataset.cropped,
            person_level=dataset.person_level,
            people=dataset.people,
            false_accept_rate=cfg.false_accept_rate,
        )
    # Erasing comes last, so that a root that has only moved is not embedded again.
    if cfg.forget:
        report = replace(report, forgotten=report.forgotten + gallery.forget(cfg.forget))

    counts = {name: value for name, value in vars(report).items() if isinstance(value, int)}
    counts |= {
        "left_out": len(report.excluded),
        "poor": len(report.low_quality),
        "faces": len(gallery),
    }
    group_photos = [(face.path, IDENTITY_MISMATCH_REASON) for face in report.unmatched]
    group_photos += [(face.path, f"a guess: the {cfg.crop.choose} face") for face in report.guessed]
    low_quality = [(face.path, *map(round, face.box)) for face in report.low_quality]
    csv_tables = {
        "poor.csv": pd.DataFrame(low_quality, columns=["path", *Box._fields]),
        "group_photos.csv": pd.DataFrame(group_photos, columns=["path", "doubt"]),
    }
    inputs = {"counts": counts, "left_out": report.excluded, "group_photos": group_photos}
    spec = JobSpec({"dataset": dataset.name}, inputs=inputs)
    with open_job(cfg, spec, gpu_name=get_gpu_name(cfg.device)) as job:
        results = write_counts(cfg, job, spec, counts)
        write_excluded_images(job, report.excluded)
        for name, table in csv_tables.items():
            write_csv(job.directory / name, table)
        job.finish()
    caption = "The photos and identities in this directory, and the faces in the whole gallery:"
    summary: list[Table | str] = [Table("", caption, [counts]), *_iter_index_notes(report, gallery)]
    summary += [str(gallery.threshold), f"Gallery: {cfg.gallery}", f"Files: {job.directory}"]
    return Result(job.directory, results, summary)


def _iter_index_notes(report: IndexReport, gallery: Gallery) -> Iterator[str]:
    if names := gallery.names:
        displayed = ", ".join(map(repr, names[:_MAX_DISPLAYED_IDENTITIES]))
        ellipsis = ", ..." * (len(names) > _MAX_DISPLAYED_IDENTITIES)
        yield f"The gallery's identities: {displayed}{ellipsis}"
    if faces := report.low_quality:
        yield (
            f"In {format_count(len(faces), 'photo')}, the main face is too blurred, small or dark "
            f"to recognise, so it is never matched. One is at {format_box_position(faces[0].box)} "
            f"in {faces[0].path}. The other faces are still used. poor.csv lists these photos."
        )
    if faces := report.unmatched:
        yield (
            f"In {format_count(len(faces), 'group photo')}, such as {faces[0].path}, no face "
            "matches the directory's identity, so none is labeled. group_photos.csv lists them: "
            "move them, or crop them to that identity."
        )
    if faces := report.guessed:
        yield (
            f"In {format_count(len(faces), 'group photo')}, such as {faces[0].path}, the label "
            f"went to the {gallery.spec.crop.choose} face unchecked. To verify it, add a sharp "
            "photo of that identity alone. group_photos.csv lists them."
        )
    if report.hidden:
        yield (
            f"{report.hidden:,} photos in empty subdirectories are hidden until they reappear. To "
            "erase them, delete those directories or set forget=DIR."
        )
    if sum(image.reason == NO_FACE_REASON for image in report.excluded) > 0.1 * len(gallery):
        yield "If the images with no detected face are tight crops, set dataset.cropped=true."
