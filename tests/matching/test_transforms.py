import numpy as np
import pytest
import scipy.fft
import torch
from sklearn import decomposition

from faceprobe.matching.dct import compute_block_dct, compute_vector_dct, compute_zigzag_order
from faceprobe.matching.pca import PCA, project_onto_row_span

IMAGE = np.random.default_rng(0).random((20, 35))


def test_zigzag_order_matches_jpeg():
    assert compute_zigzag_order(4) == [0, 1, 4, 8, 5, 2, 3, 6, 9, 12, 13, 10, 7, 11, 14, 15]


def test_block_dct_matches_scipy():
    padded = np.pad(IMAGE, ((0, 12), (0, 13)), mode="edge")
    blocks = [padded[y : y + 16, x : x + 16] for y in (0, 16) for x in (0, 16, 32)]
    retained_indices = compute_zigzag_order(16)[:218]
    expected = [scipy.fft.dctn(block, norm="ortho").ravel()[retained_indices] for block in blocks]
    (actual,) = compute_block_dct(torch.tensor(IMAGE)[None], 0.85).numpy()
    assert actual == pytest.approx(np.ravel(expected))


def test_vector_dct_matches_scipy():
    expected = scipy.fft.dct(IMAGE, norm="ortho")[:, :28]
    assert compute_vector_dct(torch.tensor(IMAGE), 0.8).numpy() == pytest.approx(expected)


@pytest.mark.parametrize(("dimension", "rank"), [(5, 5), (60, 11)])
def test_pca_matches_scikit_learn_and_stops_at_the_rank(dimension, rank):
    vectors = torch.randn(20, dimension, dtype=torch.float64, generator=torch.manual_seed(0))
    expected = decomposition.PCA(rank).fit(vectors[:12].numpy()).transform(vectors.numpy())
    for inputs in (vectors, project_onto_row_span(vectors)):
        scores = PCA.fit(inputs[:12]).transform(inputs)
        assert scores.abs().numpy() == pytest.approx(np.abs(expected))
