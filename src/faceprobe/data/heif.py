"""Recognizes HEIF (HEIC) files, whose decoder is the optional extra `heif`."""

from pathlib import Path
from typing import BinaryIO

from faceprobe.errors import UserError, import_extra

_HEIF_BRANDS = b"heic heix heim heis hevc hevx hevm hevs mif1 msf1".split()
_HEADER_BYTES = 64


def has_heif_header(file: BinaryIO) -> bool:
    """Return whether the unread `file` is HEIF, other than AVIF, and rewind it."""
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    type_box = header[: int.from_bytes(header[:4])]
    is_avif = b"avif" in type_box or b"avis" in type_box
    return type_box[4:8] == b"ftyp" and type_box[8:12] in _HEIF_BRANDS and not is_avif


def register_heif_decoder(name: Path | str) -> None:
    """Let Pillow open HEIF files, or raise a `UserError` that names the file `name` and the extra.

    The error stops the command, because skipping such files could lose all of a phone's photos.
    """
    try:
        import_extra("pillow_heif", "heif").register_heif_opener()
    except UserError as error:
        raise UserError(f"{name} is a HEIF image. {error}") from error
