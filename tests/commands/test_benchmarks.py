"""Runs each part of `scripts/benchmark` in this process, with its size constants patched."""

import logging
import os
import pickle
import shutil
from importlib import import_module

import cv2
import pytest
from benchmarks import gpu_baselines, harness
from benchmarks.__main__ import PARTS

from faceprobe.cli.process import get_allocator_environment
from faceprobe.models.backbones.vgg import VGG16ImageNet
from tests.helpers import save_synthetic_face


class TinyVGG(VGG16ImageNet):
    widths, hidden_size, size = (4,) * 5, 8, 32
    supports_meta_init = False


def time_baseline_in_process(*arguments):
    gpu_baselines.run_job(*arguments)
    return 1.0


# By module of `benchmarks`, the attributes to patch.
TINY_SIZES = {
    "api": {"SAMPLE_COUNTS": (20,), "FEATURE_COUNT": 16},
    "baselines": {
        "VGG_STAGES": tuple(zip(TinyVGG.widths, (2, 2, 3, 3, 3), strict=True)),
        "VGG_HIDDEN_SIZE": TinyVGG.hidden_size,
        "VGG_INPUT_SIZE": TinyVGG.size,
    },
    "classification": {
        "SPLIT_COUNT": 2,
        "EXPERIMENTS": ("rbf_table2",),
        "DATASETS": {"att": ("*.pgm", 3)},
    },
    "commands": {
        "PHOTO_COUNTS": (20,),
        "EXPORTED_BACKBONES": ("vgg_mini",),
        "CACHE_STATES": ("cold",),
    },
    "copies": {"DATASET_NAMES": ("att",), "COPY_COUNT": 5, "IMAGE_COUNTS": (100,)},
    "coverage": {"DATASET_COUNT": 2, "IDENTITY_COUNT": 3, "SEED_COUNTS": (20, 21)},
    "extraction": {
        "IMAGE_COUNT": 2,
        "BASELINE_BATCH_SIZES": (2,),
        "BACKBONE_LABELS": {"vgg_mini": "VGG", "mobilefacenet": "MobileFaceNet"},
    },
    "feeding": {
        "IDENTITY_COUNT": 2,
        "TRAIN_IMAGES_PER_IDENTITY": 2,
        "BATCH_SIZES": (4,),
        "EPOCH_COUNT": 3,
        "WORKER_COUNT": 1,
        "SMALL_SET_IDENTITY_COUNT": 2,
    },
    "gpu": {
        "VGG": TinyVGG,
        "BACKBONE_OVERRIDE": f"backbone._target_={__name__}.TinyVGG",
        "EPOCH_COUNT": 3,
        "EPOCH_IDENTITY_COUNT": 2,
        "IRESNET_DEPTH": 18,
        "IRESNET_CLASS_COUNT": 4,
        "IRESNET_BATCH_SIZE": 4,
        "IRESNET_STEP_COUNT": 3,
        "SWEEP_IDENTITY_COUNT": 2,
        "SWEEP_EPOCH_COUNTS": {"abrelu_figure4": 1, "frozen": 1},
        "SWEEP_SEED_COUNT": 1,
        "SEARCH_SHAPE": (40, 8),
        "time_baseline_script": time_baseline_in_process,
    },
    "gpu_baselines": {"DEVICE": "cpu"},
    "partial_fc": {"IDENTITY_COUNTS": (2000,)},
    "sequential": {"SIMULATION_COUNT": 5, "PROCEDURE_COUNT": 1, "IDENTITY_COUNT": 3},
    "identification": {
        "PROBE_COUNT": 20,
        "MATE_COUNT": 15,
        "DISTRACTOR_COUNT": 50,
        "IDENTITY_COUNT": 10,
    },
    "indexing": {"LARGE_GALLERY_PHOTO_COUNT": 3, "FACES_PER_PHOTO": 2},
    "memory": {"CASES": (("Queries", 2000, 8, 50, "chi_square"), ("All", 2000, 8, None, "cosine"))},
    "overhead": {"IDENTITY_COUNT": 2, "EPOCH_COUNT": 4, "ROUND_COUNT": 1},
    "packed": {
        "IDENTITY_COUNT": 4,
        "RECORD_COUNTS": (40,),
        "LOADED_RECORD_COUNT": 16,
        "DISTINCT_IMAGE_COUNT": 4,
        "BATCH_SIZE": 8,
        "STEP_COUNT": 2,
    },
    "phone_photos": {
        "PHOTO_COUNT": 4,
        "DISTINCT_PHOTO_COUNT": 2,
        "LONG_SIDE": 800,
        "SHORT_SIDE": 600,
        "SCENES": {"portraits": (1, (250,))},
        "DETECTION_SIZES": (640,),
        "DECODE_FLAGS": {"half": cv2.IMREAD_REDUCED_COLOR_2},
    },
    "photo_api": {"PHOTO_COUNTS": (20,)},
    "search": {"IMAGE_COUNT": 40, "IDENTITY_COUNT": 4, "FEATURE_COUNT": 16},
    "strangers": {
        "SPLIT_COUNT": 1,
        "DEGRADED_IMPOSTOR_COUNT": 1,
        "SMALL_GALLERY_COUNT": 1,
        "SMALL_GALLERY_IDENTITIES": 2,
        "SMALL_GALLERY_PHOTOS": 1,
    },
    "study": {"BACKBONE": "vgg_mini"},
    "templates": {
        "IMAGE_COUNT": 4000,
        "GALLERY_COUNT": 1100,
        "PROBE_COUNT": 1100,
        "IMPOSTOR_PAIR_COUNT": 1_100_000,
        "FEATURE_COUNT": 16,
    },
    "training": {
        "BACKBONE": "vgg_mini",
        "IDENTITY_COUNT": 2,
        "BATCH_SIZE": 2,
        "STEP_COUNT": 4,
        "EPOCH_COUNT": 3,
    },
}
# The parts that need real faces and pretrained models: (identity count, photos per identity).
LFW_SHAPES = {
    "commands": (4, 5),
    "coverage": (3, 6),
    "sequential": (3, 6),
    "extraction": (0, 0),
    "indexing": (2, 2),
    "phone_photos": (1, 1),
    "photo_api": (4, 5),
    "strangers": (8, 3),
    "study": (2, 20),  # dataset=lfw selects identities with at least 20 photos
}
# A CPU with bfloat16 adds rows to `training` and `extraction`.
MIN_ROW_COUNTS = {
    "api": 8,
    "classification": 1,
    "commands": 15,
    "copies": 2,
    "coverage": 24,
    "extraction": 3,
    "feeding": 3,
    "gpu": 6,
    "partial_fc": 2,
    "identification": 1,
    "indexing": 3,
    "memory": 2,
    "overhead": 2,
    "packed": 2,
    "phone_photos": 1,
    "photo_api": 7,
    "search": 3,
    "sequential": 16,
    "strangers": 14,
    "study": 1,
    "templates": 1,
    "training": 3,
}
FAST_PARTS = {"copies", "coverage", "memory"}


def copy_lfw_subset(shared_directory, destination, identity_count, photo_count):
    directories = sorted((shared_directory / "data/lfw_sample/lfw").iterdir())[2:]
    for directory in directories[:identity_count]:
        (destination / directory.name).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:photo_count]:
            shutil.copyfile(path, destination / directory.name / path.name)


def write_att_layout(root):
    for identity in range(3):
        for index in range(10):
            save_synthetic_face(root / f"s{identity + 1}/{index + 1}.pgm", identity, index)


@pytest.fixture
def restore_process_state():
    """A part expects a separate process, so it does not undo its global settings."""
    handlers, level, thread_count = (
        logging.root.handlers[:],
        logging.root.level,
        cv2.getNumThreads(),
    )
    yield
    logging.disable(logging.NOTSET)
    logging.root.handlers[:], logging.root.level = handlers, level
    logging.getLogger("hydra").setLevel(logging.NOTSET)
    cv2.setNumThreads(thread_count)


@pytest.fixture
def run_part(run_cli, monkeypatch, tmp_path_factory, restore_process_state):
    """Returns a function that runs a part and returns the rows that it prints."""

    def run_in_process(function, *arguments, tuned=False):
        pickle.dumps((function, arguments))  # The real harness sends them to another process.
        return function(*arguments)

    def run_command(command, *arguments):
        run_cli(command, f"output_dir={tmp_path_factory.mktemp('outputs')}", *arguments)
        return 1.0

    def run(part):
        rows = []
        for name in (
            part,
            "baselines",
            "gpu_baselines",
            "extraction",
            "search",
        ):  # Parts use these.
            for attribute, value in TINY_SIZES[name].items():
                monkeypatch.setattr(import_module(f"benchmarks.{name}"), attribute, value)
        module = import_module(f"benchmarks.{part}")
        monkeypatch.setattr(module, "run_isolated", run_in_process, raising=False)
        monkeypatch.setattr(module, "time_command", run_command, raising=False)
        monkeypatch.setattr(harness, "print", lambda row, **_: rows.append(row), raising=False)
        monkeypatch.setattr(harness, "WARM_TIMING_SECONDS", 0)
        monkeypatch.setattr("torch.compile", lambda network, **_: network)
        module.main()
        return [row for row in rows if "|---|" not in row]

    return run


@pytest.mark.parametrize(
    "part",
    [pytest.param(part, marks=() if part in FAST_PARTS else pytest.mark.slow) for part in PARTS],
)
def test_part_prints_its_rows(part, run_part, request, tmp_path, monkeypatch):
    data_directory = tmp_path / "data"
    monkeypatch.setenv("FACEPROBE_DATA", str(data_directory))
    write_att_layout(data_directory / "att")
    if part in LFW_SHAPES:
        shared_directory = request.getfixturevalue("shared_directory")
        copy_lfw_subset(shared_directory, data_directory / "lfw", *LFW_SHAPES[part])
    rows = run_part(part)
    assert len(rows) >= MIN_ROW_COUNTS[part]
    assert not [row for row in rows if "Skipped" in row]


@pytest.mark.parametrize(
    "part", ["classification", "commands", "indexing", "phone_photos", "photo_api", "study"]
)
def test_part_reports_a_missing_dataset(part, run_part, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEPROBE_DATA", str(tmp_path))
    (row,) = run_part(part)
    assert "Skipped: no " in row


def test_run_isolated_starts_a_tuned_process():
    assert harness.run_isolated(os.getpid) != os.getpid()
    expected = (os.environ | get_allocator_environment()).get("GLIBC_TUNABLES")
    assert harness.run_isolated(os.getenv, "GLIBC_TUNABLES", tuned=True) == expected


def test_time_command_exits_with_the_error_of_a_failed_command():
    with pytest.raises(SystemExit, match="trian"):
        harness.time_command("trian")
