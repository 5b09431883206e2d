"""Times all of the RBF paper's experiments on AT&T and Yale, against scikit-learn."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import (
    find_dataset_directory,
    print_result,
    run_isolated,
    time_command,
    time_median,
)

SPLIT_COUNT = 20
EXPERIMENTS = ("rbf_table1", "rbf_table2", "rbf_figure3", "rbf_figure4")
DATASETS = {"att": ("*.pgm", 40), "yale": ("subject*", 15)}  # (file pattern, identity count)
# (pipeline, training images per identity, number of settings in the paper that use this fit)
BASELINE_FITS = [
    ("pca_nn", 5, 13 + 2),
    ("pca_rbf", 5, 13 + 2),
    ("pixels_rbf", 5, 8 + 2),
    *(("pca_rbf", train_count, 1) for train_count in range(1, 10)),
]


def _estimate_baseline_seconds(directory: Path, pattern: str, identity_count: int) -> float:
    """Time each of `BASELINE_FITS` once and scale to all settings and splits, omitting the DCTs."""
    from sklearn.decomposition import PCA
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.neighbors import KNeighborsClassifier

    paths = sorted(directory.rglob(pattern))
    pixels = np.array([np.asarray(Image.open(path).convert("L")).ravel() / 255 for path in paths])
    labels, image_numbers = np.divmod(np.arange(len(pixels)), len(pixels) // identity_count)

    def fit_and_predict(pipeline: str, train_count: int) -> np.ndarray:
        is_train = image_numbers < train_count
        train, test, train_labels = pixels[is_train], pixels[~is_train], labels[is_train]
        if pipeline.startswith("pca"):
            pca = PCA(min(80, len(train) - 1))
            train, test = pca.fit_transform(train), pca.transform(test)
        if pipeline.endswith("nn"):
            return KNeighborsClassifier(1).fit(train, train_labels).predict(test)
        gamma = 1 / (44 * train.var(axis=0, ddof=1).sum())
        train_design, test_design = (
            np.c_[np.ones(len(inputs)), rbf_kernel(inputs, train, gamma)]
            for inputs in (train, test)
        )
        weights = np.linalg.lstsq(train_design, np.eye(identity_count)[train_labels])[0]
        return (test_design @ weights).argmax(axis=1)

    split_seconds = [
        setting_count * time_median(partial(fit_and_predict, pipeline, train_count), 1)
        for pipeline, train_count, setting_count in BASELINE_FITS
    ]
    return SPLIT_COUNT * sum(split_seconds)


def main() -> None:
    """Print the time of one `classify` sweep over `EXPERIMENTS` and `DATASETS`."""
    directories = {name: find_dataset_directory(name) for name in DATASETS}
    if not all(directories.values()):
        return
    sweep = f"experiment={','.join(EXPERIMENTS)}", f"dataset={','.join(DATASETS)}"
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = time_command(
            "classify", "-m", *sweep, f"repeats={SPLIT_COUNT}", f"cache_dir={cache_directory}"
        )
    baseline_seconds = sum(
        run_isolated(_estimate_baseline_seconds, directory, *DATASETS[name])
        for name, directory in directories.items()
    )
    print_result(
        "`classify`: the RBF paper's experiments, with report",
        f"{seconds:.0f} s",
        f"scikit-learn anew for each setting and split, scaled from one: {baseline_seconds:.0f} s",
        baseline_seconds / seconds,
    )
