"""Times exact top-10 search and retrieval metrics at PaSC's size, without process tuning.

Search throughput is in terms per second, where a term is one coordinate of one pair of vectors.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import import_faiss, print_result, run_isolated, time_median
from faceprobe.resources import count_usable_cores

IMAGE_COUNT = 8718
IDENTITY_COUNT = 293
FEATURE_COUNT = 4096


def _generate_features() -> tuple[np.ndarray, np.ndarray]:
    """Return non-negative (N, D) float32 vectors that sum to 1, and their (N,) labels.

    The identities' clusters overlap, so that retrieval makes errors.
    """
    rng = np.random.default_rng(0)
    labels = rng.integers(IDENTITY_COUNT, size=IMAGE_COUNT)
    centers = rng.standard_normal((IDENTITY_COUNT, FEATURE_COUNT), np.float32)
    noise = rng.standard_normal((IMAGE_COUNT, FEATURE_COUNT), np.float32)
    vectors = np.maximum(0.25 * centers[labels] + noise, 0)
    return vectors / vectors.sum(axis=1, keepdims=True), labels


def _measure_throughput(distance: str) -> float:
    from faceprobe import nearest

    gallery, _ = _generate_features()
    queries = gallery[:1000]
    seconds = time_median(lambda: nearest(queries, gallery, 10, distance), 5)
    return len(queries) * gallery.size / seconds


def measure_scikit_learn_throughput() -> float:
    """Return the terms per second of top-10 search with scikit-learn's chi-square kernel."""
    from sklearn.metrics.pairwise import additive_chi2_kernel

    gallery, _ = _generate_features()
    core_count = count_usable_cores()
    queries = gallery[: 16 * core_count]
    shards = np.array_split(queries, min(core_count, len(queries)))

    def search_shard(shard: np.ndarray) -> np.ndarray:
        return np.argpartition(-additive_chi2_kernel(shard, gallery), 10)[:, :10]

    # Threads use all cores here, because the kernel releases the GIL.
    with ThreadPoolExecutor(core_count) as pool:
        seconds = time_median(lambda: list(pool.map(search_shard, shards)))
    return len(queries) * gallery.size / seconds


def _measure_faiss_throughput() -> float:
    faiss = import_faiss()
    gallery, _ = _generate_features()
    queries = gallery[:500]
    seconds = time_median(lambda: faiss.knn(queries, gallery, 10, faiss.METRIC_L1))
    return len(queries) * gallery.size / seconds


def _time_metrics() -> float:
    import torch

    from faceprobe import RetrievalMetrics

    vectors, labels = map(torch.from_numpy, _generate_features())

    def compute_metrics() -> None:
        metrics = RetrievalMetrics(ks=[1])
        metrics.update(vectors, labels)
        metrics.compute()

    return time_median(compute_metrics, 5)


def _time_baseline_metrics(backend: str) -> float:
    """Time pytorch-metric-learning with the k-NN `backend`, which is `torch` or `faiss`."""
    faiss = import_faiss()  # This must precede the import by pytorch-metric-learning.
    import torch
    from pytorch_metric_learning.distances import DotProductSimilarity
    from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN, FaissKNN

    vectors, labels = map(torch.from_numpy, _generate_features())
    if backend == "torch":
        knn = CustomKNN(DotProductSimilarity(), 1024)
    else:
        knn = FaissKNN(index_init_fn=faiss.IndexFlatIP)
    metric_names = "precision_at_1", "mean_average_precision_at_r"
    calculator = AccuracyCalculator(metric_names, k="max_bin_count", knn_func=knn)
    normalize = torch.nn.functional.normalize
    return time_median(lambda: calculator.get_accuracy(normalize(vectors), labels))


def main() -> None:
    """Print the search throughput for two distances, and the time of all retrieval metrics."""
    for distance, library, measure_baseline in (
        ("chi_square", "scikit-learn", measure_scikit_learn_throughput),
        ("l1", "faiss", _measure_faiss_throughput),
    ):
        throughput = run_isolated(_measure_throughput, distance)
        baseline_throughput = run_isolated(measure_baseline)
        print_result(
            f"Top-10 by {distance}, {FEATURE_COUNT:,} dimensions",
            f"{throughput / 1e9:.1f} billion terms/s",
            f"{library}, all cores: {baseline_throughput / 1e9:.2f}",
            throughput / baseline_throughput,
        )
    seconds = run_isolated(_time_metrics)
    baseline_seconds, fastest_backend = min(
        (run_isolated(_time_baseline_metrics, backend), backend) for backend in ("torch", "faiss")
    )
    print_result(
        f"Every retrieval metric by cosine, {IMAGE_COUNT:,} x {FEATURE_COUNT:,}",
        f"{seconds:.2f} s",
        f"pytorch-metric-learning ({fastest_backend}), two metrics: {baseline_seconds:.2f} s",
        baseline_seconds / seconds,
    )
