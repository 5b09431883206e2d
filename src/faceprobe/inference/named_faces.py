"""Uses face recognition to find the labeled identity in data set photos with several faces."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from faceprobe.data.images import to_network_input
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.preprocessing.crop_cache import CropCache, Sample
from faceprobe.data.preprocessing.cropping import Crop
from faceprobe.data.records import Box
from faceprobe.inference.calibration import MOBILEFACENET_CALIBRATION
from faceprobe.inference.embedder import Embedder, InferenceConfig
from faceprobe.inference.embedder_spec import EmbedderSpec
from faceprobe.inference.labeling_rule import compute_majority_matches, select_named_face
from faceprobe.matching.search import nearest

_BATCH_SIZE = 16
_THRESHOLD = MOBILEFACENET_CALIBRATION.max_threshold


class NamedFaceFinder:
    """Finds the face of the labeled identity in multi-face photos, with pretrained MobileFaceNet.

    It does not use the model that is being trained or evaluated, so all models get the same crops.

    Args:
        crop_cache: Provides the cached face crops and the face detector.
        model_dir: The directory with MobileFaceNet's weights.
    """

    def __init__(self, crop_cache: CropCache, model_dir: Path) -> None:
        spec = EmbedderSpec.create_default(None, model_dir, crop_cache.cache)
        self._crop_cache = crop_cache
        self._embedder = Embedder(spec.model, [spec.descriptor], InferenceConfig(device="cpu"))

    def find_named_faces(
        self, group_photos: Sequence[Sample], references: Sequence[Sample]
    ) -> list[tuple[bool, Box | None]]:
        """Find one identity's face in each of `group_photos`, which are photos with several faces.

        `references` are single-face photos of that identity. Returns an (is_found, box) pair per
        photo. `box` is the matching face's bounding box, or None if no face matches or if the
        sample is already cropped to the matching face.

        Returns:
            For each photo, whether a face matches, and its box unless it is the sample's crop.
        """
        load_crop = self._crop_cache.load_crop
        reference_vectors = self._embed_crops([load_crop(sample) for sample in references])

        def compute_distances(crops: list[np.ndarray]) -> np.ndarray:
            vectors = self._embed_crops(crops)
            return nearest(vectors, reference_vectors, len(references), "cosine")[0]

        # The cached crop usually matches, and then the photo need not be decoded again.
        distances = compute_distances([load_crop(sample) for sample in group_photos])
        unresolved = np.flatnonzero(~compute_majority_matches(distances, _THRESHOLD)).tolist()
        unresolved_photos = [group_photos[index] for index in unresolved]
        crops_by_photo = list(map_in_threads(self._crop_all_faces, unresolved_photos))
        results: list[tuple[bool, Box | None]] = [(True, None)] * len(group_photos)
        for index, crops in zip(unresolved, crops_by_photo, strict=True):
            distances = compute_distances([crop.pixels for crop in crops])
            face_index = select_named_face(distances, _THRESHOLD)
            results[index] = face_index is not None, crops[face_index].box if face_index else None
        return results

    def _crop_all_faces(self, sample: Sample) -> list[Crop]:
        return self._crop_cache.cropper.crop_all_faces(sample.record.read_photo())

    def _embed_crops(self, crops: list[np.ndarray]) -> np.ndarray:
        inputs = (to_network_input(crop, self._embedder.input_size) for crop in crops)
        batches = batched(inputs, _BATCH_SIZE, strict=False)
        return np.concatenate([self._embedder(np.stack(batch))[0] for batch in batches])
