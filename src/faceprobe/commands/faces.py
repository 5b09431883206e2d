"""Creates the objects that load face images, from a command's `dataset` and `crop` settings."""

from faceprobe.config.schemas import DataConfig, ModelConfig
from faceprobe.data.packed import PackedDataset
from faceprobe.data.packed_scan import PackedReader
from faceprobe.data.preprocessing.crop_cache import CropCache
from faceprobe.data.preprocessing.cropping import Cropper
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.map_style import MapStyleReader
from faceprobe.data.sources.recordio import RecordIOReader
from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import require
from faceprobe.evaluation.data_source import DataSource
from faceprobe.models.components import ComponentSpec, iter_nested_targets
from faceprobe.runs.user_code import compute_code_version
from faceprobe.storage.digests import compute_digest


def build_data_source(cfg: DataConfig, trained_images: TrainedImages | None = None) -> DataSource:
    """Return a `DataSource` that loads and crops the images of `cfg.dataset`.

    `trained_images` identifies a model's training images, which are excluded from evaluation.
    """
    crop_cache = CropCache(Cropper(cfg.crop, cfg.model_dir), cfg.cache)
    return DataSource(
        cfg.dataset,
        crop_cache,
        cfg.illumination,
        cfg.data_dir,
        cfg.model_dir,
        cfg.seed,
        TrainedImages() if trained_images is None else trained_images,
    )


def uses_default_crop(cfg: ModelConfig) -> bool:
    """Return whether the face cropping method is a default, so it may vary with the data set.

    The result is false if the user set `crop.method`, in `cfg` or for the saved model being loaded,
    or if a data set is a RecordIO file, whose faces are already aligned.
    """
    stored, members = cfg.context.stored_model, getattr(cfg, "datasets", None) or {}
    datasets = getattr(cfg, "dataset", None), *members.values()
    if any(dataset and dataset.layout == "recordio" for dataset in datasets):
        return False  # A model trained on aligned faces requires them.
    return "crop.method" in cfg.context.derived_keys and (not stored or stored.crop_was_default)


def load_packed_dataset(cfg: DataConfig, dataset: DatasetConfig) -> PackedDataset:
    """Load `dataset`, a RecordIO file or a custom PyTorch `Dataset`, with the settings in `cfg`.

    Unreadable images are omitted, however many there are.
    """
    return PackedDataset.load(open_packed_reader(cfg, dataset), cfg.illumination, cfg.cache)


def open_packed_reader(cfg: DataConfig, dataset: DatasetConfig) -> PackedReader:
    """Open `dataset`, a RecordIO file or a custom `Dataset`, with the `data_dir` of `cfg`."""
    reader: PackedReader
    if node := dataset.source:
        definition = compute_digest(
            node, list(map(compute_code_version, iter_nested_targets(node)))
        )
        instance = ComponentSpec.from_node("data set", dataset.name, node).build()
        reader = MapStyleReader(instance, definition)
    else:
        reader = RecordIOReader(dataset.resolve_root(cfg.data_dir))
    require(len(reader), f"dataset={dataset.name} has no images.")
    return reader
