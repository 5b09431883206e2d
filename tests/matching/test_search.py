import numpy as np
import pytest
import torch

from faceprobe import UserError, nearest
from faceprobe.matching.distances import DISTANCES, compute_paired_distances
from faceprobe.matching.search import select_nearest_columns


def compute_reference_distances(queries, gallery, distance):
    """Return the (Q, N) distances by their definitions, in float64."""
    x, y = queries.astype(np.float64)[:, None], gallery.astype(np.float64)
    match distance:
        case "chi_square":
            return 0.5 * np.sum((x - y) ** 2 / np.where(x + y > 0, x + y, np.inf), -1)
        case "cosine":
            norm_products = np.linalg.norm(x, axis=-1) * np.linalg.norm(y, axis=-1)
            return 1 - np.sum(x * y, -1) / np.where(norm_products > 0, norm_products, np.inf)
        case "euclidean":
            return np.sqrt(np.sum((x - y) ** 2, -1))
        case "l1":
            return np.sum(np.abs(x - y), -1)
        case "d1":
            return np.sum(np.abs(x - y) / (1 + x + y), -1)
        case "emd":
            return np.sum(np.abs(x.cumsum(-1) - y.cumsum(-1)), -1)


def make_vectors(kind, dimension, seed=0):
    generator = np.random.default_rng(seed)
    vectors = np.maximum(generator.standard_normal((45, dimension)), 0)
    if kind == "tied":
        vectors = vectors[generator.integers(4, size=45)]
    elif kind == "zero":
        vectors[::3] = 0
    elif kind == "nearly equal":
        vectors = vectors[0] + 1 + 1e-3 * generator.random((45, dimension))
    elif kind == "tiny":
        vectors *= 1e-9
    return vectors.astype(np.float32)


@pytest.fixture(params=["one tile", "many tiles"])
def tiling(request, monkeypatch):
    if request.param == "many tiles":
        monkeypatch.setattr("faceprobe.matching.distances._MAX_TILE_ROWS", 7)
        monkeypatch.setattr("faceprobe.matching.distances._MAX_CACHED_TILE_ELEMENTS", 5 * 7 * 7)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
        monkeypatch.setattr("faceprobe.matching.kernels._MIN_OPERATIONS_PER_THREAD", 1)


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("kind", ["random", "tied", "zero", "nearly equal", "tiny"])
@pytest.mark.parametrize("dimension", [3, 1100])
def test_neighbors_match_a_float64_brute_force_search(distance, kind, dimension, tiling):
    gallery = make_vectors(kind, dimension)
    for queries in (gallery, gallery[:9].copy()):
        reference = compute_reference_distances(queries, gallery, distance)
        distances, indices = nearest(queries, gallery, 6, distance)
        # Cumulative sums are rounded to float32 before they are subtracted.
        tolerances = {"emd": 6e-8 * dimension * float(gallery.sum(1).max()), "cosine": 1e-14}
        expected = pytest.approx(
            np.sort(reference)[:, :6], rel=2e-4, abs=tolerances.get(distance, 0)
        )
        assert distances == expected
        assert np.take_along_axis(reference, indices, 1) == expected
        assert all(len(set(row)) == 6 for row in indices)


@pytest.mark.parametrize("distance", DISTANCES)
def test_ties_go_to_the_lower_index_and_k_may_exceed_the_gallery(distance, tiling):
    gallery = np.full((50, 9), 0.3)
    distances, indices = nearest(gallery[:2], gallery, 99, distance)
    assert indices.tolist() == [list(range(50))] * 2
    assert not distances.any()


@pytest.mark.parametrize("distance", DISTANCES)
def test_paired_distances_follow_the_formula(distance):
    first, second = make_vectors("random", 20, 1), make_vectors("random", 20, 2)
    expected = compute_reference_distances(first, second, distance).diagonal()
    assert compute_paired_distances(first, second, distance) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("column_count", [2, 63, 64, 65, 200, 1000])
@pytest.mark.parametrize("distinct_count", [1, 7, 10**6])
def test_selected_columns_match_a_full_sort_at_any_width_and_with_ties(
    column_count, distinct_count
):
    rng = np.random.default_rng([column_count, distinct_count])
    band = rng.integers(distinct_count, size=(30, column_count)).astype(np.float32)
    band[:3] = np.sort(band[:3])
    band[3:6] = np.sort(band[3:6])[:, ::-1]
    tie_order = rng.permutation(column_count)
    excluded = np.where(np.arange(len(band)) % 2, band.argmin(1), -1)
    expected = [
        [tie_order[j] for j in np.lexsort((tie_order, row)) if j != skipped]
        for row, skipped in zip(band, excluded, strict=True)
    ]
    for k in {min(k, column_count - 1) for k in (1, 10, 63, 64, 150)}:
        selected = select_nearest_columns(band, k, tie_order, excluded)
        assert selected.tolist() == [row[:k] for row in expected]


def test_tensor_inputs_give_tensor_outputs_that_ignore_autocast():
    vectors = torch.from_numpy(make_vectors("random", 64)).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        distances, indices = nearest(vectors, vectors, 3)
    expected = nearest(vectors.detach().numpy(), vectors.detach().numpy(), 3)
    assert torch.equal(distances, torch.from_numpy(expected[0]))
    assert torch.equal(indices, torch.from_numpy(expected[1]))


def test_empty_inputs_give_empty_outputs_and_the_input_stays_writable():
    vectors = make_vectors("random", 4)
    assert nearest(vectors[:0], vectors, 3)[1].shape == (0, 3)
    assert nearest(vectors, vectors[:0], 3)[1].shape == (45, 0)
    assert vectors.flags.writeable


@pytest.mark.parametrize(
    ("queries", "k", "distance", "message"),
    [
        ([[np.nan, 1]], 1, "l1", "NaN or infinity in the queries"),
        ([[np.inf, 1]], 1, "cosine", "NaN or infinity"),
        ([[1e30, 1]], 1, "euclidean", "too large"),
        ([[-1, 1]], 1, "chi_square", "chi_square is undefined for the negative"),
        ([[-1, 1]], 1, "d1", "d1 is undefined"),
        ([[1, 1, 1]], 1, "l1", "3 dimensions, but the gallery has 2"),
        ([1, 1], 1, "l1", "matrix"),
        ([[1, 1]], 0, "l1", "k must be"),
        ([[1, 1]], 1, "manhattan", "Unknown distance"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(queries, k, distance, message):
    with pytest.raises(UserError, match=message):
        nearest(queries, [[1, 2], [3, 4]], k, distance)
