import numpy as np
import pytest

from faceprobe.matching import identification, screened_search
from faceprobe.matching.identification import search_gallery


@pytest.fixture(params=[True, False], ids=["bfloat16", "float32"])
def search_screened(request, monkeypatch):
    """Return a function that searches even a small gallery by screening, in uneven tiles."""

    def search(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(identification, "_MIN_SCREENED_SIZE", 0)
            patch.setattr(identification, "iter_distance_bands", None)
            patch.setattr(screened_search, "has_amx", lambda: request.param)
            patch.setattr(screened_search, "_PROBE_BLOCK_SIZE", 17)
            patch.setattr(screened_search, "_GALLERY_BLOCK_SIZE", 33)
            return search_gallery(*arguments, "cosine")

    return search


@pytest.mark.parametrize(
    ("seed", "dimension", "offset"), [(0, 64, 0), (1, 3, 0), (2, 200, 1), (3, 32, 30)]
)
def test_ranks_equal_those_of_a_float64_sort(seed, dimension, offset, search_screened):
    """A large `offset` puts all similarities within bfloat16's resolution of each other."""
    rng = np.random.default_rng(seed)
    vectors = (offset + rng.normal(size=(440, dimension))) * rng.lognormal(0, 3, (440, 1))
    vectors, labels = vectors.astype(np.float32), rng.integers(200, size=440)
    search = search_screened(vectors[:40], labels[:40], vectors[40:], labels[40:])
    unit = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    distances = 1 - unit[:40] @ unit[40:].T
    for ranks, label, row in zip(search.mate_ranks, labels, distances, strict=False):
        expected = 1 + np.flatnonzero(labels[40:][row.argsort()] == label)
        assert ranks[np.isfinite(ranks)].tolist() == expected.tolist()
    assert search.nearest_indices.tolist() == distances.argmin(1).tolist()
    assert search.nearest_distances == pytest.approx(distances.min(1), rel=1e-4)


def test_copies_and_zero_vectors_tie_as_in_the_full_ranking(search_screened):
    rng = np.random.default_rng(0)
    distinct = np.append(rng.normal(size=(9, 48)), np.zeros((1, 48)), axis=0)
    vectors, labels = distinct[rng.integers(10, size=440)], rng.integers(200, size=440)
    arguments = vectors[:40], labels[:40], vectors[40:], labels[40:]
    actual, expected = search_screened(*arguments), search_gallery(*arguments, "cosine")
    assert np.array_equal(actual.mate_ranks, expected.mate_ranks)
    assert np.array_equal(actual.nearest_indices, expected.nearest_indices)
