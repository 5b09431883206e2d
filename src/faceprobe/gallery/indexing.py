"""Updates a gallery file to reflect the photos added, modified, moved or deleted in a directory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from faceprobe.data.images import UnreadableImageError
from faceprobe.data.records import NO_FACE_REASON, ExcludedImage
from faceprobe.gallery.roots import DirectoryListing, Root, is_under_directory
from faceprobe.gallery.store import GalleryStore, StoredFace, StoredPhoto
from faceprobe.inference.photos import PHOTO_BATCH_SIZE, Face, PhotoResult
from faceprobe.progress import track_progress
from faceprobe.storage.cache import Cache
from faceprobe.storage.digests import compute_file_sha256, get_file_signature

type EmbedFunction = Callable[[Sequence[Path]], Iterator[PhotoResult]]


@dataclass(frozen=True)
class IndexReport:
    """The changes and problems from indexing one directory of photos into a gallery.

    The integer fields are written to `results.csv`.

    Attributes:
        embedded: The number of new or modified photos on which face detection and embedding ran.
        moved: The number of moved or copied photos, whose stored embeddings were reused.
        unchanged: The number of photos with the same path and content as before.
        forgotten: The number of photos erased from the gallery.
        hidden: The number of stored photos whose directory currently has no photos, as with an
            unmounted drive. They stay in the gallery, but searches skip them.
        people: The number of identities in this directory.
        excluded: The files that are unreadable, have no detected face, or are not images.
        low_quality: The main faces of photos (one per photo) whose image quality is too low for
            recognition.
        unmatched: The main faces of labeled multi-face photos in which no face matches single-face
            photos of the labeled identity. These faces are left unlabeled.
        guessed: The main faces of labeled multi-face photos whose identity has no usable
            single-face photo to compare with. These faces keep the label, unverified.
    """

    embedded: int = 0
    moved: int = 0
    unchanged: int = 0
    forgotten: int = 0
    hidden: int = 0
    people: int = 0
    excluded: list[ExcludedImage] = field(default_factory=list)
    low_quality: list[StoredFace] = field(default_factory=list)
    unmatched: list[StoredFace] = field(default_factory=list)
    guessed: list[StoredFace] = field(default_factory=list)


def synchronize_directory(
    store: GalleryStore,
    embed: EmbedFunction,
    listing: DirectoryListing,
    absent_roots: Sequence[Root],
    cache: Cache,
) -> IndexReport:
    """Update the photos in a gallery file to match a directory, and return the change counts.

    New and modified photos are embedded, moved photos keep their embeddings, and deleted photos are
    erased. Missing photos whose directory now has no photos, as with an unmounted drive, are kept
    but hidden from searches.

    Args:
        store: The gallery to update.
        embed: Yields the faces of each photo in a list of paths.
        listing: The directory's current contents.
        absent_roots: Other indexed directories that are now missing or empty. Their photos may have
            moved to this directory.
        cache: The cache from which the entries of deleted photos are erased.
    """
    stored = {photo.path: photo for photo in store.list_photos()}
    unchanged, changed, excluded = _detect_changes(listing.photos, stored)
    _update_metadata(store, unchanged, stored)
    moved, new = _copy_moved_photos(store, changed, stored)

    live_digests = {photo.sha256 for photo in unchanged + changed}
    missing_paths = [
        path
        for path in stored
        if is_under_directory(path, listing.directory) and path not in listing.photos
    ]
    hidden_paths = listing.find_unavailable_paths(
        [path for path in missing_paths if stored[path].sha256 not in live_digests]
    )
    if to_hide := [stored[path] for path in hidden_paths if not stored[path].is_hidden]:
        updates = [photo._replace(is_hidden=True) for photo in to_hide]
        store.update_photos(updates, affects_search=True)
    deleted_paths = [path for path in missing_paths if path not in hidden_paths]

    stale_paths = []
    for root in absent_roots:
        paths = _find_stale_paths(root, stored, live_digests)
        stale_paths += paths
        relocated = _relocate_hidden_photos(store, [stored[path] for path in paths], root, listing)
        hidden_paths |= {photo.path for photo in relocated}
        live_digests |= {photo.sha256 for photo in relocated}
    modified_paths = [photo.path for photo in new if photo.path in stored]
    if obsolete_paths := deleted_paths + stale_paths + modified_paths:
        digests = {stored[path].sha256 for path in obsolete_paths} - live_digests
        delete_photos(store, obsolete_paths, digests, cache)
    lost_count = sum(stored[path].sha256 not in live_digests for path in stale_paths)

    unreadable = _embed_and_store_photos(store, embed, new)
    undetected = [
        ExcludedImage(path, NO_FACE_REASON)
        for path in store.list_undetected_paths()
        if path in listing.photos
    ]
    return IndexReport(
        embedded=len(new) - len(unreadable),
        moved=len(moved),
        unchanged=len(unchanged),
        forgotten=len(deleted_paths) + lost_count,
        hidden=len(hidden_paths),
        people=len(set(listing.photos.values()) - {""}),
        excluded=excluded + unreadable + undetected + listing.excluded,
    )


def delete_photos(
    store: GalleryStore, paths: Sequence[str], digests: set[str], cache: Cache
) -> None:
    """Erase the photos at `paths` from a gallery file, and their derived data from the disk cache.

    Args:
        store: The gallery file.
        paths: The photos to delete from `store`.
        digests: The SHA-256 digests of the files whose derived entries are deleted from `cache`.
        cache: The disk cache of data computed from images, such as crops and embeddings.
    """
    # The cache comes first, so that after a crash the gallery still lists what to erase.
    cache.delete_derived_entries(digests)
    store.delete_photos(paths)


def _detect_changes(
    identities: dict[str, str], stored: dict[str, StoredPhoto]
) -> tuple[list[StoredPhoto], list[StoredPhoto], list[ExcludedImage]]:
    """Compare the photo files on disk with the gallery's `stored` photos, by content digest.

    `identities` maps each file's path to its identity label. Returns three lists: the unchanged
    photos, the new or modified photos, and the unreadable files.
    """
    unchanged: list[StoredPhoto] = []
    changed: list[StoredPhoto] = []
    unreadable = []
    for path, identity in track_progress(identities.items(), "Detecting changes", len(identities)):
        previous = stored.get(path)
        try:
            signature = get_file_signature(Path(path))
            if previous and signature and previous.signature == signature:
                sha256 = previous.sha256
            else:
                sha256 = compute_file_sha256(Path(path))
        except OSError as error:
            unreadable.append(ExcludedImage(path, f"cannot be read: {error.strerror}"))
            continue
        photo = StoredPhoto(path, signature, sha256, identity)
        (unchanged if previous and previous.sha256 == sha256 else changed).append(photo)
    return unchanged, changed, unreadable


def _update_metadata(
    store: GalleryStore, unchanged: list[StoredPhoto], stored: dict[str, StoredPhoto]
) -> None:
    """Update the database rows of the `unchanged` photos whose metadata differs from `stored`.

    The metadata is the file signature (inode, size and timestamps), the identity label, and whether
    the photo is hidden from searches.
    """
    if updates := [photo for photo in unchanged if photo != stored[photo.path]]:
        affects_search = any(
            photo != stored[photo.path]._replace(signature=photo.signature) for photo in updates
        )
        store.update_photos(updates, affects_search=affects_search)


def _copy_moved_photos(
    store: GalleryStore, changed: list[StoredPhoto], stored: dict[str, StoredPhoto]
) -> tuple[list[StoredPhoto], list[StoredPhoto]]:
    """Store each `changed` photo that duplicates a `stored` photo by copying its face embeddings.

    Returns the photos that were stored in this way, and the photos that still need to be embedded.
    """
    changed_paths = {photo.path for photo in changed}
    sources = {photo.sha256: path for path, photo in stored.items() if path not in changed_paths}
    moved = [photo for photo in changed if photo.sha256 in sources]
    for batch in batched(moved, PHOTO_BATCH_SIZE, strict=False):
        copies = [(photo, store.read_photo_faces(sources[photo.sha256])) for photo in batch]
        store.put_photos(copies)
    return moved, [photo for photo in changed if photo.sha256 not in sources]


def _find_stale_paths(
    root: Root, stored: dict[str, StoredPhoto], live_digests: set[str]
) -> list[str]:
    """Return the stored photo paths to delete under `root`, an indexed directory that is missing.

    A photo counts as moved if its SHA-256 digest is in `live_digests`, the digests of the files
    being indexed. If more than half of the photos have moved, all paths under `root` are returned;
    otherwise only those of the moved photos.
    """
    paths = [path for path in stored if is_under_directory(path, root.path)]
    moved_paths = [path for path in paths if stored[path].sha256 in live_digests]
    return paths if 2 * len(moved_paths) > len(paths) else moved_paths


def _relocate_hidden_photos(
    store: GalleryStore, photos: list[StoredPhoto], root: Root, listing: DirectoryListing
) -> list[StoredPhoto]:
    """Copy the hidden `photos` of the moved directory `root` to paths under `listing.directory`.

    A photo is hidden from searches while its directory has no photos, as with an unmounted drive.
    It is copied only if that also holds at its new path. Returns the new photo records.
    """
    sources = {
        str(listing.directory / Path(photo.path).relative_to(root.path)): photo
        for photo in photos
        if photo.is_hidden
    }
    copies = [
        (sources[path]._replace(path=path), store.read_photo_faces(sources[path].path))
        for path in listing.find_unavailable_paths(sources)
    ]
    if copies:
        store.put_photos(copies)
    return [photo for photo, _ in copies]


def _embed_and_store_photos(
    store: GalleryStore, embed: EmbedFunction, photos: list[StoredPhoto]
) -> list[ExcludedImage]:
    """Detect and embed the faces in `photos`, and write them to `store`, one transaction a batch.

    Returns the photos that could not be decoded, which are not stored.
    """
    results = track_progress(embed([Path(photo.path) for photo in photos]), "Indexing", len(photos))
    pending: list[tuple[StoredPhoto, list[Face]]] = []
    unreadable = []
    for photo, faces in zip(photos, results, strict=True):
        if isinstance(faces, UnreadableImageError):
            unreadable.append(ExcludedImage(photo.path, str(faces)))
            continue
        # A photo with no face is stored too, so that it is not searched again.
        pending.append((photo, faces))
        if len(pending) == PHOTO_BATCH_SIZE:
            store.put_photos(pending)
            pending = []
    if pending:
        store.put_photos(pending)
    return unreadable
