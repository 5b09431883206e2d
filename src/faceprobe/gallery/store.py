"""Reads and writes a gallery's SQLite file, in transactions so that a crash cannot corrupt it."""

import json
import os
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
from safetensors import SafetensorError

from faceprobe.data.records import Box
from faceprobe.errors import CorruptFileError, UserError, require
from faceprobe.gallery.schema import (
    APPLICATION_ID,
    FORMAT_VERSION,
    SCHEMA,
    compute_face_checksum,
    compute_photo_checksum,
    migrate_from_format_1,
)
from faceprobe.inference.embedder_spec import EmbedderSpec
from faceprobe.inference.photos import Face
from faceprobe.models.initial_weights import compute_tensors_sha256
from faceprobe.storage.atomic import write_atomically
from faceprobe.storage.catalog import Catalog

_RECOVERY_HINT = " Restore it from a backup, or index the photos into a new gallery file."
_FROM_FACES_CLAUSE = "FROM faces LEFT JOIN photos ON photos.id = faces.photo"
_INSERT_PHOTO = "INSERT INTO photos VALUES (NULL, ?, ?, ?, ?, ?, ?)"
_UPDATE_PHOTO = (
    "UPDATE photos SET signature = ?, identity = ?, checksum = ?, is_hidden = ? WHERE path = ?"
)
_INSERT_FACE = (
    "INSERT INTO faces (checksum, vector, photo, is_subject, is_blurred, x, y, width, height) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
)
# These are raised by decoding a value that is corrupt, in a page that SQLite accepts.
_DECODING_ERRORS = (
    json.JSONDecodeError,
    UnicodeDecodeError,
    TypeError,
    struct.error,
    SafetensorError,
)


class StoredPhoto(NamedTuple):
    """A row of a gallery's `photos` table.

    `signature` encodes the file's inode, size and timestamps, to detect changes without hashing it;
    None forces hashing. `sha256` is the digest of the file. `identity` is "" for an unlabeled
    photo. `is_hidden` excludes the photo from searches while its directory is empty.
    """

    path: str
    signature: str | None
    sha256: str
    identity: str
    is_hidden: bool = False


class StoredFace(NamedTuple):
    """A gallery face's photo path, identity label ("" if unlabeled) and bounding box.

    `is_bystander` is true if the photo has an identity label that does not belong to this face.
    """

    path: str
    identity: str
    box: Box
    is_bystander: bool


class StoredFaces(NamedTuple):
    """The embeddings, labels and flags of a gallery's N searchable faces, ordered by database id.

    Attributes:
        ids: (N,) database ids. The faces of a photo are consecutive, with its main face first.
        vectors: (N, D) float32 embeddings.
        identities: Each face's identity label, or "". Only the main face of a photo can have one.
        is_subject: (N,) whether the face is its photo's main face, to which a label would refer.
        is_bystander: (N,) whether the face is unlabeled although its photo has a label.
        is_blurred: (N,) whether the face's crop lacks fine detail.
        is_guessed: (N,) whether the face was given the label of a multi-face photo without
            verification by face recognition.
    """

    ids: np.ndarray
    vectors: np.ndarray
    identities: list[str]
    is_subject: np.ndarray
    is_bystander: np.ndarray
    is_blurred: np.ndarray
    is_guessed: np.ndarray


class UnverifiedLabels(NamedTuple):
    """The labeled multi-face photos in which face recognition could not confirm the identity.

    Each photo is given by the database id of its main face.

    Attributes:
        unmatched_ids: Photos in which no face matches the single-face photos of the labeled
            identity. All their faces are treated as unlabeled.
        guessed_ids: Photos whose identity has no usable single-face photo to compare with. The main
            face keeps the label.
    """

    unmatched_ids: list[int]
    guessed_ids: list[int]


@dataclass(frozen=True)
class GalleryStore:
    """Reads and writes the photos, face embeddings and settings in the SQLite file at `path`.

    Reading a corrupt value raises `CorruptFileError`.
    """

    path: Path

    def create_database(self, spec: EmbedderSpec) -> None:
        """Atomically create a gallery file that holds the model settings `spec` and no photos."""
        with write_atomically(self.path) as temporary_path:
            temporary_path.touch(mode=0o600)  # Face vectors are personal data.
            with closing(sqlite3.connect(temporary_path)) as connection, connection:
                connection.executescript(SCHEMA)
                _write_spec(connection, spec)
                for name, tensor in spec.model.trained_tensors.items():
                    content = safetensors.torch.save({name: tensor.contiguous()})
                    connection.execute("INSERT INTO trained_tensors VALUES (?, ?)", [name, content])

    def read_spec(self, catalog: Catalog) -> EmbedderSpec:
        """Return the model and preprocessing settings with which the gallery's faces are embedded.

        `catalog` resolves the stored backbone and activation names to their configurations.
        """
        with self._open_connection() as connection:
            tensors: dict[str, Any] = {}
            for (content,) in connection.execute("SELECT safetensors FROM trained_tensors"):
                tensors |= safetensors.torch.load(content)
            stored, version = self.get_setting("recipe"), _read_format_version(connection)
            if version != 1:
                self._require_intact(stored["trained_sha256"] == compute_tensors_sha256(tensors))
        return EmbedderSpec.from_stored(stored, tensors, catalog, version)

    def prepare_for_writing(self, spec: EmbedderSpec) -> None:
        """Check the database's integrity, upgrade an old format, and store the settings `spec`."""
        with self._open_connection() as connection:
            status = connection.execute("PRAGMA integrity_check(1)").fetchone()
            self._require_intact(status == ("ok",))
            if _read_format_version(connection) == 1:
                connection.execute("BEGIN")
                migrate_from_format_1(connection)
            _write_spec(connection, spec)

    def get_setting(self, name: str) -> Any:
        """Return the JSON-decoded value of `name` in the `settings` table, or None if absent."""
        with self._open_connection() as connection:
            # A corrupt index could hide a row, so the lookup is checked against a table scan.
            names = {key for (key,) in connection.execute("SELECT name FROM settings NOT INDEXED")}
            row = connection.execute("SELECT json FROM settings WHERE name = ?", [name]).fetchone()
            self._require_intact(all(map(str.isidentifier, names)) and bool(row) == (name in names))
            return row and json.loads(row[0])

    def set_setting(self, name: str, value: Any) -> None:
        """Store the JSON-serializable `value` as the setting `name`."""
        with self._open_connection() as connection:
            _write_setting(connection, name, value)

    def get_unverified_labels(self) -> UnverifiedLabels:
        """Return the face ids of multi-face photos whose identity label could not be verified."""
        return UnverifiedLabels(*self.get_setting("doubts") or ([], []))

    def set_unverified_labels(self, labels: UnverifiedLabels) -> None:
        """Store the face ids of multi-face photos whose identity label could not be verified.

        The next change to the gallery's faces or their labels deletes the stored ids.
        """
        with self._open_write_transaction() as connection:
            _write_setting(connection, "doubts", labels)

    def list_photos(self) -> list[StoredPhoto]:
        """Return every row of the `photos` table, including photos hidden from searches."""
        query = "SELECT path, signature, sha256, identity, checksum, is_hidden FROM photos"
        photos = []
        with self._open_connection() as connection:
            for path, signature, sha256, identity, checksum, hidden in connection.execute(query):
                self._require_intact(checksum == compute_photo_checksum(path, sha256, identity))
                photo = StoredPhoto(os.fsdecode(path), signature, sha256, identity, bool(hidden))
                photos.append(photo)
        return photos

    def list_paths(self) -> list[str]:
        """Return the path of every stored photo, including photos that are hidden from searches."""
        with self._open_connection() as connection:
            return [os.fsdecode(path) for (path,) in connection.execute("SELECT path FROM photos")]

    def list_undetected_paths(self) -> list[str]:
        """Return the paths of the photos in which no face was detected."""
        query = "SELECT path FROM photos WHERE id NOT IN (SELECT photo FROM faces)"
        with self._open_connection() as connection:
            return [os.fsdecode(path) for (path,) in connection.execute(query)]

    def count_faces(self) -> int:
        """Return the number of stored faces, excluding those in photos hidden from searches."""
        with self._open_connection() as connection:
            query = f"SELECT count(*) {_FROM_FACES_CLAUSE} {_build_visibility_clause(connection)}"
            return connection.execute(query).fetchone()[0]

    def put_photos(self, photos: Sequence[tuple[StoredPhoto, Sequence[Face]]]) -> None:
        """Insert each (photo, faces) pair, replacing any stored photo with the same path.

        The first face of each photo is stored as its main face, to which its label refers.
        """
        with self._open_write_transaction() as connection:
            for photo, faces in photos:
                path = os.fsencode(photo.path)
                checksum = compute_photo_checksum(path, photo.sha256, photo.identity)
                row = path, photo.signature, photo.sha256, photo.identity, checksum, photo.is_hidden
                connection.execute("DELETE FROM photos WHERE path = ?", [path])
                photo_id = connection.execute(_INSERT_PHOTO, row).lastrowid
                for index, face in enumerate(faces):
                    # Adding zero turns -0.0 into the 0.0 that SQLite would return.
                    box = (float(value) + 0.0 for value in face.box)
                    columns = photo_id, index == 0, face.is_blurred, *box
                    vector = face.vector.astype("<f4").tobytes()
                    checksum = compute_face_checksum(vector, *columns)
                    connection.execute(_INSERT_FACE, [checksum, vector, *columns])

    def update_photos(self, photos: Sequence[StoredPhoto], *, affects_search: bool) -> None:
        """Update the file signature, identity label and hidden flag of already stored `photos`.

        Set `affects_search` if a label or a hidden flag changes. That discards the stored match
        threshold and makes readers reload the faces.
        """
        open_connection = self._open_write_transaction if affects_search else self._open_connection
        with open_connection() as connection:
            for photo in photos:
                path = os.fsencode(photo.path)
                checksum = compute_photo_checksum(path, photo.sha256, photo.identity)
                values = photo.signature, photo.identity, checksum, photo.is_hidden, path
                connection.execute(_UPDATE_PHOTO, values)

    def delete_photos(self, paths: Iterable[str]) -> None:
        """Delete the database rows of the photos at `paths` and their faces. The files remain."""
        with self._open_write_transaction() as connection:
            parameters = [[os.fsencode(path)] for path in paths]
            connection.executemany("DELETE FROM photos WHERE path = ?", parameters)

    def read_photo_faces(self, path: str) -> list[Face]:
        """Return the stored boxes and embeddings of the faces in photo `path`, main face first."""
        with self._open_connection() as connection:
            rows = list(self._iter_face_rows(connection, "WHERE path = ?", os.fsencode(path)))
        return [
            Face(Box(*box), np.frombuffer(vector, "<f4"), bool(is_blurred))
            for _, _, vector, _, _, is_blurred, *box in rows
        ]

    def read_visible_faces(self) -> StoredFaces:
        """Return the embeddings and labels of all faces, except in photos hidden from searches."""
        ids, buffer, photo_labels, flags = [], bytearray(), [], []
        with self._open_connection() as connection:
            rows = self._iter_face_rows(connection, _build_visibility_clause(connection))
            for face_id, label, vector, _, *columns in rows:
                ids.append(face_id)
                buffer += vector
                photo_labels.append(label)
                flags += columns[:2]
        vectors = np.frombuffer(buffer, "<f4").reshape(len(ids), -1 if ids else 0)
        is_subject, is_blurred = np.array(flags, bool).reshape(-1, 2).T
        unverified = self.get_unverified_labels()
        is_guessed = np.isin(ids, unverified.guessed_ids)
        takes_label = is_subject & ~np.isin(ids, unverified.unmatched_ids)
        is_bystander = np.array(list(map(bool, photo_labels)), bool) & ~takes_label
        identities = [
            label if is_labeled else ""
            for label, is_labeled in zip(photo_labels, takes_label.tolist(), strict=True)
        ]
        return StoredFaces(
            np.array(ids), vectors, identities, is_subject, is_bystander, is_blurred, is_guessed
        )

    def read_subject_digests(self) -> dict[int, str]:
        """Map the database id of each photo's main face to the SHA-256 digest of the photo file."""
        query = f"SELECT faces.id, sha256 {_FROM_FACES_CLAUSE} WHERE is_subject"
        with self._open_connection() as connection:
            return dict(connection.execute(query))

    def find_face_ids_by_sha256(self, digests: Iterable[str]) -> dict[str, list[int]]:
        """Map each SHA-256 file digest in `digests` to the ids of the faces in that file."""
        query = "SELECT faces.id FROM photos JOIN faces ON faces.photo = photos.id WHERE sha256 = ?"
        with self._open_connection() as connection:
            return {
                digest: [face_id for (face_id,) in connection.execute(query, [digest])]
                for digest in digests
            }

    def describe_faces(self, face_ids: Iterable[int]) -> list[StoredFace]:
        """Return the photo path, identity label and bounding box for each id in `face_ids`."""
        faces, unmatched_ids = [], set(self.get_unverified_labels().unmatched_ids)
        with self._open_connection() as connection:
            has_checksums = _read_format_version(connection) > 1
            query = (
                f"SELECT path, sha256, identity, {'photos.checksum' if has_checksums else 'NULL'}, "
                f"is_subject, x, y, width, height {_FROM_FACES_CLAUSE} WHERE faces.id = ?"
            )
            for face_id in face_ids:
                row = connection.execute(query, [int(face_id)]).fetchone()
                require(
                    row,
                    f"The gallery {self.path} was modified during the search. Search again.",
                )
                path, sha256, label, checksum, is_subject, *box = row
                if has_checksums:
                    self._require_intact(checksum == compute_photo_checksum(path, sha256, label))
                identity = label if is_subject and face_id not in unmatched_ids else ""
                faces.append(StoredFace(os.fsdecode(path), identity, Box(*box), identity != label))
        return faces

    def _iter_face_rows(
        self, connection: sqlite3.Connection, where_clause: str = "", *parameters: Any
    ) -> Iterator[Any]:
        """Yield the rows of the `faces` table that satisfy `where_clause`, verifying checksums.

        Each row is (face id, photo's identity label, embedding bytes, photo id, is_subject,
        is_blurred, x, y, width, height).
        """
        has_checksums = _read_format_version(connection) > 1
        checksum, is_blurred = ("faces.checksum", "is_blurred") if has_checksums else (0, 0)
        query = (
            f"SELECT {checksum}, faces.id, identity, vector, photo, is_subject, {is_blurred}, "
            f"x, y, width, height {_FROM_FACES_CLAUSE} {where_clause} ORDER BY faces.id"
        )
        for row in connection.execute(query, parameters):
            # The label is NULL if the face's photo is missing.
            if has_checksums and (row[0] != compute_face_checksum(*row[3:]) or row[2] is None):
                raise CorruptFileError(self.path, _RECOVERY_HINT)
            yield row[1:]

    def _require_intact(self, condition: bool) -> None:
        if not condition:
            raise CorruptFileError(self.path, _RECOVERY_HINT)

    @contextmanager
    def _open_write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection for a transaction that changes the gallery's faces or their labels.

        The transaction also deletes the stored match threshold and the list of unverified labels,
        and sets a new `revision` so that readers reload the faces.
        """
        with self._open_connection() as connection:
            connection.execute("DELETE FROM settings WHERE name IN ('threshold', 'doubts')")
            _write_setting(connection, "revision", os.urandom(8).hex())
            yield connection

    @contextmanager
    def _open_connection(self) -> Iterator[sqlite3.Connection]:
        path = self.path
        require_gallery_file(path)
        try:
            with closing(sqlite3.connect(path, timeout=60)) as connection, connection:
                (application_id,) = connection.execute("PRAGMA application_id").fetchone()
                require(application_id == APPLICATION_ID, f"{path} is not a faceprobe gallery.")
                version = _read_format_version(connection)
                require(
                    version <= FORMAT_VERSION,
                    f"The gallery {path} has format version {version}, but this faceprobe reads "
                    f"versions up to {FORMAT_VERSION}. Install a newer faceprobe.",
                )
                # `secure_delete` overwrites deleted rows, which would otherwise stay in free pages.
                for pragma in ("foreign_keys", "secure_delete", "cell_size_check"):
                    connection.execute(f"PRAGMA {pragma} = ON")
                connection.execute("PRAGMA trusted_schema = OFF")
                yield connection
        except sqlite3.DatabaseError as error:
            raise UserError(f"Cannot use {path} as a gallery: {error}.{_RECOVERY_HINT}") from error
        except _DECODING_ERRORS as error:
            raise CorruptFileError(path, _RECOVERY_HINT) from error


def require_gallery_file(path: Path) -> None:
    """Raise `UserError` if the gallery file `path` does not exist. Its content is not checked."""
    require(path.is_file(), f"There is no gallery at {path}. Create one with `faceprobe index`.")


def _read_format_version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


def _write_setting(connection: sqlite3.Connection, name: str, value: Any) -> None:
    connection.execute("REPLACE INTO settings VALUES (?, ?)", [name, json.dumps(value)])


def _write_spec(connection: sqlite3.Connection, spec: EmbedderSpec) -> None:
    trained_sha256 = compute_tensors_sha256(spec.model.trained_tensors)
    _write_setting(connection, "recipe", spec.to_stored() | {"trained_sha256": trained_sha256})


def _build_visibility_clause(connection: sqlite3.Connection) -> str:
    return "WHERE is_hidden IS NOT 1" if _read_format_version(connection) > 1 else ""
