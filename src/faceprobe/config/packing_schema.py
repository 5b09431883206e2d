"""The settings of `faceprobe pack`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from faceprobe.config.base_schema import ExpandedPath, OneOrMany, OutputPath
from faceprobe.config.nodes import ConfigGroups, ConfigNode
from faceprobe.config.schemas import DataConfig
from faceprobe.config.unused_settings import UnusedSetting, declare_unused
from faceprobe.data.packing.encoding import FaceEncoder
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.packed_pairs import has_aligned_images
from faceprobe.data.sources.pair_formats import is_self_contained
from faceprobe.data.sources.pairs import is_bin_format
from faceprobe.errors import require
from faceprobe.field_traits import INPUT_PATH, Trait

# These belong to the job that reads the packed file. A job's config.yaml has these values.
_UNSET_MODEL_SETTINGS = {
    "checkpoint": None,
    "backbone": None,
    "illumination": asdict(Illumination()),
}
_IMAGE_FILE_KEYS = ("splits", "dataset.duplicates", "dataset.cropped", "dataset.find_named_face")


class PackConfig(DataConfig):
    """The settings of `faceprobe pack`. `conf/pack.yaml` describes them."""

    unused_keys = ("seed", "logger", "dataset.crop", "dataset.queries_per_person")

    backbone: None
    file: OutputPath
    overwrite: Annotated[bool, Trait.UNHASHED]
    image_size: Annotated[int, Field(ge=16, le=1024)]
    image_format: Literal["jpeg", "png"]
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] | None
    pairs: Annotated[ExpandedPath | None, INPUT_PATH]
    disjoint_from: Annotated[OneOrMany[ExpandedPath], INPUT_PATH]
    splits: OneOrMany[Literal["train", "val", "test", "gallery", "probe"]]

    @classmethod
    def resolve_before_model(cls, config: ConfigNode, groups: ConfigGroups) -> None:
        """Check `file`, refuse the settings of a model, and fill in the default crop method."""
        require(
            Path(str(config["file"])).suffix in (".rec", ".bin"),
            "`faceprobe pack` needs file=DIR/train.rec for a data set, or file=NAME.bin for a "
            f"list of pairs{f', not file={config["file"]}' if config['file'] else ''}.",
        )
        for key, unset in _UNSET_MODEL_SETTINGS.items():
            require(
                config.setdefault(key, None) in (None, unset),
                f"`faceprobe pack` takes no {key}. Set it in the job that reads the packed file.",
            )
        dataset = DatasetConfig("", layout=config["dataset"].get("layout", "folders"))
        is_aligned = dataset.is_packed or dataset.is_sharded
        if config["pairs"] and is_bin_format(path := Path(str(config["pairs"])).expanduser()):
            is_aligned = has_aligned_images(path)
        if config["crop"].get("method") in (None, "auto"):
            config["crop"]["method"] = "none" if is_aligned else "yunet"

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and those for another kind of source or of file."""
        yield from super().iter_unused_settings()
        if self.image_format != "jpeg":
            yield UnusedSetting("jpeg_quality", "image_format is not jpeg", ["image_format"])
        if self.writes_pairs:
            keys = "disjoint_from", "dataset.min_images", *_IMAGE_FILE_KEYS
            yield from declare_unused(keys, "a .bin file has every pair of its list", ["file"])
            if self.pairs and self.pairs.is_file() and is_self_contained(self.pairs):
                yield UnusedSetting("dataset.root", f"{self.pairs} has its own images", ["pairs"])
            return
        yield UnusedSetting("pairs", "file does not end in .bin", ["file"])
        if not self.reads_image_files:
            reason = f"dataset={self.dataset.name} does not consist of image files"
            yield from declare_unused(_IMAGE_FILE_KEYS, reason, ["dataset"])

    @property
    def reads_image_files(self) -> bool:
        """Whether `dataset` is image files, instead of RecordIO, tar shards or a `Dataset`."""
        return not (self.dataset.is_packed or self.dataset.is_sharded)

    @property
    def writes_pairs(self) -> bool:
        """Whether `file` is a `.bin` file of pairs, instead of a RecordIO file."""
        return is_bin_format(self.file)

    @property
    def encoder(self) -> FaceEncoder:
        """The object that encodes each face as these settings specify."""
        return FaceEncoder(self.image_size, self.image_format, self.jpeg_quality)
