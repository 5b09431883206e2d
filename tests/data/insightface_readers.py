"""Plain readers of `.rec` and `.bin` files that behave as InsightFace's training code does."""

import io
import pickle
import struct
from pathlib import Path

import numpy as np
from PIL import Image

MAGIC = 0xCED7230A


def read_record(content, offset):
    """Return the labels and the image bytes of the record at `offset` of a `.rec`'s `content`."""
    payload = b""
    while True:
        magic, flag_and_length = struct.unpack_from("<II", content, offset)
        assert magic == MAGIC
        flag, length = flag_and_length >> 29, flag_and_length & (2**29 - 1)
        payload += content[offset + 8 : offset + 8 + length]
        if flag in (0, 3):
            break
        payload += struct.pack("<I", MAGIC)
        offset += 8 + (length + 3) // 4 * 4
    label_count, label = struct.unpack_from("<If", payload)
    labels = struct.unpack_from(f"<{label_count}f", payload, 24) if label_count else label
    return labels, payload[24 + 4 * label_count :]


def read_records(path):
    """Return the (labels, image bytes) of every record of the `.rec` file at `path`, by key."""
    content, lines = Path(path).read_bytes(), Path(path).with_suffix(".idx").read_text()
    entries = (line.split("\t") for line in lines.splitlines())
    return {int(key): read_record(content, int(offset)) for key, offset in entries}


def read_training_samples(path):
    """Return the (label, image bytes) of each sample that arcface_torch would train on."""
    records = read_records(path)
    header = records[0][0]
    keys = range(1, int(header[0])) if isinstance(header, tuple) else records
    return [(int(records[key][0]), records[key][1]) for key in keys]


def read_folds(path):
    """Return a `.bin` file's ten consecutive folds, as lists of (image, image, is_genuine)."""
    images, labels = pickle.loads(Path(path).read_bytes())
    pairs = list(zip(images[::2], images[1::2], labels, strict=True))
    return [[pairs[index] for index in fold] for fold in np.array_split(range(len(pairs)), 10)]


def decode_image(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
