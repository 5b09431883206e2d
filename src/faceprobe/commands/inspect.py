"""`faceprobe inspect`: counts a data set's images, and lists excluded or questionable ones."""

import numpy as np
import pandas as pd

from faceprobe.commands.faces import build_data_source, load_packed_dataset
from faceprobe.commands.jobs import (
    JobSpec,
    describe_dataset,
    open_job,
    write_counts,
    write_excluded_images,
)
from faceprobe.commands.result import Result
from faceprobe.config.component_schemas import BackboneConfig
from faceprobe.config.nodes import ConfigGroups, ConfigNode, drop_null_values
from faceprobe.config.schemas import DataConfig
from faceprobe.data.copy_detection import find_similar_pairs
from faceprobe.data.faces import FaceDataset, check_excluded_fraction
from faceprobe.data.image_dataset import ImageDataset
from faceprobe.data.records import get_exclusion_category
from faceprobe.data.similarity_groups import find_first_similar_indices
from faceprobe.errors import require
from faceprobe.inference.group_photos import find_group_photo_indices
from faceprobe.reporting.contact_sheets import save_labeled_crops, save_sample_crops
from faceprobe.reporting.tables import Table
from faceprobe.runs.results import write_csv

_MAX_DISPLAYED_ROWS = 20
_MAX_ROWS_PER_REASON = 5
_MAX_DISPLAYED_IDENTITIES = 8
_GROUP_PHOTOS_CAPTION = (
    "Group photos. If group_photos.png shows the wrong face, crop or move that photo"
)


class InspectConfig(DataConfig):
    """The settings of `faceprobe inspect`."""

    unused_keys = ("seed", "logger", "dataset.queries_per_person", "dataset.max_left_out")

    backbone: BackboneConfig | None  # Only selects the crop.

    @classmethod
    def resolve_before_model(cls, config: ConfigNode, groups: ConfigGroups) -> None:
        """Set `config["backbone"]` to None unless the user selected a backbone or a checkpoint.

        Raises `UserError` for `activation` settings, and for backbone options without a backbone.
        """
        require(
            not config.pop("activation", None),
            "`faceprobe inspect` takes no activation settings. Remove them.",
        )
        if config["backbone"] is not None and not groups.is_model_selected(config):
            options = drop_null_values(config["backbone"])
            require(
                not options,
                f"backbone.{next(iter(options), '')} is set, but no backbone is selected. Add "
                "backbone=NAME, or remove that setting.",
            )
            config["backbone"] = None


def inspect(cfg: InspectConfig) -> Result:
    """Report the excluded, near-duplicate, blurred and group photos of `cfg.dataset`."""
    if cfg.dataset.is_packed:
        return _inspect_packed_dataset(cfg)
    faces = build_data_source(cfg).load_unchecked_faces()
    group_indices = find_group_photo_indices(faces, cfg.dataset)
    group_indices.sort(key=lambda index: faces.samples[index].is_recognized)
    spec = describe_dataset(cfg, faces) | JobSpec(inputs={"left_out": faces.excluded})
    with open_job(cfg, spec) as job:
        near_duplicates, blurred = _find_near_duplicates(faces), _list_blurred_images(faces)
        group_photos = _describe_selected_faces(faces, group_indices)
        counts = {"images": len(faces), "identities": len(faces.identities)}
        counts |= {"left_out": len(faces.excluded), "near_duplicates": len(near_duplicates)}
        results = write_counts(cfg, job, spec, counts)
        write_csv(job.directory / "near_duplicates.csv", near_duplicates)
        write_csv(job.directory / "blurred.csv", blurred)
        excluded = write_excluded_images(job, faces.excluded)
        if len(faces):
            save_sample_crops(job.directory / "crops.png", cfg.dataset.name, faces)
        if group_indices:
            write_csv(job.directory / "group_photos.csv", group_photos)
            title = "The face that takes each group photo's label"
            save_labeled_crops(job.directory / "group_photos.png", title, faces, group_indices)
        job.finish()
    if not len(faces):
        check_excluded_fraction(faces, cfg.dataset)

    summary: list[Table | str] = [_build_exclusion_table(excluded)] if len(excluded) else []
    for caption, table in (
        ("Near duplicates, all kept. Grouped ones count as one image", near_duplicates),
        ("Blurred images, kept", blurred),
        (_GROUP_PHOTOS_CAPTION, group_photos),
    ):
        if len(table):
            summary.append(_build_truncated_table(caption, table))
    names = ", ".join(map(repr, faces.identities[:_MAX_DISPLAYED_IDENTITIES]))
    ellipsis = ", ..." * (len(faces.identities) > _MAX_DISPLAYED_IDENTITIES)
    summary += [_build_summary_table(cfg, faces), f"Identities: {names}{ellipsis}"]
    summary += ["crops.png shows the faces.", f"Files: {job.directory}"]
    return Result(job.directory, results, summary)


def _inspect_packed_dataset(cfg: InspectConfig) -> Result:
    faces = load_packed_dataset(cfg, cfg.dataset)
    spec = describe_dataset(cfg, faces) | JobSpec(inputs={"left_out": faces.excluded})
    counts = {"images": len(faces), "identities": len(faces.identities)}
    with open_job(cfg, spec) as job:
        results = write_counts(cfg, job, spec, counts | {"left_out": len(faces.excluded)})
        excluded = write_excluded_images(job, faces.excluded)
        if len(faces):
            save_sample_crops(job.directory / "crops.png", cfg.dataset.name, faces)
        job.finish()
    if not len(faces):
        check_excluded_fraction(faces, cfg.dataset)
    summary: list[Table | str] = [_build_exclusion_table(excluded)] if len(excluded) else []
    summary += [_build_summary_table(cfg, faces), f"Files: {job.directory}"]
    return Result(job.directory, results, summary)


def _build_truncated_table(caption: str, table: pd.DataFrame) -> Table:
    if len(table) > _MAX_DISPLAYED_ROWS:
        caption += f" (the first {_MAX_DISPLAYED_ROWS} of {len(table):,})"
    return Table("", f"{caption}:", table.head(_MAX_DISPLAYED_ROWS).to_dict("records"))


def _build_exclusion_table(excluded: pd.DataFrame) -> Table:
    """Return a table of the `excluded` files, with at most `_MAX_ROWS_PER_REASON` per reason."""
    rows = []
    for reason, group in excluded.groupby(excluded.reason.map(get_exclusion_category), sort=False):
        rows += group.head(_MAX_ROWS_PER_REASON).to_dict("records")
        if (omitted_count := len(group) - _MAX_ROWS_PER_REASON) > 0:
            rows.append({"path": f"... and {omitted_count:,} more", "reason": reason})
    return Table("", "Excluded:", rows)


def _find_near_duplicates(faces: FaceDataset) -> pd.DataFrame:
    """Return the pairs of images that look alike, starting with those that count as one image."""
    groups = find_first_similar_indices(faces.samples).tolist()
    pairs = {(first, index) for index, first in enumerate(groups) if first != index}
    pairs.update(find_similar_pairs([sample.perceptual_hash for sample in faces.samples]))
    names = [sample.record.name for sample in faces.samples]
    rows = [(names[i], names[j], groups[i] == groups[j]) for i, j in sorted(pairs)]
    rows.sort(key=lambda row: not row[2])
    return pd.DataFrame(rows, columns=["path", "other", "grouped"])


def _list_blurred_images(faces: FaceDataset) -> pd.DataFrame:
    indices = [index for index, sample in enumerate(faces.samples) if sample.is_blurred]
    return pd.DataFrame(map(faces.get_name_and_identity, indices), columns=["path", "identity"])


def _describe_selected_faces(faces: FaceDataset, indices: list[int]) -> pd.DataFrame:
    rows = []
    for index in indices:
        status = "recognised" if faces.samples[index].is_recognized else "a guess"
        rows.append((*faces.get_name_and_identity(index), status))
    return pd.DataFrame(rows, columns=["path", "identity", "face"])


def _build_summary_table(cfg: InspectConfig, faces: ImageDataset) -> Table:
    counts = np.bincount(faces.labels, minlength=1)
    row = {
        "dataset": cfg.dataset.name,
        "images": len(faces),
        "identities": len(faces.identities),
        "images per identity": f"{counts.min()} to {counts.max()}, median {np.median(counts):g}",
    }
    rows = [row]
    if cfg.dataset.paper_counts:
        rows.append(dict(zip(row, ["the paper", *cfg.dataset.paper_counts], strict=False)))
    return Table("", "", rows)
