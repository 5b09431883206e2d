from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, top_k_accuracy_score

from faceprobe import UserError
from faceprobe.data.gallery_splits import GallerySplitConfig, draw_gallery_split
from faceprobe.data.sources.tinyface import find_tinyface_records
from faceprobe.evaluation.identification import IdentificationProtocol
from faceprobe.evaluation.identification_inputs import IdentificationInputs
from faceprobe.evaluation.protocol import Embeddings
from faceprobe.runs.results import read_csv
from tests.helpers import (
    TINY_OVERRIDES,
    list_job_directories,
    load_test_dataset,
    make_image_directory,
    read_run_results,
    save_synthetic_face,
)

PIXEL_OVERRIDES = "descriptors=pixels", "crop=none", "backbone=vgg_mini", "logger=csv", "name=a"


def score_vectors(vectors, labels, probes, galleries, groups=None, **options):
    """Return the protocol's `Scores`, and its rows by metric."""
    names = np.arange(len(labels)).astype(str)
    inputs = IdentificationInputs(
        faces=None,
        names=names,
        identities=labels,
        probes=probes,
        galleries=galleries,
        similarity_groups=groups,
    )
    embeddings = [Embeddings("method", "cosine", vectors.astype(np.float32))]
    scores = IdentificationProtocol(**options).compute_scores(inputs, embeddings)
    return scores, {row["metric"]: row for row in scores.rows}


def draw_vectors(rng, labels, noise=1.0):
    centers = rng.standard_normal((labels.max() + 1, 12))
    vectors = centers[labels] + noise * rng.standard_normal((len(labels), 12))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_trapezoidal_ap(is_mate_by_rank):
    area, hit_count, previous_precision = 0, 0, 1
    for rank, is_mate in enumerate(is_mate_by_rank, 1):
        hit_count += is_mate
        area += is_mate / sum(is_mate_by_rank) * (previous_precision + hit_count / rank) / 2
        previous_precision = hit_count / rank
    return area


def compute_tpir(similarities, is_mate, rate):
    """Try every threshold, and keep the best TPIR among those with an FPIR within `rate`."""
    best_scores, is_mated = similarities.max(1), is_mate.any(1)
    is_first = np.array([row[i] for row, i in zip(is_mate, similarities.argmax(1), strict=True)])
    return max(
        100 * np.mean((is_first & (best_scores > threshold))[is_mated])
        for threshold in best_scores
        if np.mean(best_scores[~is_mated] > threshold) <= rate
    )


@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_explicit_loops_and_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    # Identities below 20 may have mates, those from 30 are distractors, and the rest are impostors.
    gallery_labels = np.append(rng.integers(20, size=45), np.arange(30, 70))
    labels = np.append(rng.integers(30, size=150), gallery_labels)
    vectors, probes, gallery = draw_vectors(rng, labels), np.arange(150), np.arange(150, 235)
    rates = [0.001, 0.05, 0.3]
    scores, rows = score_vectors(vectors, labels, probes, [gallery], false_accept_rates=rates)
    similarities = vectors[probes] @ vectors[gallery].T
    is_mate = labels[probes, None] == gallery_labels
    mated = np.flatnonzero(is_mate.any(1))
    rankings = [is_mate[index][np.argsort(-similarities[index])].tolist() for index in mated]
    cmc = [100 * np.mean([any(ranking[:k]) for ranking in rankings]) for k in range(1, 86)]
    average_precisions = [average_precision_score(is_mate[i], similarities[i]) for i in mated]
    expected = {
        **{f"rank_{k}": cmc[k - 1] for k in (1, 5, 10, 20)},
        "map": 100 * np.mean(average_precisions),
        "trapezoidal_map": 100 * np.mean(list(map(compute_trapezoidal_ap, rankings))),
        "tpir_at_fpir_0.001": np.nan,
        **{f"tpir_at_fpir_{r}": compute_tpir(similarities, is_mate, r) for r in rates[1:]},
        "mated_probes": len(mated),
        "non_mated_probes": 150 - len(mated),
        "gallery_size": 85,
    }
    assert {name: row["value"] for name, row in rows.items()} == pytest.approx(
        expected, nan_ok=True
    )
    assert scores.tables["cmc.csv"].rate.tolist() == pytest.approx(cmc)
    for _, fpir, tpir in scores.tables["open_set.csv"].to_numpy()[::7]:
        assert tpir == pytest.approx(compute_tpir(similarities, is_mate, fpir / 100 + 1e-9))
    assert scores.outcomes.nearest.tolist() == list(map(str, 150 + similarities.argmax(1)))
    assert scores.outcomes["fpir_at_0.3"].mean() == pytest.approx(29, abs=1)


def test_two_galleries_pool_their_ranks_and_average_their_tpirs():
    rng = np.random.default_rng(0)
    labels = np.append(np.arange(30), rng.integers(30, size=200))
    vectors, probes = draw_vectors(rng, labels), np.arange(30, 230)
    galleries = [np.arange(8), np.arange(8, 30)]
    _, rows = score_vectors(vectors, labels, probes, galleries, false_accept_rates=[0.1])
    hit_count, tpirs = 0, []
    for gallery in galleries:
        similarities, is_mate = (
            vectors[probes] @ vectors[gallery].T,
            labels[probes, None] == gallery,
        )
        mated = is_mate.any(1)
        hit_count += top_k_accuracy_score(
            labels[probes][mated], similarities[mated], k=5, normalize=False, labels=gallery
        )
        tpirs.append(compute_tpir(similarities, is_mate, 0.1))
    assert rows["rank_5"]["value"] == pytest.approx(hit_count / 2)
    assert rows["tpir_at_fpir_0.1"]["value"] == pytest.approx(np.mean(tpirs))


def test_constant_embedding_scores_at_chance_and_accepts_nothing():
    labels = np.concatenate([np.arange(10), np.arange(900, 950), np.arange(500)])
    _, rows = score_vectors(np.ones((560, 4)), labels, np.arange(60), [np.arange(60, 560)])
    assert rows["rank_10"]["value"] <= 10
    assert rows["tpir_at_fpir_0.1"]["value"] == 0


def test_grouped_copies_change_no_score():
    rng = np.random.default_rng(0)
    labels = np.append(np.arange(20), rng.integers(40, size=100))
    vectors = draw_vectors(rng, labels)
    _, expected = score_vectors(vectors, labels, np.arange(20, 120), [np.arange(20)])
    copies = np.sort(np.append(np.arange(120), rng.integers(120, size=150)))
    probes, gallery = np.flatnonzero(copies >= 20), np.flatnonzero(copies < 20)
    _, rows = score_vectors(vectors[copies], labels[copies], probes, [gallery], copies)
    for name in ("rank_1", "rank_5", "map", "tpir_at_fpir_0.1"):
        for column in ("value", "lower_bound", "upper_bound"):
            assert rows[name][column] == pytest.approx(expected[name][column])


def test_tensor_ranking_gives_the_scores_of_the_cpu_kernels(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.append(np.arange(40) // 2, rng.integers(40, size=100))
    groups = np.append(np.arange(40) // 2, np.arange(20, 120))
    arguments = draw_vectors(rng, labels), labels, np.arange(40, 140), [np.arange(40)], groups
    expected = score_vectors(*arguments)[0].outcomes
    monkeypatch.setattr("faceprobe.matching.distances._TENSOR_DEVICE_TYPES", ("cpu",))
    actual = score_vectors(*arguments, device="cpu")[0].outcomes
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_tpir_interval_covers_the_mean_over_new_identities():
    rng = np.random.default_rng(0)
    labels = np.append(np.arange(150), np.repeat(np.arange(300), 2))
    options = {"ks": [1], "false_accept_rates": [0.02]}
    bounds = []
    for _ in range(60):
        vectors = draw_vectors(rng, labels, 0.4)
        _, rows = score_vectors(vectors, labels, np.arange(150, 750), [np.arange(150)], **options)
        bounds.append(
            [rows["tpir_at_fpir_0.02"][k] for k in ("lower_bound", "value", "upper_bound")]
        )
    lower, values, upper = np.transpose(bounds)
    assert np.mean((lower <= values.mean()) & (values.mean() <= upper)) >= 0.88
    assert np.mean(upper - lower) < 1.5 * 2 * 1.96 * values.std()


def test_seeded_split_keeps_similar_images_on_one_side():
    faces = load_test_dataset()
    groups = [f"{index // 2}" for index in range(len(faces))]
    samples = [replace(s, similarity_group=g) for s, g in zip(faces.samples, groups, strict=True)]
    faces, galleries = replace(faces, samples=samples), set()
    for seed in range(6):
        gallery, probes, _ = draw_gallery_split(faces, GallerySplitConfig(1, 0.34, seed))
        assert sorted([*gallery, *probes]) == list(range(48))
        assert not set(gallery // 2) & set(probes // 2)
        assert len(set(gallery // 2)) == len(set(faces.labels[gallery])) == 4
        galleries.add(tuple(gallery))
    assert len(galleries) == 6


def read_values(run="a"):
    results = read_run_results(run)
    results = results[results.subset.isna()] if "subset" in results else results
    return dict(zip(results.metric, results.value, strict=True))


def test_open_set_sweep_is_reported_with_intervals(run_cli):
    overrides = "split.held_out=0.4", "false_accept_rates=[0.2,0.01]", "mirror=false,true"
    run_cli("identify", "-m", *TINY_OVERRIDES, *overrides, "metric=tpir_at_fpir_0.2", "name=a")
    values = read_values()
    assert [values[k] for k in ("gallery_size", "mated_probes", "non_mated_probes")] == [3, 18, 14]
    assert np.isnan(values["tpir_at_fpir_0.01"])
    assert len(read_csv(Path("outputs/a/tables/comparisons.csv"))) == 1
    assert (list_job_directories("a")[0] / "open_set.csv").exists()


def write_manifest(root, rows):
    make_image_directory(root, ("ann", "bob", "cy", "dan"))
    (root / "m.csv").write_text("\n".join(["path,identity,split,group,sex", *rows]))
    return "dataset=manifest", f"dataset.root={root / 'm.csv'}", *PIXEL_OVERRIDES


MANIFEST_ROWS = [
    *("ann/0.png,ann,gallery,video,f", "ann/1.png,ann,probe,,f", "ann/2.png,ann,probe,,f"),
    *("bob/0.png,bob,gallery,,m", "bob/1.png,bob,probe,,m", "bob/2.png,bob,train,,m"),
    "dan/0.png,,gallery,,",
]


def test_manifest_probes_that_would_distort_the_scores_are_excluded(run_cli, tmp_path):
    rows = ["ann/3.png,ann,probe,video,f", "gone.png,cy,gallery,,m", "cy/0.png,cy,probe,,m"]
    overrides = write_manifest(tmp_path, [*MANIFEST_ROWS, *rows, "copy.jpg,bob,probe,,m"])
    Image.open(tmp_path / "bob/0.png").save(tmp_path / "copy.jpg", quality=95)
    run_cli("identify", *overrides, "subgroup=sex", "degradations=blur:2")
    (job,), values = list_job_directories("a"), read_values()
    assert [values[k] for k in ("gallery_size", "mated_probes", "non_mated_probes")] == [3, 3, 0]
    assert set(read_csv(job / "left_out.csv").path) == {
        "gone.png",
        "ann/3.png",
        "cy/0.png",
        "copy.jpg",
    }
    results, outcomes = (
        read_run_results("a").query("metric == 'map'"),
        read_csv(job / "outcomes.csv"),
    )
    by_subset = dict(zip(results.subset, results.value, strict=True))
    assert by_subset["sex=f"] == pytest.approx(outcomes.query("identity == 'ann'")["map"].mean())
    assert "blur=2" in by_subset


@pytest.mark.parametrize(
    ("rows", "override", "message"),
    [
        (MANIFEST_ROWS, "split.gallery=2", "already assigns"),
        (MANIFEST_ROWS, "false_accept_rates=0.1", "needs probes whose identity is not"),
        (MANIFEST_ROWS[:1], "seed=0", "have 1 and 0"),
        (MANIFEST_ROWS[1:4], "seed=0", "no probe has the identity"),
        (["ann/0.png,ann", "ann/1.png,ann", "bob/0.png,bob"], "split.gallery=2", "too little"),
    ],
)
def test_unusable_split_is_refused(rows, override, message, run_cli, tmp_path):
    overrides = write_manifest(tmp_path, rows)
    assert message in run_cli("identify", *overrides, override, expect_failure=True).err


def test_gallery_and_probe_directories_define_the_split(run_cli, tmp_path):
    for identity in range(3):
        for index, split in enumerate(["Gallery", "Gallery", "probe"]):
            save_synthetic_face(tmp_path / f"set/{split}/p{identity}/{index}.png", identity, index)
    run_cli("identify", "dataset=folder", "dataset.root=set", *PIXEL_OVERRIDES)
    assert (read_values()["gallery_size"], read_values()["mated_probes"]) == (6, 3)


def test_tinyface_distractors_match_nobody(run_cli, tmp_path):
    root = tmp_path / "tinyface/Testing_Set"
    for identity in (1, 2):
        save_synthetic_face(root / f"Gallery_Match/{identity}_1.jpg", identity, 0)
        save_synthetic_face(root / f"Gallery_Match/{identity}_2.jpg", identity, 1)
        save_synthetic_face(root / f"Probe/{identity}_3.jpg", identity, 2)
        # It is named like a mate and is identical to the probe, so it takes the first rank.
        save_synthetic_face(root / f"Gallery_Distractor/{identity}_4.jpg", identity, 2)
    overrides = "dataset=tinyface", f"data_dir={tmp_path}", "backbone=vgg_mini", "logger=csv"
    run_cli("identify", *overrides, "name=a", "ks=[1,6]")
    values = read_values()
    assert [values[name] for name in ("rank_1", "rank_6", "gallery_size")] == [0, 100, 6]
    save_synthetic_face(root / "Probe/face.jpg", 1, 3)
    with pytest.raises(UserError, match=r"face\.jpg has no identity"):
        find_tinyface_records(tmp_path)
