"""Shared overrides, builders of test data, and readers of the files under ./outputs."""

import json
import struct
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from faceprobe.data.faces import load_face_dataset
from faceprobe.data.preprocessing.crop_cache import CropCache
from faceprobe.data.preprocessing.cropping import CropConfig, Cropper
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.synthetic import SyntheticConfig, render_face
from faceprobe.models.backbone_spec import BackboneSpec
from faceprobe.models.components import ComponentSpec
from faceprobe.models.specs import ModelSpec
from faceprobe.runs.results import read_csv
from faceprobe.storage.cache import Cache
from faceprobe.storage.directories import get_default_directory

REPOSITORY_ROOT = Path(__file__).parents[1]
SMALL_DATASET_OVERRIDES = [
    "dataset=synthetic",
    "dataset.synthetic.people=5",
    "dataset.synthetic.images_per_person=7",
]
TINY_OVERRIDES = [*SMALL_DATASET_OVERRIDES, "backbone=vgg_mini", "logger=csv"]
TRAIN_ARGUMENTS = [
    "train",
    *TINY_OVERRIDES,
    "trainer.precision=32-true",
    "trainer.max_epochs=2",
    "batch_size=4",
]
MOBILEFACENET_RECIPES = "face_descriptors", "face_finetuning"  # They name its layers.


class CapturedOutput(NamedTuple):
    out: str
    err: str


def save_synthetic_face(path, identity, image_index, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(render_face(0, identity, image_index)).save(path, **options)
    return path


def make_image_directory(root, identities=("ann", "bob", "cy"), images_per_identity=4):
    for identity, name in enumerate(identities):
        for index in range(images_per_identity):
            save_synthetic_face(root / name / f"{index}.png", identity, index)
    return root


def load_test_dataset(root=None, crop="none", cache_directory=None, **settings):
    """Load the images under `root`, or synthetic faces if it is None."""
    if root is None:
        settings = {"layout": "synthetic", "synthetic": SyntheticConfig(6, 8)} | settings
    dataset = DatasetConfig("test", root=root and str(root), **settings)
    cropper = Cropper(CropConfig(crop), get_default_directory("models"))
    cache = Cache(cache_directory or get_default_directory("cache"))
    return load_face_dataset(dataset, CropCache(cropper, cache), Illumination(), Path())


def list_job_directories(run):
    return sorted(path.parent for path in (Path("outputs") / run).glob("*/job.json"))


def read_epoch_metrics(run):
    return pd.read_csv(list_job_directories(run)[0] / "epochs.csv")


def compute_mean_heights(epochs):
    """Return the mean height of the validation error curve up to each row of `epochs`."""
    x, y = epochs.epoch.to_numpy(), epochs.val_error.to_numpy()
    ends = range(2, len(x) + 1)
    return [y[0], *(np.trapezoid(y[:end], x[:end]) / (x[end - 1] - x[0]) for end in ends)]


def read_run_results(run):
    return pd.concat(
        [read_csv(job / "results.csv") for job in list_job_directories(run)], ignore_index=True
    )


def read_mean_score(run, metric, **filters):
    table = read_run_results(run)
    for column, value in {"metric": metric, **filters}.items():
        table = table[table[column] == value]
    assert len(table)
    return table.value.mean()


def read_wandb_records(job):
    """Return the run record and the history rows of the job's only offline wandb run."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = job.glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(payload) for payload in _iter_log_payloads(path.read_bytes())]
    history = [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    return next(record.run for record in records if record.HasField("run")), history


def _iter_log_payloads(content):
    """Parse LevelDB's log format: blocks of fragments, each with a header."""
    block_size, header_size, full_type, last_type = 32768, 7, 1, 4
    offset, payload = header_size, b""  # wandb's file header has the same size.
    while offset + header_size <= len(content):
        if (block_remainder := block_size - offset % block_size) < header_size:
            offset += block_remainder
            continue
        _checksum, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += header_size + length
        payload += content[offset - length : offset]
        if fragment_type in (full_type, last_type):
            yield payload
            payload = b""


def make_model_spec(name="vgg_mini", seed=0, weights=None, **options):
    backbone = BackboneSpec(ComponentSpec("backbone", name, options), seed=seed)
    models, cache = get_default_directory("models"), Cache(get_default_directory("cache"))
    return ModelSpec(backbone.with_weights(weights, models, cache))


def write_files(directory, files):
    for name, text in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(dedent(text))


def load_run_checkpoint(run, name="last.ckpt"):
    return torch.load(list_job_directories(run)[0] / name, weights_only=True)
