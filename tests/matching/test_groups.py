"""A group of similar images counts as one image, checked against plain loops."""

import numpy as np
import pytest
import torch

from faceprobe.matching.groups import GroupColumns, draw_one_per_group
from faceprobe.matching.metrics import score_retrieval


@pytest.mark.parametrize("seed", range(5))
def test_grouped_retrieval_equals_a_reference_loop(seed):
    rng = np.random.default_rng(seed)
    groups, vectors = rng.integers(24, size=50), rng.normal(size=(50, 6)).astype(np.float32)
    labels = rng.integers(8, size=24)[groups]
    label_by_group = dict(zip(groups, labels, strict=True))
    precisions, first_hits, weights, query_labels = [], [], [], []
    for vector, query_group, label in zip(vectors, groups, labels, strict=True):
        distances = np.linalg.norm(vectors - vector, axis=1)
        means = {group: distances[groups == group].mean() for group in set(groups) - {query_group}}
        ranking = sorted(means, key=means.get)
        ranks = [rank for rank, group in enumerate(ranking, 1) if label_by_group[group] == label]
        if ranks:
            precisions.append(100 * np.mean([hit / rank for hit, rank in enumerate(ranks, 1)]))
            first_hits.append(100 * (ranks[0] == 1))
            weights.append(1 / (groups == query_group).sum())
            query_labels.append(label)
    identity_means = [
        np.average(first_hits, weights=np.where(np.equal(query_labels, label), weights, 0))
        for label in set(query_labels)
    ]

    scores = score_retrieval(vectors, labels, [1], "euclidean", groups=groups)
    assert scores.per_query["map"] == pytest.approx(precisions)
    assert scores.weights == pytest.approx(weights)
    assert scores.compute_means()["arp_at_1"] == pytest.approx(np.mean(identity_means))
    assert (groups[scores.match_indices] != groups[scores.query_indices, None]).all()


def test_arrays_and_tensors_are_merged_alike():
    rng = np.random.default_rng(0)
    band, columns = rng.random((5, 30), np.float32), GroupColumns(rng.integers(9, size=30))
    assert columns.merge(torch.from_numpy(band)).numpy() == pytest.approx(columns.merge(band))


def test_draws_take_one_image_of_each_group_and_reach_all_images():
    groups, indices = np.array([0, 0, 0, 3, 4, 4, 6]), np.arange(6)
    draws = [draw_one_per_group(groups, indices, [0, epoch]) for epoch in range(30)]
    assert {tuple(groups[draw]) for draw in draws} == {(0, 3, 4)}
    assert set(np.concatenate(draws)) == set(indices)
