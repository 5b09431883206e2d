"""Times identification on generated embeddings of TinyFace's size, beside faiss's exact search.

faceprobe ranks every mate, however far down, and computes all metrics with their intervals. faiss
only finds the 20 nearest entries, which suffices for rank-20 but not for mAP.
"""

import numpy as np

from benchmarks.harness import import_faiss, print_result, run_isolated, time_median

PROBE_COUNT, MATE_COUNT, DISTRACTOR_COUNT = 3728, 4443, 153_428
IDENTITY_COUNT = 2569
FEATURE_COUNT = 512
_MAX_RANK = 20


def _generate_embeddings() -> tuple[np.ndarray, np.ndarray]:
    """Return the unit vectors and the labels of the probes, the mates and the distractors.

    About a third of the probes have no mate among their nearest entries, as in TinyFace.
    """
    rng = np.random.default_rng(0)
    probe_labels = rng.integers(IDENTITY_COUNT, size=PROBE_COUNT)
    labels = np.append(probe_labels, np.arange(MATE_COUNT) % IDENTITY_COUNT)
    vectors = rng.standard_normal((len(labels) + DISTRACTOR_COUNT, FEATURE_COUNT), np.float32)
    centers = rng.standard_normal((IDENTITY_COUNT, FEATURE_COUNT), np.float32)
    vectors[: len(labels)] += rng.uniform(0, 1.2, (len(labels), 1)) * centers[labels]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors, np.append(labels, IDENTITY_COUNT + np.arange(DISTRACTOR_COUNT))


def _measure_faceprobe() -> tuple[float, float]:
    """Return the seconds and the rank-20 rate."""
    from faceprobe.evaluation.identification import IdentificationProtocol
    from faceprobe.evaluation.identification_inputs import IdentificationInputs
    from faceprobe.evaluation.protocol import Embeddings

    vectors, labels = _generate_embeddings()
    indices, rates = np.arange(len(labels)), []
    inputs = IdentificationInputs(
        faces=None,
        names=indices,
        identities=labels,
        probes=indices[:PROBE_COUNT],
        galleries=[indices[PROBE_COUNT:]],
    )

    def search_gallery() -> None:
        embeddings = [Embeddings("embedding", "cosine", vectors)]
        scores = IdentificationProtocol([_MAX_RANK]).compute_scores(inputs, embeddings)
        rates.extend(row["value"] for row in scores.rows if row["metric"] == f"rank_{_MAX_RANK}")

    return time_median(search_gallery, 1), rates[0]


def _measure_faiss() -> tuple[float, float]:
    """Return the seconds and the rank-20 rate."""
    faiss = import_faiss()
    vectors, labels = _generate_embeddings()
    rates = []

    def search_gallery() -> None:
        probes, gallery = vectors[:PROBE_COUNT], vectors[PROBE_COUNT:]
        _, indices = faiss.knn(probes, gallery, _MAX_RANK, faiss.METRIC_INNER_PRODUCT)
        is_mate = labels[PROBE_COUNT + indices] == labels[:PROBE_COUNT, None]
        rates.append(100 * is_mate.any(axis=1).mean())

    return time_median(search_gallery, 1), rates[0]


def main() -> None:
    """Print the time of both searches, which must give the same rank-20 rate."""
    seconds, rate = run_isolated(_measure_faceprobe)
    baseline_seconds, baseline_rate = run_isolated(_measure_faiss)
    np.testing.assert_allclose(rate, baseline_rate, atol=101 / PROBE_COUNT)
    print_result(
        f"TinyFace's size: {PROBE_COUNT:,} probes against {MATE_COUNT + DISTRACTOR_COUNT:,}",
        f"{seconds:.1f} s, every metric",
        f"faiss, exact top {_MAX_RANK}: {baseline_seconds:.1f} s",
        baseline_seconds / seconds,
    )
