from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

from faceprobe.data.sources.synthetic import SyntheticConfig
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import split_faces
from faceprobe.evaluation.classification import ClassificationInputs, ClassificationProtocol
from faceprobe.evaluation.pipelines import ParameterGrid, Pipeline
from faceprobe.evaluation.protocol import Embeddings
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    load_test_dataset,
    read_mean_score,
    read_run_results,
)

GRID = ParameterGrid([80], [0.85], ["variance"], [], ["all"], 3)


def compute_rows(faces, pixels, trials, splits):
    protocol = ClassificationProtocol(trials, ["pixels"], SplitConfig(), len(splits))
    inputs = ClassificationInputs(faces=faces, splits=splits)
    return protocol.compute_scores(inputs, [Embeddings("pixels", "euclidean", pixels)]).rows


@pytest.fixture(scope="module")
def pixel_dataset():
    faces = load_test_dataset(synthetic=SyntheticConfig(10, 8))
    pixels = np.stack([faces.load_crop(i).mean(2).ravel() / 255 for i in range(len(faces))])
    return faces, pixels, [({"split": i}, split_faces(faces, SplitConfig(), i)) for i in range(6)]


@pytest.mark.parametrize("dimensions", [3, 20, 500])
def test_shared_decompositions_match_a_separate_fit_for_each_split(pixel_dataset, dimensions):
    faces, pixels, splits = pixel_dataset
    grid, expected = replace(GRID, dimensions=[dimensions]), {"nn": [], "rbf": []}
    for _, split in splits:
        pca = PCA(min(dimensions, 39), svd_solver="full").fit(pixels[split.train])
        x_train, x_test = pca.transform(pixels[split.train]), pca.transform(pixels[split.val])
        train_labels = faces.labels[split.train]
        squared_sigma = 22 * x_train.var(0, ddof=1).sum()
        train_matrix, test_matrix = (
            np.c_[np.ones(len(x)), np.exp(-cdist(x, x_train, "sqeuclidean") / (2 * squared_sigma))]
            for x in (x_train, x_test)
        )
        weights = np.linalg.lstsq(train_matrix, np.eye(10)[train_labels])[0]
        predictions = {
            "nn": train_labels[cdist(x_test, x_train).argmin(1)],
            "rbf": (test_matrix @ weights).argmax(1),
        }
        for classifier, predicted in predictions.items():
            expected[classifier].append(100 * np.mean(predicted != faces.labels[split.val]))
    for classifier, errors in expected.items():
        trials = grid.build_trials(Pipeline(classifier, steps=["pca"], classifier=classifier))
        rows = compute_rows(faces, pixels, trials, splits)
        assert [row["value"] for row in rows] == pytest.approx(errors)


@pytest.mark.parametrize("steps", [[], ["pca"], ["block_dct"], ["pca", "dct"]])
def test_shuffled_labels_score_at_chance(pixel_dataset, steps):
    faces, pixels, splits = pixel_dataset
    shuffled = np.random.default_rng(0).permutation(pixels)
    rows = compute_rows(faces, shuffled, GRID.build_trials(Pipeline("p", steps=steps)), splits)
    assert np.mean([row["value"] for row in rows]) == pytest.approx(90, abs=7)


def test_constant_inputs_score_at_chance(pixel_dataset):
    faces, pixels, splits = pixel_dataset
    trials = GRID.build_trials(Pipeline("p", steps=["pca"]))
    rows = compute_rows(faces, np.ones_like(pixels), trials, splits)
    assert {row["value"] for row in rows} == {90}


def test_held_out_identities_measure_false_accepts(run_cli):
    run_cli(
        "classify",
        *SMALL_DATASET_OVERRIDES,
        "dataset.synthetic.people=20",
        "pipelines=pca_rbf",
        "split.held_out=0.3",
        "false_accept_rate=0.1",
        "repeats=5",
        "logger=csv",
        "name=a",
    )
    assert read_mean_score("a", "false_accepts") < 25
    assert set(read_run_results("a").metric) == {"error", "false_accepts", "false_rejects"}


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("att", {"pca_rbf": 3.9, "pca_nn": 6.2, "pixels_rbf": 5.7}),
        ("yale", {"pca_rbf": 7.3, "pca_nn": 22.0, "pixels_rbf": 7.0}),
    ],
)
@pytest.mark.slow
def test_error_rates_on_real_faces(run_cli, shared_directory, dataset, expected):
    run_cli(
        "classify",
        f"dataset={dataset}",
        "dataset.duplicates=keep",
        f"pipelines={','.join(expected)}",
        "repeats=200",
        "logger=csv",
        "name=a",
    )
    errors = {name: read_mean_score("a", "error", method=name) for name in expected}
    assert errors == pytest.approx(expected, abs=1)
