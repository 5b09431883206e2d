"""Loads the configured data set as face images or as verification pairs."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from faceprobe.data.faces import FaceDataset, check_excluded_fraction, load_face_dataset
from faceprobe.data.pair_dataset import PairDataset, load_pair_dataset
from faceprobe.data.preprocessing.crop_cache import CropCache
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.pair_formats import locate_default_pairs
from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import require
from faceprobe.inference.group_photos import assign_group_photo_labels, log_unverified_labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSource:
    """Loads a data set's face images or verification pairs, cropped and normalized.

    Attributes:
        dataset: The `dataset` section of the configuration, which says where the images are.
        crop_cache: Crops each image to its face, and caches the crops.
        illumination: The lighting normalization that is applied to each face crop.
        data_dir: The directory that contains the data set's directory, unless `dataset.root` is
            set.
        model_dir: The directory with the weights of the face recognition model that determines
            which face in a multi-face photo belongs to the labeled identity.
        seed: The random seed for evaluation protocols that sample images.
        trained_images: Recognizes the evaluated model's training images, so that they are not
            scored.
    """

    dataset: DatasetConfig
    crop_cache: CropCache
    illumination: Illumination
    data_dir: Path
    model_dir: Path
    seed: int = 0
    trained_images: TrainedImages = field(default_factory=TrainedImages)

    def load_unchecked_faces(self) -> FaceDataset:
        """Load the data set's usable face images, dropping any number of unusable ones.

        Unlike `load_faces`, it does not enforce `dataset.max_left_out`, the maximum dropped
        fraction.
        """
        faces = load_face_dataset(self.dataset, self.crop_cache, self.illumination, self.data_dir)
        return assign_group_photo_labels(faces, self.dataset, self.model_dir)

    def load_faces(self) -> FaceDataset:
        """Load the data set's usable face images, including any that the model was trained on.

        Raises:
            UserError: No image is usable, or the fraction of unusable images (for example,
                unreadable or without a detected face) exceeds `dataset.max_left_out`.
        """
        faces = self.load_unchecked_faces()
        check_excluded_fraction(faces, self.dataset)
        log_unverified_labels(faces, self.dataset)
        return faces

    def load_unseen_faces(self) -> FaceDataset:
        """Load the data set's usable face images, except those that the model was trained on."""
        all_faces = self.load_faces()
        faces = all_faces.drop_samples(self.trained_images.compute_seen_face_mask(all_faces))
        require(
            len(faces),
            f"The model was trained on every usable image of dataset={self.dataset.name}, so none "
            "remains to evaluate on. Use another data set, or set include_trained=true to score "
            "the training images.",
        )
        if seen_count := len(all_faces) - len(faces):
            log.info("Excluding the %s images that the model was trained on.", f"{seen_count:,}")
        elif self.trained_images:
            log.info("The model was trained on no image of dataset=%s.", self.dataset.name)
        return faces

    def load_pairs(self, path: Path | None = None) -> PairDataset:
        """Load a verification pair list, and the face images that it refers to.

        If `path` is None, the official pair list of the data set is used. Only LFW, CFP and
        RFW have one.
        """
        path = path or locate_default_pairs(self.dataset, self.data_dir)
        return load_pair_dataset(
            path, self.dataset, self.data_dir, self.crop_cache, self.illumination
        )
