"""Times reading the lists of a generated set of IJB-C's size and scoring its embeddings.

The baseline is the usual NumPy script: it loops over the templates, gathers the pairs in chunks and
takes scikit-learn's ROC. Both must give the same rates. Neither time includes the images.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import get_peak_rss_gb, print_result, run_isolated

IMAGE_COUNT = 469_375
GALLERY_COUNT, PROBE_COUNT = 3531, 19_593
IMPOSTOR_PAIR_COUNT = 15_638_932
FEATURE_COUNT = 512
FALSE_ACCEPT_RATES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
# The usual scripts take 10,000 or 100,000 pairs at a time, and the smaller chunk is the faster.
_BASELINE_CHUNK_SIZE = 10_000
_GENERATION_CHUNK_SIZE = 10_000

type Measurement = tuple[float, float, list[float]]  # Seconds, peak GB, and each TAR in percent.


def _write_list(root: Path, suffix: str, *columns: np.ndarray) -> None:
    table = pd.DataFrame(dict(enumerate(columns)))
    table.to_csv(root / f"meta/ijbc_{suffix}.txt", sep=" ", header=False, index=False)


def _generate_set(root: Path) -> None:
    """Write the three lists and `embeddings.npy` under `root`."""
    rng, template_count = np.random.default_rng(0), GALLERY_COUNT + PROBE_COUNT
    (root / "meta").mkdir()
    probe_subjects = rng.integers(GALLERY_COUNT, size=PROBE_COUNT)
    subjects = np.append(np.arange(GALLERY_COUNT), probe_subjects)
    ids = np.sort(rng.choice(8 * template_count, template_count, replace=False))
    extra_templates = rng.integers(template_count, size=IMAGE_COUNT - template_count)
    templates = np.sort(np.append(np.arange(template_count), extra_templates))
    names = np.array([f"{index + 1}.jpg" for index in range(IMAGE_COUNT)])
    media = 6 * templates + rng.integers(6, size=IMAGE_COUNT)
    _write_list(root, "face_tid_mid", names, ids[templates], media)
    landmarks, scores = rng.uniform(20, 200, (10, IMAGE_COUNT)), rng.uniform(0.1, 1, IMAGE_COUNT)
    _write_list(root, "name_5pts_score", names, *landmarks.round(3), scores.round(3))

    is_listed = rng.random((GALLERY_COUNT, PROBE_COUNT), np.float32) < IMPOSTOR_PAIR_COUNT / (
        (GALLERY_COUNT - 1) * PROBE_COUNT
    )
    is_listed[probe_subjects, np.arange(PROBE_COUNT)] = True
    first, second = np.nonzero(is_listed)
    labels = (first == probe_subjects[second]).astype(np.int8)
    _write_list(root, "template_pair_label", ids[first], ids[GALLERY_COUNT + second], labels)

    # A template's images share most of their noise, so that pooling leaves errors.
    centers = rng.standard_normal((GALLERY_COUNT, FEATURE_COUNT), np.float32)[subjects]
    centers *= rng.uniform(0.3, 1.5, (template_count, 1))
    centers += rng.standard_normal(centers.shape, np.float32)
    shape = IMAGE_COUNT, FEATURE_COUNT
    vectors = np.lib.format.open_memmap(root / "embeddings.npy", "w+", np.float32, shape)
    for start in range(0, IMAGE_COUNT, _GENERATION_CHUNK_SIZE):
        means = centers[templates[start : start + _GENERATION_CHUNK_SIZE]]
        vectors[start : start + len(means)] = means + rng.standard_normal(means.shape, np.float32)


def _measure_faceprobe(root: Path) -> Measurement:
    from faceprobe.data.sources.ijb import IJBFiles, read_image_list
    from faceprobe.data.sources.template_pair_list import read_template_pairs
    from faceprobe.evaluation import template_verification as verification
    from faceprobe.evaluation.protocol import Embeddings
    from faceprobe.evaluation.template_faces import TemplateFaces, build_image_pooling

    start_time = time.perf_counter()
    files = IJBFiles(root, "ijbc")
    images = read_image_list(files)
    template_ids = np.unique(images.template_ids)
    pairs = read_template_pairs(files.get_list_path("template_pair_label.txt"), template_ids)
    matrix = build_image_pooling(images, template_ids, ["detector_score"])
    inputs = verification.TemplateVerificationInputs(
        faces=None,
        templates=TemplateFaces(None, matrix),
        template_ids=template_ids,
        pairs=pairs,
        labels=verification.infer_identity_labels(pairs, len(template_ids)),
    )
    embeddings = Embeddings("embedding", "cosine", np.load(root / "embeddings.npy", "r"))
    protocol = verification.TemplateVerificationProtocol(FALSE_ACCEPT_RATES)
    rows = protocol.compute_scores(inputs, [embeddings]).rows[: len(FALSE_ACCEPT_RATES)]
    return time.perf_counter() - start_time, get_peak_rss_gb(), [row["value"] for row in rows]


def _measure_baseline(root: Path) -> Measurement:
    from sklearn.metrics import roc_curve

    def read_list(suffix: str) -> pd.DataFrame:
        return pd.read_csv(root / f"meta/ijbc_{suffix}.txt", sep=" ", header=None)

    start_time = time.perf_counter()
    template_ids, media_ids = read_list("face_tid_mid")[[1, 2]].to_numpy().T.copy()
    detector_scores = read_list("name_5pts_score")[11].to_numpy(np.float32)
    first_ids, second_ids, labels = read_list("template_pair_label").to_numpy().T
    vectors = np.load(root / "embeddings.npy") * detector_scores[:, None]

    distinct_ids = np.unique(template_ids)
    templates = np.zeros((len(distinct_ids), FEATURE_COUNT))
    for template, template_id in zip(templates, distinct_ids, strict=True):
        indices = np.flatnonzero(template_ids == template_id)
        for media_id in np.unique(media_ids[indices]):
            template += vectors[indices[media_ids[indices] == media_id]].mean(axis=0)
    templates /= np.linalg.norm(templates, axis=1, keepdims=True)

    indices_by_id = np.zeros(distinct_ids.max() + 1, int)
    indices_by_id[distinct_ids] = np.arange(len(distinct_ids))
    similarities = np.empty(len(labels))
    for start in range(0, len(labels), _BASELINE_CHUNK_SIZE):
        chunk = slice(start, start + _BASELINE_CHUNK_SIZE)
        first, second = (templates[indices_by_id[ids[chunk]]] for ids in (first_ids, second_ids))
        similarities[chunk] = (first * second).sum(axis=1)
    far, tar, _ = roc_curve(labels, similarities)
    rates = [100 * tar[far <= rate].max() for rate in FALSE_ACCEPT_RATES]
    return time.perf_counter() - start_time, get_peak_rss_gb(), rates


def main() -> None:
    """Print the time and the peak memory of faceprobe and of the NumPy script."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        run_isolated(_generate_set, root)
        run_isolated(_measure_faceprobe, root)  # This compiles the kernels.
        seconds, peak_gb, rates = run_isolated(_measure_faceprobe, root)
        baseline_seconds, baseline_peak_gb, baseline_rates = run_isolated(_measure_baseline, root)
    # Rounding may move one genuine pair across a threshold.
    np.testing.assert_allclose(rates, baseline_rates, atol=101 / PROBE_COUNT)
    print_result(
        f"IJB-C's size: reading the lists and scoring {IMAGE_COUNT:,} embeddings",
        f"{seconds:.1f} s, {peak_gb:.1f} GB",
        f"NumPy script: {baseline_seconds:.0f} s, {baseline_peak_gb:.1f} GB",
        baseline_seconds / seconds,
    )
