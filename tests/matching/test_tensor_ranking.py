"""The ranking that a GPU runs, on CPU tensors here, against the CPU's own kernels."""

import numpy as np
import pytest
import torch

from faceprobe.matching import tensor_ranking
from faceprobe.matching.distances import DISTANCES, compute_paired_distances
from faceprobe.matching.metrics import score_retrieval
from faceprobe.matching.search import nearest

GPU = pytest.param(
    "cuda",
    marks=[
        pytest.mark.gpu,
        pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    ],
)


@pytest.fixture(params=["cpu", GPU])
def device(request, monkeypatch):
    monkeypatch.setattr(tensor_ranking, "_MAX_BAND_ELEMENTS", 1000)
    monkeypatch.setattr(tensor_ranking, "_MAX_CHUNK_ELEMENTS", 700)
    monkeypatch.setattr("faceprobe.matching.distances._TENSOR_DEVICE_TYPES", [request.param])
    return torch.device(request.param)


@pytest.fixture
def vectors():
    """Sparse non-negative vectors, with exact duplicates and a zero vector."""
    values = np.random.default_rng(0).normal(size=(70, 24)).clip(0).astype(np.float32)
    values[10], values[20:24] = 0, values[3]
    return values


@pytest.mark.parametrize("distance", DISTANCES)
def test_neighbors_scores_and_paired_distances_equal_the_cpus(device, vectors, distance):
    distances, indices = nearest(vectors[:31], vectors, 9, distance, device=device)
    expected_distances, expected_indices = nearest(vectors[:31], vectors, 9, distance)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(indices, expected_indices)

    labels = np.arange(70) % 9 + 100 * (np.arange(70) == 5)  # One identity has a single image.
    for queries in (None, np.arange(0, 70, 5)):
        scores = score_retrieval(vectors, labels, [1, 5], distance, queries, device=device)
        expected = score_retrieval(vectors, labels, [1, 5], distance, queries)
        assert scores.compute_means() == pytest.approx(expected.compute_means())
        np.testing.assert_array_equal(scores.match_indices, expected.match_indices)

    pairs = vectors, vectors[::-1], distance
    np.testing.assert_allclose(
        compute_paired_distances(*pairs, device), compute_paired_distances(*pairs), 1e-5, 1e-6
    )


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-1, "negative")])
def test_invalid_vectors_are_rejected(device, vectors, value, message):
    vectors[40, 2] = value
    with pytest.raises(ValueError, match=message):
        nearest(vectors, vectors, 1, "chi_square", device=device)
