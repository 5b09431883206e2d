import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_metric_learning.evaluation import AccuracyCalculator

from faceprobe.inference.descriptors import Descriptor
from faceprobe.inference.embedder import InferenceConfig
from faceprobe.inference.extraction import extract_features
from faceprobe.matching.metrics import score_retrieval
from faceprobe.runs.results import read_csv
from tests.helpers import (
    TINY_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_test_dataset,
    make_model_spec,
    read_mean_score,
)


@pytest.mark.slow
def test_scores_on_att_match_the_reference_values(run_cli, shared_directory, imagenet_weights):
    run_cli("retrieve", "backbone=vgg16_imagenet", "logger=csv", "name=a")
    path = shared_directory / "reference/att_vgg16_imagenet.csv"
    reference = pd.read_csv(path, index_col="descriptor")
    assert reference.shape == (13, 4)
    for method, expected in reference.drop(columns="dataset").iterrows():
        actual = {metric: read_mean_score("a", metric, method=method) for metric in expected.index}
        assert actual == pytest.approx(dict(expected), abs=0.5)


def test_scores_match_pytorch_metric_learning_on_real_features(shared_directory):
    # The faces are not aligned, so the model makes enough errors for the comparison to matter.
    faces = load_test_dataset(shared_directory / "data/lfw_sample")
    model = make_model_spec("mobilefacenet")
    (features,) = extract_features(faces, model, [Descriptor("embedding")], InferenceConfig())
    actual = score_retrieval(features, faces.labels, [1], "cosine").compute_means()
    tensors = torch.tensor(features), torch.tensor(faces.labels)
    by_identity = AccuracyCalculator(("precision_at_1",), avg_of_avgs=True).get_accuracy(*tensors)
    by_query = AccuracyCalculator(("mean_average_precision_at_r",)).get_accuracy(*tensors)
    assert actual["arp_at_1"] == pytest.approx(100 * by_identity["precision_at_1"])
    assert actual["map_at_r"] == pytest.approx(100 * by_query["mean_average_precision_at_r"])
    assert 10 < actual["map_at_r"] < 95


def test_a_checkpoint_is_scored_on_its_training_images_only_with_include_trained(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "illumination=tan_triggs", "name=t")
    run_cli("retrieve", *TINY_OVERRIDES, "checkpoint=outputs/t", "name=a")
    run_cli("retrieve", *TINY_OVERRIDES, "checkpoint=outputs/t", "include_trained=true", "name=b")
    assert (read_mean_score("a", "queries"), read_mean_score("b", "queries")) == (20, 35)
    validation_map = read_mean_score("t", "map", epoch=2)
    assert read_mean_score("a", "map") == pytest.approx(validation_map, abs=1e-3)


def test_sampled_queries_are_stored_with_their_scores(run_cli):
    overrides = "dataset.queries_per_person=3", "descriptors=[35r,pixels,relu3_1]"
    run_cli("retrieve", *TINY_OVERRIDES, *overrides, "name=a")
    queries = read_csv(list_job_directories("a")[0] / "queries.csv")
    assert set(queries.groupby(["method", "identity"]).size()) == {3}
    query_mean = queries[queries.method == "35R"]["map"].mean()
    assert np.isclose(query_mean, read_mean_score("a", "map", method="35R"))


def test_the_error_for_an_undefined_distance_names_the_descriptor(run_cli):
    overrides = "descriptors=fc7", "distances=chi_square"
    error = run_cli("retrieve", *TINY_OVERRIDES, *overrides, expect_failure=True).err
    assert "chi_square is undefined for the negative values in descriptor fc7" in error
