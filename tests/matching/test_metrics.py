from collections import defaultdict

import numpy as np
import pytest
import torch

from faceprobe import RetrievalMetrics, UserError
from faceprobe.matching.metrics import compute_scores_from_ranks, score_retrieval
from faceprobe.matching.search import compute_relevant_ranks


def compute_reference_nmrr(ranks, limit):
    penalized_ranks = [rank if rank <= limit else 1.25 * limit for rank in ranks]
    ideal_mean_rank = (1 + len(ranks)) / 2
    return (np.mean(penalized_ranks) - ideal_mean_rank) / (1.25 * limit - ideal_mean_rank)


def compute_reference_means(features, labels, k, query_indices):
    per_identity, per_query = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    max_relevant_count = max(np.sum(labels == labels[query]) for query in query_indices) - 1
    for query in query_indices:
        order = [i for i in np.argsort(np.abs(features - features[query]).sum(1)) if i != query]
        ranks = [rank for rank, i in enumerate(order, 1) if labels[i] == labels[query]]
        if not ranks:
            continue
        image_count, hit_count = len(ranks) + 1, sum(rank <= k for rank in ranks)
        per_identity[f"arp_at_{k}"][labels[query]].append(hit_count / k)
        per_identity[f"arr_at_{k}"][labels[query]].append(hit_count / image_count)
        per_identity[f"f_score_at_{k}"][labels[query]].append(2 * hit_count / (k + image_count))
        rank_limit = min(4 * len(ranks), 2 * max_relevant_count)
        per_query["anmrr"].append(compute_reference_nmrr(ranks, rank_limit))
        per_query[f"anmrr_at_{k}"].append(compute_reference_nmrr(ranks[:k], 4 * len(ranks[:k])))
        precisions = {rank: count / rank for count, rank in enumerate(ranks, 1)}
        per_query["map"].append(sum(precisions.values()) / len(ranks))
        per_query["map_at_r"].append(
            sum(precisions[rank] for rank in ranks if rank <= len(ranks)) / len(ranks)
        )
    identity_means = {
        name: [np.mean(scores) for scores in scores_by_label.values()]
        for name, scores_by_label in per_identity.items()
    }
    return {name: 100 * np.mean(values) for name, values in (identity_means | per_query).items()}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("k", [1, 4, 100])
def test_every_metric_matches_a_reference_loop(seed, k, monkeypatch):
    monkeypatch.setattr("faceprobe.matching.distances._MAX_TILE_ROWS", 16)
    generator = np.random.default_rng(seed)
    # The classes are unbalanced, and the last two have a single image.
    labels = np.append(generator.geometric(0.25, 60), [98, 99])
    features = generator.standard_normal((100, 5))[labels] + generator.standard_normal((62, 5))
    query_indices = np.arange(0, 62, 3) if seed % 2 else None
    scores = score_retrieval(features, labels, [k], "l1", query_indices)
    queries = range(62) if query_indices is None else query_indices
    expected = compute_reference_means(features, labels, k, queries)
    assert scores.compute_means() == pytest.approx(expected)
    singleton_count = sum(np.sum(labels == labels[query]) == 1 for query in queries)
    assert scores.unmatched_query_count == singleton_count
    assert not (scores.match_indices == scores.query_indices[:, None]).any()


@pytest.mark.parametrize("seed", range(20))
def test_ranks_match_a_full_sort_with_ties_and_outliers(seed):
    generator = np.random.default_rng(seed)
    levels = generator.choice([0, 1e-38, 1e-20, 0.5, 1, 1e30], 4), generator.random(seed * 9 + 1)
    band = generator.choice(np.concatenate(levels), (30, 200)).astype(np.float32)
    labels, tie_order = generator.integers(seed + 1, size=200), generator.permutation(200)
    ranks = compute_relevant_ranks(band, tie_order, np.arange(30), labels[:30], labels, 199)
    for query, distances in enumerate(band):
        sorted_columns = [i for i in np.lexsort((tie_order, distances)) if i != query]
        expected = np.flatnonzero(labels[sorted_columns] == labels[query]) + 1
        assert ranks[query][np.isfinite(ranks[query])].tolist() == expected.tolist()


def test_anmrr_of_a_worked_example():
    scores = compute_scores_from_ranks(np.array([[1.0, 3, 4, 9]]), [1], 4)
    assert scores["anmrr"] == pytest.approx(400 / 15)


@pytest.mark.parametrize("distance", ["chi_square", "cosine", "euclidean"])
@pytest.mark.parametrize("value", [0, 0.25])
def test_constant_descriptors_score_at_chance(distance, value):
    features, labels = np.full((400, 8), value), np.arange(400) // 10
    means = score_retrieval(features, labels, [10], distance).compute_means()
    assert means["arp_at_10"] == pytest.approx(100 * 9 / 399, abs=0.3)
    assert means["map"] < 5


def test_a_query_with_a_duplicate_retrieves_the_duplicate_and_not_itself():
    scores = score_retrieval([[0.0], [0], [1], [5]], [0, 1, 1, 0], [1], "l1")
    assert scores.match_indices[:2, 0].tolist() == [1, 0]


def test_padded_and_shuffled_batches_count_each_sample_once():
    features, labels = torch.randn(11, 4, generator=torch.manual_seed(0)), torch.arange(11) % 3
    single_batch_metrics, padded_metrics = RetrievalMetrics(), RetrievalMetrics()
    single_batch_metrics.update(features, labels)
    for indices in (torch.arange(1, 12, 2) % 11, torch.arange(0, 11, 2)):
        padded_metrics.update(features[indices], labels[indices], indices)
    assert padded_metrics.compute() == single_batch_metrics.compute()


def test_retrieval_without_relevant_images_is_an_error():
    with pytest.raises(UserError, match="two or more images"):
        score_retrieval(np.eye(3), [0, 1, 2], [1], "l1")
