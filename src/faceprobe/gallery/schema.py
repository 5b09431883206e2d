"""The SQLite schema of a gallery file, its row checksums, and migration from format version 1."""

import sqlite3
import struct
from typing import Any

from xxhash import xxh32_intdigest

FORMAT_VERSION = 2
APPLICATION_ID = 0x46505247  # "FPRG"
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE settings (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE trained_tensors (name TEXT PRIMARY KEY, safetensors BLOB NOT NULL);
CREATE TABLE photos (
    id INTEGER PRIMARY KEY,
    path BLOB UNIQUE NOT NULL,  -- absolute, in the file system's own bytes
    signature TEXT,
    sha256 TEXT NOT NULL,
    identity TEXT NOT NULL,
    checksum INTEGER,
    is_hidden INTEGER NOT NULL DEFAULT 0  -- its folder is empty for now
);
CREATE TABLE faces (
    id INTEGER PRIMARY KEY,
    photo INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    is_subject INTEGER NOT NULL,  -- the one face that the photo's identity labels
    x REAL, y REAL, width REAL, height REAL,
    vector BLOB NOT NULL,  -- little-endian float32
    checksum INTEGER,
    is_blurred INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX faces_by_photo ON faces (photo);
CREATE INDEX photos_by_content ON photos (sha256);
"""
_pack_face = struct.Struct("<qqq4d").pack


def compute_photo_checksum(path: bytes, sha256: str, identity: str) -> int:
    """Return a checksum of the `path`, `sha256` and `identity` of a row in the `photos` table.

    It detects corrupt values, which SQLite's own integrity check does not.
    """
    return xxh32_intdigest(path + f"\0{sha256}\0{identity}".encode(errors="surrogatepass"))


def compute_face_checksum(vector: bytes, *columns: Any) -> int:
    """Return the checksum that detects corruption of a row in the `faces` table.

    `vector` is the embedding's bytes. `columns` are the row's values of photo, is_subject,
    is_blurred, x, y, width and height, in that order.
    """
    return xxh32_intdigest(_pack_face(*columns) + vector)


def migrate_from_format_1(connection: sqlite3.Connection) -> None:
    """Upgrade a gallery database from format version 1 to `FORMAT_VERSION`, without committing."""
    connection.create_function("photo_checksum", -1, compute_photo_checksum)
    connection.create_function("face_checksum", -1, compute_face_checksum)
    for statement in (
        "ALTER TABLE photos ADD checksum INTEGER",
        "ALTER TABLE photos ADD is_hidden INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX photos_by_content ON photos (sha256)",
        # Format 1's detector missed small and rotated faces, so these photos are indexed again.
        "DELETE FROM photos WHERE id NOT IN (SELECT photo FROM faces)",
        "DELETE FROM settings WHERE name = 'threshold'",
        "ALTER TABLE faces ADD checksum INTEGER",
        "ALTER TABLE faces ADD is_blurred INTEGER NOT NULL DEFAULT 0",
        "UPDATE photos SET checksum = photo_checksum(path, sha256, identity)",
        "UPDATE faces SET checksum = "
        "face_checksum(vector, photo, is_subject, is_blurred, x, y, width, height)",
        f"PRAGMA user_version = {FORMAT_VERSION}",
    ):
        connection.execute(statement)
