"""Defines the `dataset` settings, and lists the labeled images of the data set that they select."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from faceprobe.data.records import EXCLUDE_PATTERN_REASON, ExcludedImage, Record
from faceprobe.data.sources.identity_directories import label_by_directory
from faceprobe.data.sources.layouts import (
    find_records_by_pattern,
    is_excluded,
    list_files,
    list_images,
)
from faceprobe.data.sources.manifest import read_manifest
from faceprobe.data.sources.synthetic import SyntheticConfig, generate_synthetic_records
from faceprobe.data.sources.tinyface import find_tinyface_records
from faceprobe.errors import require, require_choice
from faceprobe.field_traits import INPUT_PATH, UNHASHED_TEXT, Trait
from faceprobe.storage.downloads import Download

TEMPLATE_LAYOUT = "ijb"
SHARD_LAYOUT = "webdataset"
_PACKED_LAYOUTS = ("recordio", "map_style")
_LAYOUTS = (
    *("folders", "manifest", "synthetic", "tinyface"),
    *(TEMPLATE_LAYOUT, SHARD_LAYOUT, *_PACKED_LAYOUTS),
)
_POOLING_WEIGHTS = ("magnitude", "detector_score")


@dataclass(frozen=True)
class DatasetConfig:
    """Where a data set is stored, how it is labeled, and which of its images are used.

    Attributes:
        name: The data set's name in result tables and reports.
        root: The data set's directory or file. Default: `<data_dir>/<name>`.
        layout: The storage format: `folders` (a tree of image files), `manifest` (a CSV file of
            paths and identities), `synthetic` (generated faces), `tinyface` (its test set), `ijb`
            (InsightFace's packaging of IJB-B or IJB-C), `webdataset` (tar shards), `recordio` (an
            MXNet `.rec` file) or `map_style` (the PyTorch `Dataset` in `source`).
        pattern: A regex whose group `identity` extracts the label from an image's path, for data
            sets without one directory per identity. See `find_records_by_pattern`.
        person_level: The depth of the identity directories, where 1 means directly under `root`.
            None infers it from the directory tree.
        people: An alternative to `person_level`: the directories under `root` whose subdirectories
            are identities.
        exclude: A regex. Images whose relative paths contain a match are omitted.
        min_images: Identities with fewer images than this are omitted.
        duplicates: `drop` keeps one of the files that have identical pixels, and groups similar
            images. `keep` does neither.
        crop: The default face detection and cropping method for this data set, as the name of a
            config in the `crop` group.
        cropped: Whether the images are already face crops. If True, an image with no detected face
            is used whole; if False, it is omitted. None infers it from the detected face sizes.
        find_named_face: Whether to use face recognition to select, in a photo with several faces,
            the face that belongs to the labeled identity. Ignored if `paper_counts` is set.
        max_left_out: The largest fraction of the images that may be unusable, such as unreadable or
            without a detected face. Above it, loading raises `UserError`.
        queries_per_person: The number of images of each identity to use as retrieval queries. None
            uses all the images.
        pooling_weights: For the `ijb` layout, what an image's weight in its template is
            proportional to: any of `magnitude` (its embedding's L2 norm) and `detector_score`.
        paper_counts: [image count, identity count] as published, for comparison with the loaded
            data. None for a data set that is not a published benchmark.
        download: The archive to download if `root` is None and the default directory is empty.
        obtain: Instructions for getting the data, shown when it is not found.
        synthetic: The size and the seed of the generated data, for the `synthetic` layout.
        source: The Hydra `_target_` and the constructor arguments of a custom PyTorch `Dataset`.
    """

    name: Annotated[str, Trait.TEXT]
    root: Annotated[str | None, INPUT_PATH] = None
    layout: str = "folders"
    pattern: Annotated[str | None, Trait.TEXT] = None
    person_level: Annotated[int | None, Trait.UNHASHED] = None
    people: Annotated[list[str] | None, UNHASHED_TEXT] = None
    exclude: Annotated[str | None, Trait.TEXT] = None
    min_images: int = 1
    duplicates: str = "drop"
    crop: str = "none"
    cropped: bool | None = None
    find_named_face: bool = True
    max_left_out: Annotated[float, Trait.UNHASHED] = 0.3
    queries_per_person: int | None = None
    pooling_weights: Annotated[list[str] | None, Trait.UNHASHED_IF_NULL] = None
    paper_counts: Annotated[list[int] | None, Trait.UNHASHED] = None
    download: Annotated[Download | None, Trait.UNHASHED] = None
    obtain: Annotated[str, Trait.UNHASHED] = "Set dataset.root to the directory that contains it."
    synthetic: SyntheticConfig | None = None
    source: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require_choice("dataset.layout", self.layout, _LAYOUTS)
        require_choice("dataset.duplicates", self.duplicates, ("drop", "keep"))
        for weight in self.pooling_weights or ():
            require_choice("dataset.pooling_weights", weight, _POOLING_WEIGHTS)
        is_directory_tree = self.layout == "folders"
        is_applicable = {
            "synthetic": self.layout == "synthetic",
            "root": self.layout != "synthetic",
            "pattern": is_directory_tree,
            "exclude": self.layout in ("folders", "manifest"),
            "pooling_weights": self.has_templates,
            "person_level": is_directory_tree and not self.pattern,
            "people": is_directory_tree and not self.pattern,
        }
        for key in is_applicable:
            require(
                is_applicable[key] or getattr(self, key) is None,
                f"dataset.{key} does not apply to dataset={self.name}, which has "
                f"dataset.layout={self.layout}{' and a dataset.pattern' if self.pattern else ''}. "
                f"Remove dataset.{key} from the command line or the config file.",
            )
        require(
            not (self.is_packed or self.is_sharded or self.has_templates) or self.min_images == 1,
            f"dataset.min_images does not apply to dataset={self.name}, because "
            f"dataset.layout={self.layout} cannot filter identities. Remove "
            f"dataset.min_images={self.min_images}.",
        )

    @property
    def is_packed(self) -> bool:
        """Whether the data set is a RecordIO file or a PyTorch `Dataset`, instead of image files.

        Its images are then read by index on demand, and are not cached as face crops.
        """
        return self.layout in _PACKED_LAYOUTS

    @property
    def is_sharded(self) -> bool:
        """Whether the data set is WebDataset tar shards, which can only be read in sequence."""
        return self.layout == SHARD_LAYOUT

    @property
    def has_templates(self) -> bool:
        """Whether the data set is scored by templates, each of which pools several images."""
        return self.layout == TEMPLATE_LAYOUT

    def resolve_root(self, data_dir: Path) -> Path:
        """Return the data set's path: `root` if it is set, and otherwise `data_dir / name`.

        If that default directory is missing or empty, the archive in `download`, if any, is
        downloaded and extracted first. Raises `UserError` if the path does not exist.
        """
        root = Path(self.root).expanduser() if self.root else data_dir / self.name
        if self.download and not self.root:
            existing_files = list_files(root) if root.is_dir() else []
            if set(existing_files) <= {self.download.filename}:
                self.download.unpack(root)
        require(root.exists(), f"There is no directory or file at {root}. {self.obtain}")
        return root


def find_records(
    dataset: DatasetConfig, data_dir: Path
) -> tuple[list[Record], list[ExcludedImage]]:
    """List the images of `dataset` with their identity labels, without decoding them.

    `data_dir` is the parent of the data set's directory if `dataset.root` is not set.

    Returns:
        A `Record` (path and label) for each image, before `dataset.min_images` is applied, and the
        files that were skipped, each with a reason.
    """
    require(
        not dataset.is_packed,
        f"dataset={dataset.name} has dataset.layout={dataset.layout}, which is supported only for "
        "train and inspect. For other commands, use a data set of image files, such as "
        "dataset=folder or dataset=manifest.",
    )
    require(
        not dataset.is_sharded,
        f"dataset={dataset.name} consists of tar shards, which allow no random access. Convert "
        "them with `faceprobe pack file=DIR/train.rec`, and use dataset=recordio dataset.root=DIR.",
    )
    require(
        not dataset.has_templates,
        f"dataset={dataset.name} consists of templates, which only verify and identify score.",
    )
    if dataset.layout == "synthetic":
        return generate_synthetic_records(dataset.synthetic or SyntheticConfig()), []
    root = dataset.resolve_root(data_dir)
    if dataset.layout == "manifest":
        records, excluded = read_manifest(root)
        records = _apply_exclude_pattern(records, dataset.exclude, excluded)
    elif dataset.layout == "tinyface":
        records, excluded = find_tinyface_records(root)
    elif dataset.pattern:
        records, excluded = find_records_by_pattern(root, dataset.pattern, dataset.exclude)
    else:
        records, excluded = _find_records_by_directory(root, dataset)
    hint = (
        " If each identity has its own subdirectory, set dataset=folder." if dataset.pattern else ""
    )
    require(
        records, f"Found no images for dataset={dataset.name} under {root}.{hint}\n{dataset.obtain}"
    )
    return records, excluded


def filter_by_min_images(records: list[Record], dataset: DatasetConfig) -> list[Record]:
    """Return the `records` of the identities that have at least `dataset.min_images` images."""
    image_counts = Counter(record.identity for record in records)
    selected = [record for record in records if image_counts[record.identity] >= dataset.min_images]
    require(
        selected,
        f"No identity has {dataset.min_images} or more images in dataset={dataset.name}. Set "
        "dataset.min_images to a smaller value.",
    )
    return selected


def _find_records_by_directory(
    root: Path, dataset: DatasetConfig
) -> tuple[list[Record], list[ExcludedImage]]:
    names, excluded = list_images(root)
    unlabeled = [Record(root, name, "") for name in names]
    names = [record.name for record in _apply_exclude_pattern(unlabeled, dataset.exclude, excluded)]
    candidates = label_by_directory(root, names, dataset.person_level, dataset.people)
    records = [record for record in candidates if record.identity]
    # A user who sets dataset.people intends to omit the other directories.
    is_data_loss = not dataset.people
    excluded += [
        ExcludedImage(record.name, "not in an identity's directory", is_data_loss)
        for record in candidates
        if not record.identity
    ]
    require(
        records or not candidates,
        f"No image under {root} is in an identity's directory. Set dataset.root to a directory "
        "with one subdirectory for each identity, or label the images with dataset=manifest.",
    )
    return records, excluded


def _apply_exclude_pattern(
    records: list[Record], pattern: str | None, excluded: list[ExcludedImage]
) -> list[Record]:
    """Return the image `records` whose relative paths do not match the regex `pattern`.

    The paths that match are appended to `excluded`. A `pattern` of None matches no path.
    """
    names = dict.fromkeys(record.name for record in records if is_excluded(record.name, pattern))
    excluded += [ExcludedImage(name, EXCLUDE_PATTERN_REASON, is_data_loss=False) for name in names]
    return [record for record in records if record.name not in names]
