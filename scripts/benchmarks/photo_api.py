"""Times the names of the Python API that run MobileFaceNet, on photos of LFW.

A `_prepare_*` function takes the directory of the photos, and returns the call to time. faceprobe
imports its names on first use, so the first call in a new process includes that cost.
"""

import logging
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import faceprobe
from benchmarks.commands import copy_photos
from benchmarks.harness import (
    Call,
    find_dataset_directory,
    print_header,
    print_row,
    run_isolated,
    time_first_and_warm,
)

PHOTO_COUNTS = (40, 400)
BATCH_SIZE = 32


def _list_photos(directory: Path) -> list[Path]:
    return sorted(directory.glob("*/*.jpg"))


def _make_overrides(directory: Path) -> list[str]:
    logging.disable(logging.WARNING)
    return [
        *("dataset=folder", f"dataset.root={directory}", "backbone=mobilefacenet", "logger=csv"),
        *(f"cache_dir={directory.parent}/cache", f"output_dir={directory.parent}/outputs"),
    ]


def _make_forward_call(network: Any, directory: Path) -> Call:
    """Return a call that runs `network` without gradients on one random crop for each photo."""
    import torch

    crops = torch.randint(256, (len(_list_photos(directory)), 112, 112, 3), dtype=torch.uint8)
    return torch.no_grad()(lambda: [network(batch) for batch in crops.split(BATCH_SIZE)])


def _prepare_embed(directory: Path) -> tuple[Call, None]:
    model, paths = faceprobe.load("mobilefacenet", ["device=cpu"]), _list_photos(directory)
    return lambda: model.embed(paths), None


def _prepare_backbone(directory: Path) -> tuple[Call, None]:
    return _make_forward_call(faceprobe.load_backbone("mobilefacenet"), directory), None


def _prepare_run(directory: Path) -> tuple[Call, None]:
    return lambda: faceprobe.run("retrieve", [*_make_overrides(directory), "device=cpu"]), None


def _prepare_module(directory: Path) -> tuple[Call, None]:
    (checkpoint,) = directory.parent.glob("outputs/trained/*/last.ckpt")
    module = faceprobe.FaceModule.load_from_checkpoint(checkpoint, map_location="cpu").eval()
    return _make_forward_call(module, directory), None


def _prepare_gallery_index(directory: Path) -> tuple[Call, None]:
    paths = (directory.parent / f"gallery{number}.db" for number in count())
    return lambda: faceprobe.Gallery(next(paths)).index(directory), None


def _prepare_gallery_search(directory: Path) -> tuple[Call, None]:
    gallery, query = faceprobe.Gallery(directory.parent / "gallery0.db"), _list_photos(directory)[0]
    return lambda: gallery.search(query), None


def _prepare_gallery_photos_of(directory: Path) -> tuple[Call, None]:
    gallery = faceprobe.Gallery(directory.parent / "gallery0.db")
    return lambda: gallery.photos_of(gallery.names[0]), None


def _train_checkpoint(directory: Path) -> None:
    overrides = "trainer.max_epochs=1", "trainer.accelerator=cpu", "backbone.freeze_until=block14"
    faceprobe.run("train", [*_make_overrides(directory), *overrides, "name=trained"])


# In this order, because the gallery's searches read the first gallery that `index` wrote.
CASES = {
    "`load(...).embed`": _prepare_embed,
    "`load_backbone`, forward pass": _prepare_backbone,
    "`run`, of `retrieve`": _prepare_run,
    "`Gallery.index`, a new gallery": _prepare_gallery_index,
    "`Gallery.search`, one photo": _prepare_gallery_search,
    "`Gallery.photos_of`": _prepare_gallery_photos_of,
}
MODULE_LABEL = "`FaceModule` from a checkpoint, forward pass"


def main() -> None:
    """Print the cold and warm time of each call, at each of `PHOTO_COUNTS`."""
    if not (lfw_directory := find_dataset_directory("lfw")):
        return
    cells_by_label: dict[str, list[str]] = {label: [] for label in (*CASES, MODULE_LABEL)}
    for photo_count in PHOTO_COUNTS:
        with tempfile.TemporaryDirectory() as name:
            directory = copy_photos(lfw_directory, photo_count, Path(name, "photos"))
            for label, prepare in CASES.items():
                cells_by_label[label] += run_isolated(time_first_and_warm, prepare, directory)
            run_isolated(_train_checkpoint, directory)  # After `run`, which needs an empty cache.
            cells = run_isolated(time_first_and_warm, _prepare_module, directory)
            cells_by_label[MODULE_LABEL] += cells
    print_header("Call", *(f"{n:,}, {state}" for n in PHOTO_COUNTS for state in ("cold", "warm")))
    for label, cells in cells_by_label.items():
        print_row(label, *cells)
