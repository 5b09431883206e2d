"""Measures how often a gallery of LFW accepts impostors, on clean and on degraded photos."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import faceprobe
from benchmarks.harness import find_dataset_directory, print_header, print_row
from faceprobe.cli.process import prepare_process
from faceprobe.data.degradations import (
    adjust_exposure,
    apply_gaussian_blur,
    apply_jpeg_compression,
    apply_motion_blur,
    apply_occlusion,
    reduce_resolution,
    rotate_image,
    sample_motion_kernel,
)
from faceprobe.data.images import Photo, as_rgb, read_photo, to_network_input
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.preprocessing.cropping import Crop
from faceprobe.data.preprocessing.sharpness import is_blurred
from faceprobe.data.records import Box
from faceprobe.gallery.calibration import fit_threshold
from faceprobe.gallery.quality import compute_degraded_centroids
from faceprobe.gallery.recognizer import Recognizer
from faceprobe.gallery.store import GalleryStore, StoredFaces
from faceprobe.storage.cache import Cache

type Degradation = Callable[[np.ndarray, np.random.Generator], np.ndarray]

FALSE_ACCEPT_RATE = 0.01
SPLIT_COUNT = 10
DEGRADED_IMPOSTOR_COUNT = 600
SMALL_GALLERY_COUNT, SMALL_GALLERY_IDENTITIES, SMALL_GALLERY_PHOTOS = 40, 10, 5
BATCH_SIZE = 32
# The sizes are for LFW, whose photos are 250 pixels wide and whose faces are 100.
DEGRADATIONS: dict[str, Degradation] = {
    "Blurred, sigma 2": lambda pixels, _: apply_gaussian_blur(pixels, 2),
    "Blurred, sigma 3": lambda pixels, _: apply_gaussian_blur(pixels, 3),
    "Blurred, sigma 5": lambda pixels, _: apply_gaussian_blur(pixels, 5),
    "Motion blur of 15 pixels": lambda pixels, generator: apply_motion_blur(
        pixels, sample_motion_kernel(15, generator)
    ),
    "Faces 16 pixels wide": lambda pixels, _: reduce_resolution(pixels, 0.16),
    "Dark and noisy": lambda pixels, generator: adjust_exposure(pixels, 0.12, 3, generator),
    "Upside down": lambda pixels, _: rotate_image(pixels, 180),
    "JPEG quality 3": lambda pixels, _: apply_jpeg_compression(pixels, 3),
    "Eyes occluded": lambda pixels, _: apply_occlusion(pixels, Box(80, 100, 91, 29)),
    "Overexposed": lambda pixels, generator: adjust_exposure(pixels, 4, 0, generator),
    "Pixelated": lambda pixels, _: reduce_resolution(pixels, 0.2, cv2.INTER_NEAREST),
    "Mouth occluded": lambda pixels, _: apply_occlusion(pixels, Box(80, 135, 91, 46)),
}


class Predictions(NamedTuple):
    """For each of Q queries, the accepted identity or "", and whether its quality is too low."""

    identities: np.ndarray
    is_low_quality: np.ndarray


class GallerySimulator:
    """Decides as a MobileFaceNet gallery does, on any subset of already embedded faces."""

    def __init__(self, cache_directory: Path) -> None:
        self.model = faceprobe.load("mobilefacenet", ["device=cpu"])
        self.centroids = compute_degraded_centroids(self.model, Cache(cache_directory))

    def predict_identities(
        self, enrolled: StoredFaces, queries: StoredFaces
    ) -> tuple[Predictions, float]:
        """Search `enrolled` for `queries`. Returns the predictions and the fitted threshold."""
        recognizer = Recognizer(enrolled, self.model.spec, self.centroids)
        good = select_faces(enrolled, np.flatnonzero(~recognizer.is_low_quality))
        threshold = fit_threshold(
            good.vectors, good.identities, "cosine", FALSE_ACCEPT_RATE, self.model.spec.calibration
        )
        self_indices = [np.empty(0, int)] * len(queries.ids)
        decisions = list(
            recognizer.classify_faces(
                queries.vectors, queries.is_blurred, self_indices, 1, threshold
            )
        )
        accepted = (decision.accepted_candidate for decision in decisions)
        identities = [enrolled.identities[match.face_index] if match else "" for match in accepted]
        is_low_quality = [decision.is_low_quality for decision in decisions]
        return Predictions(np.array(identities), np.array(is_low_quality)), threshold.value

    def compute_rates(
        self, faces: StoredFaces, enrolled: np.ndarray, impostors: np.ndarray, probes: np.ndarray
    ) -> list[float]:
        """Return the impostors' accept and low-quality rates, the probes' hit rate, the threshold.

        Args:
            faces: All the faces, which the other arguments index.
            enrolled: The faces in the gallery.
            impostors: Queries whose identity is not enrolled.
            probes: Queries whose identity is enrolled.
        """
        queries = select_faces(faces, np.r_[impostors, probes])
        predictions, threshold = self.predict_identities(select_faces(faces, enrolled), queries)
        count = len(impostors)
        is_accepted = predictions.identities[:count] != ""
        is_low_quality = predictions.is_low_quality[:count]
        is_correct = predictions.identities[count:] == queries.identities[count:]
        return [is_accepted.mean(), is_low_quality.mean(), is_correct.mean(), threshold]

    def degrade_faces(
        self, faces: StoredFaces, paths: np.ndarray, indices: np.ndarray, degrade: Degradation
    ) -> tuple[StoredFaces, np.ndarray]:
        """Embed some faces again. Returns all faces, and the indices that are now undetected.

        Args:
            faces: All the faces.
            paths: The photo of each face.
            indices: The faces to degrade. Each index also seeds its degradation.
            degrade: Applied to the whole photo, before detection.
        """

        def crop_degraded(index: int) -> Crop:
            pixels = as_rgb(read_photo(Path(paths[index])).pixels)
            degraded = degrade(pixels, np.random.default_rng(index))
            return self.model.cropper.crop_subject(Photo(degraded))

        crops = list(map_in_threads(crop_degraded, indices))
        inputs = np.stack([to_network_input(crop.pixels, 112) for crop in crops])
        batches = np.split(inputs, range(BATCH_SIZE, len(inputs), BATCH_SIZE))
        vectors, blur_flags = faces.vectors.copy(), faces.is_blurred.copy()
        vectors[indices] = np.concatenate([self.model.embedder(batch)[0] for batch in batches])
        blur_flags[indices] = [is_blurred(crop.pixels) for crop in crops]
        undetected = indices[[not crop.is_detected for crop in crops]]
        return faces._replace(vectors=vectors, is_blurred=blur_flags), undetected


def select_faces(faces: StoredFaces, indices: np.ndarray) -> StoredFaces:
    """Return the subset of `faces` at `indices`."""
    columns = (
        [column[index] for index in indices] if isinstance(column, list) else column[indices]
        for column in faces
    )
    return StoredFaces(*columns)


def print_mean_rates(label: str, rates: list[list[float]]) -> None:
    """Print a row called `label` with the mean of `rates`, each a result of `compute_rates`."""
    accepted, low_quality, identified, threshold = np.mean(rates, axis=0)
    print_row(
        label, f"{accepted:.2%}", f"{low_quality:.1%}", f"{identified:.1%}", f"{threshold:.3f}"
    )


def measure_small_galleries(
    simulator: GallerySimulator, faces: StoredFaces, indices: np.ndarray
) -> list[list[float]]:
    """Return the rates of galleries too small to fit a threshold.

    Args:
        simulator: Decides the searches.
        faces: All the faces.
        indices: The faces to sample from. Each identity that is not enrolled gives one impostor.
    """
    labels = np.array(faces.identities)[indices]
    identities, first, counts = np.unique(labels, return_index=True, return_counts=True)
    probe_count = 2
    photo_count = SMALL_GALLERY_PHOTOS + probe_count
    eligible, rates = identities[counts >= photo_count], []
    for generator in map(np.random.default_rng, range(SMALL_GALLERY_COUNT)):
        selected = generator.choice(eligible, SMALL_GALLERY_IDENTITIES, replace=False)
        samples = np.array(
            [generator.permutation(indices[labels == name])[:photo_count] for name in selected]
        )
        probes, enrolled = (part.ravel() for part in np.hsplit(samples, [probe_count]))
        impostors = indices[first[~np.isin(identities, selected)]]
        rates.append(simulator.compute_rates(faces, np.sort(enrolled), impostors, probes))
    return rates


def measure_gallery(gallery_path: Path) -> None:
    """Print the table for the LFW gallery at `gallery_path`.

    An enrolled identity with several photos holds one out as a probe. Bystanders are enrolled too.
    """
    store, simulator = GalleryStore(gallery_path), GallerySimulator(gallery_path.parent)
    faces = store.read_visible_faces()
    paths = np.array([face.path for face in store.describe_faces(faces.ids)])
    is_labeled = np.array(faces.identities) != ""
    identities, labels = np.unique([Path(path).parent.name for path in paths], return_inverse=True)
    print_header(
        "Photos", "Impostors accepted", "Impostors too poor", "Probes identified", "Threshold"
    )
    rates = []
    for generator in map(np.random.default_rng, range(SPLIT_COUNT)):
        is_enrolled = (generator.permutation(len(identities)) < len(identities) // 2)[labels]
        subjects = generator.permutation(np.flatnonzero(is_enrolled & is_labeled))
        _, first, counts = np.unique(labels[subjects], return_index=True, return_counts=True)
        probes = subjects[first[counts > 1]]
        impostors = np.flatnonzero(~is_enrolled & is_labeled)
        enrolled = np.flatnonzero(is_enrolled & ~np.isin(paths, paths[probes]))
        rates.append(simulator.compute_rates(faces, enrolled, impostors, probes))
    print_mean_rates("Clean", rates)

    # The settings were tuned on the identities with even labels, so the rest use only odd ones.
    held_out = np.flatnonzero((labels % 2 == 1) & is_labeled)
    rates = measure_small_galleries(simulator, faces, held_out)
    print_mean_rates(f"Clean, {SMALL_GALLERY_IDENTITIES} identities enrolled", rates)

    enrolled = np.flatnonzero(labels % 4 == 1)
    subjects = np.flatnonzero(faces.is_subject)
    first_subjects = subjects[np.unique(labels[subjects], return_index=True)[1]]
    impostors = first_subjects[labels[first_subjects] % 4 == 3][:DEGRADED_IMPOSTOR_COUNT]
    degraded_indices = np.r_[enrolled[is_labeled[enrolled]][::10], impostors]
    for name, degrade in DEGRADATIONS.items():
        degraded, undetected = simulator.degrade_faces(faces, paths, degraded_indices, degrade)
        predictions, threshold = simulator.predict_identities(
            select_faces(degraded, np.setdiff1d(enrolled, undetected)),
            select_faces(degraded, np.setdiff1d(impostors, undetected)),
        )
        accepted = np.sum(predictions.identities != "") / len(impostors)
        low_quality = predictions.is_low_quality.sum() / len(impostors)
        print_row(name, f"{accepted:.2%}", f"{low_quality:.1%}", "", f"{threshold:.3f}")


def main() -> None:
    """Index LFW into a temporary gallery, and print the table."""
    prepare_process()
    if lfw := find_dataset_directory("lfw"):
        with tempfile.TemporaryDirectory() as directory:
            gallery_path = Path(directory, "lfw.db")
            faceprobe.Gallery(gallery_path).index(lfw)
            measure_gallery(gallery_path)
