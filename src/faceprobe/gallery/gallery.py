"""The `Gallery` class, which stores the face embeddings of photos in one file and searches them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from faceprobe.data.images import UnreadableImageError
from faceprobe.data.records import NO_FACE_REASON
from faceprobe.data.sources.layouts import list_images
from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import require
from faceprobe.gallery.answers import Answer, Match
from faceprobe.gallery.calibration import Threshold, fit_threshold
from faceprobe.gallery.identities import fold_name
from faceprobe.gallery.indexing import IndexReport, delete_photos, synchronize_directory
from faceprobe.gallery.lookup import build_answers, build_matches
from faceprobe.gallery.quality import compute_degraded_centroids
from faceprobe.gallery.recognizer import Recognizer
from faceprobe.gallery.roots import Root, is_under_directory, resolve_root, scan_directory
from faceprobe.gallery.store import GalleryStore, require_gallery_file
from faceprobe.gallery.subjects import update_subjects
from faceprobe.gallery.trained_identities import list_trained_names
from faceprobe.inference.embedder import InferenceConfig
from faceprobe.inference.embedder_spec import EmbedderSpec
from faceprobe.inference.photos import PhotoEmbedder
from faceprobe.matching.thresholds import validate_false_accept_rate
from faceprobe.models.components import StrPath, open_catalog
from faceprobe.storage.cache import Cache
from faceprobe.storage.catalog import Catalog
from faceprobe.storage.directories import get_default_directory

DEFAULT_FALSE_ACCEPT_RATE = 0.01


class Gallery:
    """A searchable database of the faces in directories of photos, stored in one SQLite file.

    If the file does not exist, the first call to `index` creates it.

    Args:
        path: The gallery's SQLite file.
        spec: The model and preprocessing that compute the embeddings. An existing gallery uses the
            ones that it stores, and raises `UserError` if `spec` is incompatible with them. A new
            gallery defaults to MobileFaceNet on faces aligned by the YuNet detector.
        weights: The path of the backbone's pretrained weights file, if it has moved since the
            gallery was created.
        config_dir: The directories with the YAML files of any custom backbone or activation that
            the model uses.
        model_dir: The directory for downloaded weights.
        cache: faceprobe's disk cache. Erasing a photo from the gallery also deletes the cache
            entries computed from that photo.
        inference: The floating-point precision and the device for computing embeddings.
        trained_images: The record of what the model of `spec` was trained on, which `index` reads.
            A fine-tuned model has no match threshold until the gallery is indexed with it once.
    """

    def __init__(
        self,
        path: StrPath,
        spec: EmbedderSpec | None = None,
        *,
        weights: str | None = None,
        config_dir: StrPath | Sequence[StrPath] | Catalog = (),
        model_dir: StrPath | None = None,
        cache: Cache | None = None,
        inference: InferenceConfig | None = None,
        trained_images: TrainedImages | None = None,
    ) -> None:
        self._store, self._catalog = GalleryStore(Path(path).expanduser()), open_catalog(config_dir)
        self._cache = cache or Cache(get_default_directory("cache"))
        model_dir = Path(model_dir or get_default_directory("models"))
        self._is_new = not self._store.path.exists()
        if self._is_new:
            self.spec = spec or EmbedderSpec.create_default(weights, model_dir, self._cache)
        else:
            self.spec = self._load_spec(spec, weights, model_dir)
        self._embedder = PhotoEmbedder(self.spec, model_dir, inference or InferenceConfig())
        self._trained_images = trained_images
        self._cached_recognizer: tuple[str, Recognizer] | None = None

    def __len__(self) -> int:
        """Return the number of faces that a search compares with, or 0 if the file is missing."""
        return self._store.count_faces() if self._store.path.exists() else 0

    @property
    def names(self) -> list[str]:
        """The sorted names of the identities that have at least one labeled face in the gallery."""
        return self._get_recognizer().identity_index.names if len(self) else []

    @property
    def threshold(self) -> Threshold:
        """The distance limits with which searches accept a match, as fitted by `Gallery.index`.

        If the file has no up-to-date threshold, as after interrupted indexing, one is fitted on the
        gallery's faces on each access.
        """
        rate = self._store.get_setting("false_accept_rate") or DEFAULT_FALSE_ACCEPT_RATE
        stored = self._store.get_setting("threshold")
        trained_names = self._store.get_setting("trained_names")
        if trained_names is None and self.spec.model.trained_tensors:
            source = (
                "none, since the gallery does not record which identities its model was trained "
                "on; index it once with checkpoint=, or set threshold= in search"
            )
            return Threshold(None, rate, source)
        if stored and stored["false_accept_rate"] == rate and "margin" in stored:
            return Threshold(**stored)
        if not len(self):
            return Threshold(None, rate, "none, since the gallery has no faces")
        recognizer = self._get_recognizer()
        indices = np.flatnonzero(~recognizer.is_low_quality)
        trained_names = set(trained_names or ())
        return fit_threshold(
            recognizer.faces.vectors[indices],
            [recognizer.faces.identities[index] for index in indices],
            recognizer.distance,
            rate,
            self.spec.calibration,
            is_fine_tuned=not self.spec.is_unmodified_pretrained,
            trained_identities={name for name in self.names if fold_name(name) in trained_names},
        )

    def index(
        self,
        folder: StrPath,
        *,
        named: bool | None = None,
        cropped: bool | None = None,
        person_level: int | None = None,
        people: Sequence[str] | str | None = None,
        false_accept_rate: float | None = None,
    ) -> IndexReport:
        """Add a directory's new and modified photos to the gallery, and erase its deleted ones.

        An argument that is None keeps the value last used for this directory, or for
        `false_accept_rate` the gallery's value. Returns the counts of the changes.

        Args:
            folder: The directory to index.
            named: Whether subdirectory names are identity labels. Each photo's label is assigned to
                one of its faces. If false, all faces are unlabeled. Default: true.
            cropped: Whether the images are already face crops, so that an image with no detected
                face is embedded without cropping instead of being excluded. Default: false.
            person_level: The depth of the directories that are named after identities, where 1
                means the direct children of `folder`. Default: inferred from the directory tree.
            people: Instead of `person_level`, the directories under `folder` whose subdirectories
                are identities.
            false_accept_rate: The target fraction of searches for an identity that is not in the
                gallery that nevertheless return an accepted match. Default: 0.01.
        """
        if false_accept_rate is not None:
            validate_false_accept_rate(false_accept_rate)
        directory, roots = Path(folder).expanduser().resolve(), self._read_roots()
        photo_paths = self._store.list_paths() if any(root.is_absent for root in roots) else []
        previous = resolve_root(directory, roots, photo_paths)
        overrides: dict[str, Any] = {"named": named, "cropped": cropped}
        overrides = {key: value for key, value in overrides.items() if value is not None}
        if person_level is not None or people:  # Setting either one clears the other.
            parents = [people] if isinstance(people, str) else people and list(people)
            overrides = {"named": True, "person_level": person_level, "people": parents} | overrides
        root = replace(previous, **overrides)
        require(
            root == previous or previous.path == str(directory),
            f"Cannot apply {overrides} to {directory}, because it uses the settings of the indexed "
            f"directory that contains it. To change them, index {previous.path} instead.",
        )
        if root.path == str(directory):
            root = replace(root, detection_size=self.spec.crop.detection_size)
        listing = scan_directory(directory, root)
        with self._lock_for_writing():
            if false_accept_rate is not None:
                self._store.set_setting("false_accept_rate", false_accept_rate)
            if root.detection_size != previous.detection_size:
                self._store.delete_photos(listing.photos)
            elif root.cropped and not previous.cropped:
                undetected_paths = self._store.list_undetected_paths()
                self._store.delete_photos(listing.photos.keys() & undetected_paths)
            other_roots = [
                other
                for other in self._read_roots()
                if not Path(other.path).is_relative_to(root.path)
            ]
            self._write_roots([*other_roots, root])
            embed = partial(self._embedder.embed_all_faces, cropped=root.cropped)
            absent_roots = [other for other in other_roots if other.is_absent]
            report = synchronize_directory(self._store, embed, listing, absent_roots, self._cache)
            self._record_trained_names()
            self._finalize_update(absent_roots)
        low_quality, unmatched, guessed = (
            [face for face in self._store.describe_faces(ids) if face.path in listing.photos]
            for ids in (self._get_low_quality_subject_ids(), *self._store.get_unverified_labels())
        )
        return replace(report, low_quality=low_quality, unmatched=unmatched, guessed=guessed)

    def forget(self, folder: StrPath) -> int:
        """Erase the photos under the directory `folder` from the gallery, and return their count.

        Cache entries computed from them are deleted too, but the image files are not. The directory
        need not exist any more.
        """
        directory = Path(folder).expanduser().resolve()
        require_gallery_file(self._store.path)
        with self._lock_for_writing():
            digests = {
                photo.path: photo.sha256
                for photo in self._store.list_photos()
                if is_under_directory(photo.path, directory)
            }
            roots = self._read_roots()
            root_paths = ", ".join(root.path for root in roots)
            require(
                digests,
                f"The gallery has no photo under {directory}, so there is nothing to erase. "
                f"Its indexed directories are: {root_paths or 'none'}.",
            )
            delete_photos(self._store, list(digests), set(digests.values()), self._cache)
            self._finalize_update(roots)
        return len(digests)

    def search(self, query: StrPath, k: int = 5, threshold: float | None = None) -> list[Answer]:
        """Identify each face in the photos at `query` by comparing it with the gallery's faces.

        Returns one `Answer` per detected face, and one per file that is unreadable or has no face.

        Args:
            query: A photo, or a directory of photos.
            k: The number of nearest gallery faces to list. It does not affect the predicted
                identity.
            threshold: The distance below which a match is accepted. If None, the limits that were
                fitted during indexing (`Gallery.threshold`) apply.
        """
        query = Path(query).expanduser()
        require(
            query.exists(),
            f"query={query} does not exist. Set it to a photo or a directory of photos.",
        )
        require(k >= 1, f"k must be 1 or more, not {k}. It is the number of matches to list.")
        names, excluded = list_images(query) if query.is_dir() else ([""], [])
        paths = [query / name for name in names]
        require(paths, f"There are no photos under the query directory {query}.")
        recognizer, resolved_threshold = self._get_recognizer(), self.resolve_threshold(threshold)
        cropped = any(root.cropped for root in self._read_roots())
        photos = list(zip(paths, self._embedder.embed_all_faces(paths, cropped), strict=True))
        queries = [
            (path, face) for path, faces in photos if isinstance(faces, list) for face in faces
        ]
        face_answers = iter(
            build_answers(self._store, recognizer, queries, k, resolved_threshold)
            if queries
            else ()
        )
        answers = []
        for path, faces in photos:
            if isinstance(faces, UnreadableImageError) or not faces:
                answers.append(Answer(str(path), None, [], str(faces or NO_FACE_REASON)))
            else:
                answers += [next(face_answers) for _ in faces]
        answers += [Answer(str(query / item.path), None, [], item.reason) for item in excluded]
        return answers

    def photos_of(self, name: str, threshold: float | None = None) -> list[Match]:
        """Return the gallery's faces of the identity `name`: labeled ones, then recognized ones.

        A recognized face is an unlabeled face that matches a labeled one, and its `distance` is the
        distance between them. `threshold` is the distance below which faces match; None means the
        threshold that was fitted during indexing.
        """
        recognizer = self._get_recognizer()
        identity = recognizer.identity_index.resolve_name(name)
        resolved_threshold = self.resolve_threshold(threshold)
        candidates = recognizer.find_identity_faces(identity, resolved_threshold)
        return build_matches(self._store, recognizer, candidates, resolved_threshold)

    def resolve_threshold(self, threshold: float | None) -> Threshold:
        """Return the `Threshold` for a search: the gallery's fitted one if `threshold` is None.

        Otherwise the result accepts matches below the distance `threshold`, regardless of how near
        other identities are. Raises `UserError` if `threshold` is out of range.
        """
        if threshold is None:
            return self.threshold
        maximum = 2 if self.spec.descriptor.distance == "cosine" else np.inf
        require(
            0 <= threshold <= maximum,
            f"threshold must be a distance from 0 to {maximum}, not {threshold}.",
        )
        return Threshold(threshold, DEFAULT_FALSE_ACCEPT_RATE, "as given", margin=-np.inf)

    def _load_spec(
        self, requested: EmbedderSpec | None, weights: str | None, model_dir: Path
    ) -> EmbedderSpec:
        """Return the model and preprocessing settings that are stored in the gallery file.

        The path of the pretrained weights is updated if they have moved. Raises `UserError` if the
        `requested` settings would produce different embeddings from the stored settings.
        """
        stored = self._store.read_spec(self._catalog)
        backbone = stored.model.backbone
        if requested and requested.model.backbone.weights_sha256 == backbone.weights_sha256:
            weights = requested.model.backbone.weights
        model = stored.model.relocate_weights(weights, model_dir, self._cache)
        stored = replace(stored, model=model)
        if requested is None:
            return stored
        differences = stored.list_differences(requested)
        require(
            not differences,
            f"The gallery {self._store.path} was built with another {' and '.join(differences)} "
            "than the one requested, so their embeddings cannot be compared. To use the gallery's "
            f"{'fine-tuned ' if model.trained_tensors else ''}{backbone.name}, omit the model and "
            "preprocessing settings. Otherwise, index into a new gallery file.",
        )
        return replace(stored, crop=requested.crop)

    def _get_low_quality_subject_ids(self) -> list[int]:
        if not len(self):
            return []
        recognizer = self._get_recognizer()
        faces = recognizer.faces
        return faces.ids[recognizer.is_low_quality & faces.is_subject].tolist()

    def _get_recognizer(self) -> Recognizer:
        """Return a `Recognizer` of the stored faces, which is cached until those faces change."""
        revision = self._store.get_setting("revision")
        if self._cached_recognizer is None or self._cached_recognizer[0] != revision:
            faces = self._store.read_visible_faces()
            require(
                len(faces.ids),
                f"The gallery {self._store.path} has no faces to search. Add a directory of photos "
                "with `faceprobe index`.",
            )
            centroids = compute_degraded_centroids(self._embedder, self._cache)
            self._cached_recognizer = revision, Recognizer(faces, self.spec, centroids)
        return self._cached_recognizer[1]

    def _read_roots(self) -> list[Root]:
        stored = self._store.get_setting("roots") if self._store.path.exists() else None
        return [Root(**fields) for fields in stored or ()]

    def _write_roots(self, roots: list[Root]) -> None:
        self._store.set_setting("roots", [asdict(root) for root in roots])

    @contextmanager
    def _lock_for_writing(self) -> Iterator[None]:
        path = self._store.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                self._store.create_database(self.spec)
            elif self._is_new:
                differences = self._store.read_spec(self._catalog).list_differences(self.spec)
                require(
                    not differences,
                    f"Another process has created the gallery {path} with a different "
                    f"{' and '.join(differences)}. Use the same settings, or a new gallery file.",
                )
            self._is_new = False
            self._store.prepare_for_writing(self.spec)
            yield

    def _record_trained_names(self) -> None:
        """Store the names of the model's training identities, and drop an outdated threshold."""
        if self._trained_images is None or self.spec.is_unmodified_pretrained:
            return
        stored = self._store.get_setting("trained_names")
        names = list_trained_names(self._store.list_photos(), self._trained_images)
        if stored is None or not names.issubset(stored):
            self._store.set_setting("threshold", None)
            self._store.set_setting("trained_names", sorted(names.union(stored or ())))

    def _finalize_update(self, removable_roots: list[Root]) -> None:
        """Update the data that depends on the gallery's faces, after photos were added or erased.

        This removes each of `removable_roots` that has no stored photos from the list of indexed
        directories, assigns the label of each photo with several faces to one face, and stores a
        current match threshold.
        """
        paths = self._store.list_paths() if removable_roots else []
        empty_roots = [
            root
            for root in removable_roots
            if not any(is_under_directory(path, root.path) for path in paths)
        ]
        self._write_roots([root for root in self._read_roots() if root not in empty_roots])
        threshold, calibration = self.threshold, self.spec.calibration
        # Any change of the faces deletes the stored threshold.
        if len(self) and not self._store.get_setting("threshold"):
            # A group photo is compared with a few references, and not with the whole gallery.
            max_distance = calibration.max_threshold if calibration else threshold.value
            if max_distance and update_subjects(self._store, self._get_recognizer(), max_distance):
                threshold = self.threshold
        self._store.set_setting("threshold", asdict(threshold))
