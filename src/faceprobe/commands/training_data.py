"""Loads and splits the data set for `faceprobe train`, and loads its verification benchmarks."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from faceprobe.commands.faces import build_data_source, load_packed_dataset
from faceprobe.commands.pair_lists import (
    load_dataset_config,
    resolve_pair_lists,
    validate_distinct_names,
)
from faceprobe.commands.training_splits import split_member
from faceprobe.config.training_schema import TrainConfig
from faceprobe.data.faces import check_excluded_fraction
from faceprobe.data.image_dataset import ImageDataset
from faceprobe.data.packed import PackedDataset
from faceprobe.data.packed_splits import VALIDATION_FRACTION
from faceprobe.data.shared_images import Faces, drop_shared_images, exclude_images, find_copies
from faceprobe.data.sources.datasets import DatasetConfig, filter_by_min_images, find_records
from faceprobe.data.split_config import SplitConfig, estimate_training_size
from faceprobe.data.splits import Split
from faceprobe.data.trained_images import TrainedImages
from faceprobe.data.union import UnionDataset
from faceprobe.errors import require
from faceprobe.evaluation.verification import VerificationProtocol
from faceprobe.models.heads.base import build_head, get_head_class
from faceprobe.training.protocol_callback import Benchmark

log = logging.getLogger(__name__)
_MAX_BENCHMARK_OVERLAP = 0.01  # As a fraction of a pair list's images.


@dataclass(frozen=True)
class TrainingData:
    """The data set of a training job, its split, and the verification benchmarks to evaluate on.

    Attributes:
        faces: The whole data set, or the union of several, before splitting.
        split: The indices into `faces` of the training, validation and held-out images.
        trained_images: The record of training images that is saved in checkpoints, so that
            evaluation can exclude them.
        benchmarks: The verification pair lists in the `pairs` setting, loaded, by name. They
            contain no image from `trained_images`.
    """

    faces: ImageDataset
    split: Split
    trained_images: TrainedImages
    benchmarks: dict[str, Benchmark]


def load_training_data(cfg: TrainConfig) -> TrainingData:
    """Load and split the data sets of `cfg`, and load the pair lists in `cfg.pairs`."""
    _validate_split_settings(cfg)
    stored, datasets = cfg.context.stored_model, cfg.datasets or {cfg.dataset.name: cfg.dataset}
    trained_images = stored.trained_images if stored else TrainedImages()
    loaded = {name: _load_faces(cfg, dataset) for name, dataset in datasets.items()}
    parts, splits = {}, []
    for name, member in drop_shared_images(loaded, cfg.cache).items():
        parts[name], split, trained_images = split_member(
            cfg, datasets[name], member, trained_images
        )
        splits.append(split)
    faces: ImageDataset = next(iter(parts.values()))
    if cfg.datasets:
        faces = union = UnionDataset(parts)
        split = union.combine_splits(splits)
    if _has_size_limit(cfg):
        _validate_training_size(cfg, len(split.train), len(np.unique(faces.labels[split.train])))
    benchmarks = _load_benchmarks(cfg, trained_images)
    for name, benchmark in benchmarks.items():
        for note in benchmark.inputs.notes:
            log.warning("%s: %s", name, note)
    return TrainingData(faces, split, trained_images, benchmarks)


def _validate_split_settings(cfg: TrainConfig) -> None:
    if all(dataset.is_packed for dataset in cfg.list_datasets()):
        supported = ["all", 1 - VALIDATION_FRACTION]
        if "split.train" not in cfg.context.overrides:  # Even its default value would be ignored.
            supported.append(SplitConfig.train)
        require(
            cfg.split.train in supported and not (cfg.split.held_out or cfg.split.folds),
            f"dataset={cfg.dataset.name} is a RecordIO file or a custom Dataset, for which only "
            "split.seed, split.test and split.train=all apply. Remove the other split settings.",
        )


def _load_faces(cfg: TrainConfig, dataset: DatasetConfig) -> Faces:
    if dataset.is_packed:
        faces = load_packed_dataset(cfg, dataset)
        check_excluded_fraction(faces, dataset)
        return _exclude_benchmark_images(cfg, faces)
    if _has_size_limit(cfg):  # Estimated from the file names, before any image is decoded.
        records = filter_by_min_images(find_records(dataset, cfg.data_dir)[0], dataset)
        _validate_training_size(cfg, *estimate_training_size(records, cfg.split))
    return replace(build_data_source(cfg), dataset=dataset).load_faces()


def _exclude_benchmark_images(cfg: TrainConfig, faces: PackedDataset) -> Faces:
    """Return `faces` without the few images that are also in a pair list of `cfg.pairs`.

    Sets that were collected from the web can share photos with a benchmark, and a record cannot be
    deleted as a file can. A list that overlaps by more is left for `_load_benchmarks` to refuse.
    """
    reasons: dict[int, str] = {}
    for name, benchmark in _load_benchmarks(cfg, TrainedImages()).items():
        listed = benchmark.inputs.faces
        nearest, _ = find_copies(faces, listed, cfg.cache)
        indices = np.flatnonzero(nearest >= 0)
        if len(np.unique(nearest[indices])) <= _MAX_BENCHMARK_OVERLAP * len(listed):
            reasons |= dict.fromkeys(indices.tolist(), f"in the pair list {name}")
    return exclude_images(faces, reasons)


def _load_benchmarks(cfg: TrainConfig, trained_images: TrainedImages) -> dict[str, Benchmark]:
    """Load each verification pair list in `cfg.pairs`, by name, excluding `trained_images`.

    The faces are cropped as in `faceprobe verify`. The training set's `dataset.root` is not used to
    locate them.
    """
    source, benchmarks = build_data_source(cfg, trained_images), {}
    configs = resolve_pair_lists(cfg, cfg.pairs, load_dataset_config(cfg, "lfw"))
    validate_distinct_names(configs)
    for name, path, dataset, crop in configs:
        cropper = replace(source.crop_cache.cropper, settings=crop)
        crop_cache = replace(source.crop_cache, cropper=cropper)
        protocol = VerificationProtocol(path, training_crop_method=cfg.crop.method)
        inputs = protocol.load_inputs(replace(source, dataset=dataset, crop_cache=crop_cache))
        benchmarks[name] = Benchmark(protocol, inputs)
    return benchmarks


def _has_size_limit(cfg: TrainConfig) -> bool:
    return get_head_class(cfg.head.to_spec("head").factory).has_size_limit


def _validate_training_size(cfg: TrainConfig, image_count: int, identity_count: int) -> None:
    build_head(cfg.head.to_spec("head"), 1, identity_count).validate_training_size(image_count)
