"""The binary layout of MXNet's RecordIO, and the file that names the identities of a `.rec`."""

import json
import logging
import struct
from collections.abc import Sequence
from pathlib import Path

from faceprobe.errors import CorruptFileError

MAGIC = struct.pack("<I", 0xCED7230A)
# The magic number, then a uint32 with a flag in its top 3 bits and the length in the rest.
FRAME_HEADER = struct.Struct("<4sI")
# The number of labels that follow, the label to use if that is 0, and two ids.
RECORD_HEADER = struct.Struct("<IfQQ")
FLAG_COMPLETE, FLAG_FIRST_PART, FLAG_MIDDLE_PART, FLAG_LAST_PART = range(4)
MAX_RECORD_BYTES = 50_000_000
NAMES_SUFFIX = ".names.json"
log = logging.getLogger(__name__)


def encode_record(labels: Sequence[float], image: bytes = b"") -> bytes:
    """Return the frames of a record with one or more `labels` and an encoded `image`.

    The payload is split wherever it contains `MAGIC` at a multiple of four bytes, so that a reader
    that seeks to an arbitrary offset can find the next frame.
    """
    if len(labels) == 1:
        payload = RECORD_HEADER.pack(0, labels[0], 0, 0) + image
    else:
        header = RECORD_HEADER.pack(len(labels), 0, 0, 0)
        payload = header + struct.pack(f"<{len(labels)}f", *labels) + image
    parts, start, offset = [], 0, -1
    while (offset := payload.find(MAGIC, offset + 1)) >= 0:
        if offset % 4 == 0:
            parts.append(payload[start:offset])
            start = offset + len(MAGIC)
    flags = [FLAG_FIRST_PART, *[FLAG_MIDDLE_PART] * (len(parts) - 1), FLAG_LAST_PART]
    return b"".join(
        FRAME_HEADER.pack(MAGIC, flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(
            flags if parts else [FLAG_COMPLETE], [*parts, payload[start:]], strict=True
        )
    )


def format_identity_names(identities: Sequence[int | str], record_file_size: int) -> str:
    """Return the content of the `.names.json` file for a `.rec` file of `record_file_size` bytes.

    `identities` has each label's identity in the source: a name, or an integer if it had no name.
    """
    content = {"record_file_size": record_file_size, "identities": list(identities)}
    return json.dumps(content, indent=0) + "\n"


def read_identity_names(record_path: Path) -> list[str]:
    """Return the identity name of each label of the `.rec` file at `record_path`.

    The result is empty unless `faceprobe pack` wrote that file from a source with names.
    """
    path = record_path.with_suffix(NAMES_SUFFIX)
    if not path.is_file():
        return []
    try:
        content = json.loads(path.read_bytes())
        file_size, identities = content["record_file_size"], list(content["identities"])
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(path, " Restore it, or delete it to use numeric labels.") from error
    if file_size != record_path.stat().st_size:
        log.warning("Ignoring %s, which was written for another %s.", path, record_path.name)
        return []
    has_names = any(isinstance(identity, str) for identity in identities)
    return list(map(str, identities)) if has_names else []
