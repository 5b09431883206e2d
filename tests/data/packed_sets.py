"""Writes one list of labeled images as a RecordIO file, a user's Dataset or a directory."""

import io
import json
from functools import cache
from pathlib import Path

import numpy as np
from benchmarks.packing import write_set
from PIL import Image

from faceprobe.data.images import resize
from faceprobe.runs.results import read_csv
from tests.helpers import list_job_directories, write_files

PACKED_KINDS = "recordio", "map_style"
TRAIN_ARGUMENTS = (
    *("train", "-cd", "parts", "logger=csv", "trainer.precision=32-true"),
    *("trainer.max_steps=1", "batch_size=4"),
)
DATASET_SOURCE = """
    import io, json
    from pathlib import Path
    from PIL import Image

    class Files:
        def __init__(self, directory):
            self.directory = Path(directory)
            self.identities = json.loads((self.directory / "labels.json").read_text())
        def __len__(self):
            return len(self.identities)
        def __getitem__(self, index):
            content = (self.directory / f"{index}.bin").read_bytes()
            return Image.open(io.BytesIO(content)), self.identities[index]
"""


@cache
def encode_image(seed, image_format="PNG", margin=0):
    """Return a smooth random image that resembles no other `seed`'s, cropped by `margin` pixels."""
    pixels = resize(
        np.random.default_rng(seed).integers(256, size=(10, 10), dtype=np.uint8), 64, 64
    )
    cropped = pixels[margin : 64 - margin, margin : 64 - margin]
    Image.fromarray(cropped).save(buffer := io.BytesIO(), image_format, quality=90)
    return buffer.getvalue()


def make_samples(labels, first_seed=0, image_format="PNG"):
    return [
        (int(label), encode_image(seed, image_format))
        for seed, label in enumerate(labels, first_seed)
    ]


def write_dataset(kind, samples, name="set"):
    """Write the (label, encoded image) `samples` to ./`name`, and parts/dataset/`name`.yaml."""
    root, config = Path(name), f"layout: {kind}\nroot: {name}"
    root.mkdir(exist_ok=True)
    if kind == "recordio":
        write_set(root, samples, len(samples), 2)
    elif kind == "map_style":
        config = f"_target_: packed_files.Files\ndirectory: {name}"
        write_files(".", {"parts/packed_files.py": DATASET_SOURCE})
        (root / "labels.json").write_text(json.dumps([label for label, _ in samples]))
        for index, (_, content) in enumerate(samples):
            (root / f"{index}.bin").write_bytes(content)
    else:
        for index, (label, content) in enumerate(samples):
            (root / f"p{label}").mkdir(exist_ok=True)
            (root / f"p{label}/{index}.png").write_bytes(content)
    write_files("parts", {f"dataset/{name}.yaml": config})


def read_job_table(run, filename):
    return read_csv(list_job_directories(run)[0] / filename)


def list_validated_indices(run):
    """Return the index in `samples` of each image that the job of `run` validated on."""
    paths = read_job_table(run, "outcomes.csv").path.drop_duplicates()
    numbers = paths.str.extract(r"(\d+)(?:\.png)?$")[0].astype(int)
    return set(numbers - paths.str.contains("train.rec"))  # The keys of its images start at 1.
