"""Loading of the image pairs of a face verification benchmark, such as LFW, and their crops."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from faceprobe.data.faces import FaceDataset
from faceprobe.data.preprocessing.crop_cache import CropCache
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.records import Record
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.layouts import normalize_name
from faceprobe.data.sources.pair_formats import read_pair_list
from faceprobe.data.sources.pairs import PairList
from faceprobe.errors import UserError
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class PairDataset:
    """The P image pairs of a face verification benchmark whose images are both readable.

    Attributes:
        faces: The face crops. An image that is in several pairs appears once.
        pairs: Each pair's two image names, whether both show one identity, and its cross-validation
            fold.
        pair_indices: (P, 2) the indices in `faces` of each pair's two images.
        excluded_pair_count: The number of pairs dropped because an image is unreadable.
    """

    faces: FaceDataset
    pairs: PairList
    pair_indices: np.ndarray
    excluded_pair_count: int

    def compute_fingerprint(self) -> str:
        """Return a digest that identifies these verification pairs, independently of file paths.

        It covers the images' pixels, the genuine/impostor labels, the cross-validation folds and
        any landmarks or face boxes that the pair list or a manifest supplies.
        """
        samples = self.faces.samples
        images = [[samples[index].pixel_digest for index in pair] for pair in self.pair_indices]
        annotations = filter(None, (item.record.landmarks or item.record.box for item in samples))
        return compute_digest(
            images, self.pairs.is_genuine.tolist(), self.pairs.folds.tolist(), *annotations
        )

    def list_attributes(self) -> pd.DataFrame:
        """Return the text attributes of the P pairs, such as a demographic group, as columns.

        An attribute is a column of the pair list, or a property of each image: either two columns
        of the list, such as `sex1` and `sex2`, or a column of a manifest. If the two images differ
        in such a property, the pair's value is "".
        """
        columns = {name: np.array(cells, object) for name, cells in self.pairs.attributes.items()}
        images = pd.DataFrame([sample.record.attributes for sample in self.faces.samples])
        image_columns = {name: images[name].to_numpy()[self.pair_indices.T] for name in images}
        for name in [name[:-1] for name in columns if name.endswith("1")]:
            if f"{name}2" in columns:
                image_columns[name.rstrip("_")] = np.stack([columns[name + side] for side in "12"])
        shared = {name: np.where(a == b, a, "") for name, (a, b) in image_columns.items()}
        return pd.DataFrame(shared | columns, range(len(self.pair_indices)), dtype=object)

    def count_overlap(self, identities: Collection[str]) -> tuple[int, int]:
        """Return how many of the named `identities` these pairs show, and in how many pairs.

        An image shows an identity if its label, one of its two innermost directories or its file
        name less the number is that name. Letter case, spaces and underscores are ignored.
        """
        if not (keys := set(map(get_identity_key, identities))):
            return 0, 0
        matches = [keys & list_identity_keys(sample.record) for sample in self.faces.samples]
        has_match = np.array(list(map(bool, matches)))
        return len(set().union(*matches)), int(has_match[self.pair_indices].any(axis=1).sum())


def load_pair_dataset(
    path: Path,
    dataset: DatasetConfig,
    data_dir: Path,
    crop_cache: CropCache,
    illumination: Illumination,
) -> PairDataset:
    """Read the face verification pair list at `path`, and crop the faces in its images.

    Duplicate images are kept, and an image with no detected face is used uncropped.

    Args:
        path: The list, in any format that `read_pair_list` reads.
        dataset: Locates the images. Up to its `max_left_out` fraction of the pairs may be dropped
            because an image is unreadable.
        data_dir: The directory that contains the data set if `dataset.root` is not set.
        crop_cache: Crops the images.
        illumination: The illumination normalization applied to each crop when it is loaded.
    """
    pairs, record_pairs = read_pair_list(path, dataset, data_dir)
    records = dict.fromkeys(record for pair in record_pairs for record in pair)
    samples, unreadable = crop_cache.prepare_samples(sorted(records, key=lambda item: item.name))
    indices = {sample.record: index for index, sample in enumerate(samples)}
    is_usable = np.array([first in indices and second in indices for first, second in record_pairs])
    excluded_count = int((~is_usable).sum())
    if excluded_count / len(is_usable) > dataset.max_left_out:
        example = record_pairs[0][0].root / unreadable[0].path
        raise UserError(
            f"{excluded_count} of {len(is_usable)} pairs have an image that cannot be used, such "
            f"as {example} ({unreadable[0].reason}). That is more than the fraction "
            f"dataset.max_left_out={dataset.max_left_out:g}. Fix the images, or remove their pairs "
            f"from {path}."
        )
    usable_pairs = PairList(
        list(compress(pairs.names, is_usable)),
        pairs.is_genuine[is_usable],
        pairs.folds[is_usable],
        attributes={
            name: list(compress(cells, is_usable)) for name, cells in pairs.attributes.items()
        },
    )
    pair_indices = [[indices[item] for item in pair] for pair in compress(record_pairs, is_usable)]
    faces = FaceDataset(samples, crop_cache, illumination, excluded=tuple(unreadable))
    return PairDataset(faces, usable_pairs, np.array(pair_indices), excluded_count)


def get_identity_key(name: str) -> str:
    """Return the identity `name` in a form that ignores letter case, spaces and underscores."""
    return normalize_name(name.replace("_", " ")).casefold()


def list_identity_keys(record: Record) -> set[str]:
    """Return the `get_identity_key` of each name that the identity in `record` may have."""
    path = PurePosixPath(record.name)
    names = record.identity, *path.parent.parts[-2:], re.sub(r"_?\d+$", "", path.stem)
    return set(map(get_identity_key, filter(None, names)))
