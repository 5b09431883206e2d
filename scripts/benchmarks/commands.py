"""Times each command on real photos, first with an empty cache and then with a full one."""

import random
import shutil
import tempfile
from collections import defaultdict
from itertools import chain, islice
from pathlib import Path

from benchmarks.harness import (
    find_dataset_directory,
    make_synthetic_overrides,
    print_header,
    print_row,
    time_command,
)

PHOTO_COUNTS = (400, 2000)
MAX_PHOTOS_PER_IDENTITY = 20
EXPORTED_BACKBONES = ("mobilefacenet", "vgg16_imagenet")
CACHE_STATES = ("cold", "warm")
# The smallest comparison: two tuning trials and two seeds for each of two heads.
COMPARISON_OVERRIDES = (
    *("head=softmax,cosface", "max_seeds=2"),
    *("tuning.trial_count=2", "tuning.seed_count=1", "tuning.max_extensions=0"),
)


def copy_photos(source: Path, photo_count: int, destination: Path) -> Path:
    """Copy photos of the largest identities, up to `MAX_PHOTOS_PER_IDENTITY` of each.

    Args:
        source: A tree of JPEG files with one directory for each identity.
        photo_count: The total number of photos to copy.
        destination: Receives one subdirectory for each identity. It is also the return value.
    """
    paths_by_identity = defaultdict(list)
    for path in sorted(source.rglob("*.jpg")):
        paths_by_identity[path.parent.name].append(path)
    groups = sorted(paths_by_identity.values(), key=len, reverse=True)
    candidates = chain.from_iterable(paths[:MAX_PHOTOS_PER_IDENTITY] for paths in groups)
    for path in islice(candidates, photo_count):
        (destination / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination / path.parent.name / path.name)
    return destination


def _write_pair_list(photo_directory: Path) -> Path:
    """Write a CSV file that pairs each photo with the next one and with a random one."""
    paths, rng = sorted(photo_directory.glob("*/*.jpg")), random.Random(0)
    pairs = list(zip(paths, paths[1:] + paths[:1], strict=True))
    pairs += [(path, rng.choice(paths)) for path in paths]
    lines = [f"{first},{second},{first.parent == second.parent}" for first, second in pairs]
    list_path = photo_directory.with_suffix(".csv")
    list_path.write_text("\n".join(["path1,path2,same", *lines]))
    return list_path


def _create_report_input(directory: Path, job_count: int) -> Path:
    """Run `job_count` small jobs, and return the output directory that contains them."""
    time_command(
        "classify",
        "-m",
        *make_synthetic_overrides(5, 4),
        *("dimensions=[5,10]", "repeats=2", "pipelines=[pca_rbf,pca_nn]", "logger=csv"),
        *(f"seed=range({job_count})", f"output_dir={directory}/runs", f"cache_dir={directory}"),
    )
    return directory / "runs"


def _write_protocol_config(directory: Path) -> Path:
    """Write the YAML file of `protocol=scatter`, and return the directory for `--config-dir`."""
    (directory / "protocol").mkdir(parents=True)
    (directory / "protocol/scatter.yaml").write_text("_target_: benchmarks.scatter.Scatter\n")
    return directory


def _prepare_commands(photo_directory: Path, photo_count: int) -> dict[str, list[str]]:
    """Create the commands' inputs, and return each command's arguments by row label."""
    directory = photo_directory.parent
    query_directory = copy_photos(photo_directory, photo_count // 10, directory / "queries")
    runs_directory = _create_report_input(directory, photo_count // 20)
    pair_list = _write_pair_list(photo_directory)
    dataset = ["dataset=folder", f"dataset.root={photo_directory}"]
    model = [*dataset, "backbone=mobilefacenet"]
    gallery = [f"gallery={directory}/gallery.db", "device=cpu"]
    training = ["trainer.max_epochs=1", "trainer.accelerator=cpu", "backbone.freeze_until=block12"]
    protocol = ["--config-dir", str(_write_protocol_config(directory / "conf")), "protocol=scatter"]
    return {
        "`inspect`": ["inspect", *dataset],
        "`pack`": ["pack", *dataset, f"file={directory}/packed/train.rec", "overwrite=true"],
        "`train`, one epoch from `block12`": ["train", *model, *training, "head=rbf"],
        "`compare`, eight such jobs": ["compare", *model, *training, *COMPARISON_OVERRIDES],
        "`retrieve`": ["retrieve", *model, "device=cpu"],
        "`identify`": ["identify", *model, "device=cpu"],
        "`evaluate`, within-identity scatter": ["evaluate", *model, "device=cpu", *protocol],
        "`classify`, 20 splits": ["classify", *model, "device=cpu"],
        "`verify`, two pairs a photo": ["verify", f"pairs={pair_list}", "device=cpu"],
        "`index`": ["index", *gallery, *dataset],
        "`search`, a tenth of the photos": ["search", *gallery, f"query={query_directory}"],
        "`report`, a job for 20 photos": ["report", f"runs={runs_directory}"],
        "`list`, the same jobs": ["list", f"output_dir={runs_directory}"],
    }


def _time_cold_and_warm(command: str, *arguments: str) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        cache = [] if command == "list" else [f"cache_dir={directory}"]  # `list` reads no cache.
        return [f"{time_command(command, *arguments, *cache):.1f}" for _ in CACHE_STATES]


def main() -> None:
    """Print the cold and warm wall time of each command, at each of `PHOTO_COUNTS`."""
    if not (lfw_directory := find_dataset_directory("lfw")):
        return
    cells_by_label = defaultdict(list)
    for photo_count in PHOTO_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            photo_directory = copy_photos(lfw_directory, photo_count, Path(directory, "photos"))
            for label, arguments in _prepare_commands(photo_directory, photo_count).items():
                cells_by_label[label] += _time_cold_and_warm(*arguments)
    export_label = "`export`, MobileFaceNet on the left, VGG-16 on the right"
    for backbone in EXPORTED_BACKBONES:
        cells_by_label[export_label] += _time_cold_and_warm("export", f"backbone={backbone}")
    cells_by_label["`dashboard`, not sent"] = [*_time_cold_and_warm("dashboard"), "", ""]
    columns = [f"{count:,} photos, {state}" for count in PHOTO_COUNTS for state in CACHE_STATES]
    print_header("Seconds", *columns)
    for label, cells in cells_by_label.items():
        print_row(label, *cells)
