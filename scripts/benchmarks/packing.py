"""A writer of MXNet's RecordIO format, for the benchmarks and the tests."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

MAGIC = struct.pack("<I", 0xCED7230A)


def encode_record(labels: Sequence[float], image: bytes = b"") -> bytes:
    """Return the frames of a record with one or more `labels` and an encoded `image`.

    As in MXNet, the payload is split into frames wherever `MAGIC` occurs at a 4-byte boundary.
    """
    label_array = labels if len(labels) > 1 else ()
    scalar_label = 0 if label_array else labels[0]
    header_format = f"<IfQQ{len(label_array)}f"
    payload = struct.pack(header_format, len(label_array), scalar_label, 0, 0, *label_array) + image
    chunks, start = [], 0
    for offset in range(0, len(payload), 4) if MAGIC in payload else ():
        if payload[offset : offset + 4] == MAGIC:
            chunks.append(payload[start:offset])
            start = offset + 4
    chunks.append(payload[start:])
    # The flags mean 0: the only frame, 1: the first, 2: a middle one, and 3: the last.
    flags = [1, *[2] * (len(chunks) - 2), 3] if len(chunks) > 1 else [0]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(chunk)) + chunk + bytes(-len(chunk) % 4)
        for flag, chunk in zip(flags, chunks, strict=True)
    )


def write_records(directory: Path, records: Iterable[tuple[int, bytes]]) -> Path:
    """Write (key, frames) `records` to train.rec and train.idx in `directory`, and return it."""
    directory.mkdir(parents=True, exist_ok=True)
    with (
        (directory / "train.rec").open("wb") as record_file,
        (directory / "train.idx").open("w") as index_file,
    ):
        for key, frames in records:
            index_file.write(f"{key}\t{record_file.tell()}\n")
            record_file.write(frames)
    return directory


def write_set(
    directory: Path, samples: Iterable[tuple[int, bytes]], sample_count: int, identity_count: int
) -> Path:
    """Write a training set in InsightFace's layout, and return its directory.

    Args:
        directory: Receives train.rec and train.idx.
        samples: Pairs of a label and an encoded image.
        sample_count: The number of `samples`.
        identity_count: The number of identities that the header record declares.
    """
    first_identity_key = sample_count + 1

    def iter_records() -> Iterator[tuple[int, bytes]]:
        for key, (label, image) in enumerate(samples, 1):
            yield key, encode_record([label], image)
        # These key ranges are deliberately wrong, because a reader must not rely on them.
        for identity in range(identity_count):
            yield first_identity_key + identity, encode_record([1, 2])
        yield 0, encode_record([first_identity_key, first_identity_key + identity_count])

    return write_records(directory, iter_records())
