import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from faceprobe.data.sources.template_pair_list import TemplatePairs
from faceprobe.evaluation.protocol import Embeddings
from faceprobe.evaluation.template_faces import TemplateFaces
from faceprobe.evaluation.template_verification import (
    TemplateVerificationInputs,
    TemplateVerificationProtocol,
    infer_identity_labels,
)
from faceprobe.matching.templates import build_pooling_matrix, compute_listed_distances
from faceprobe.runs.results import read_csv
from tests.helpers import list_job_directories, read_run_results
from tests.ijb_files import list_template_pairs, pool_with_loops, write_ijb_set

IJB_OVERRIDES = "dataset=ijbc", "data_dir=data", "backbone=vgg_mini", "logger=csv", "name=a"


def compute_tar(similarities, is_genuine, rate):
    far, tar, _ = roc_curve(is_genuine, similarities, drop_intermediate=False)
    return 100 * tar[far <= rate + 1e-12].max()


@pytest.mark.parametrize(("distance", "device"), [("cosine", None), ("l1", None), ("l1", "cpu")])
def test_listed_distances_equal_those_of_each_pair(distance, device, monkeypatch):
    monkeypatch.setattr("faceprobe.matching.distances._TENSOR_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr("faceprobe.matching.distances._MAX_TILE_ROWS", 7)
    rng = np.random.default_rng(0)
    references, probes = rng.standard_normal((2, 60, 5))
    first, second = 2 * rng.integers(30, size=(2, 200))
    x, y = references[first], probes[second]
    cosines = (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
    expected = 1 - cosines if distance == "cosine" else abs(x - y).sum(1)
    actual = compute_listed_distances(references, first, probes, second, distance, device)
    assert actual == pytest.approx(expected, abs=1e-5)


def score_identities(rng, identity_count, rates):
    """Score all pairs of one gallery and three probe templates for each identity, of one image."""
    labels = np.append(np.arange(identity_count), np.repeat(np.arange(identity_count), 3))
    noise = rng.uniform(0.4, 1, (identity_count, 1))[labels] * rng.normal(size=(len(labels), 24))
    vectors = rng.normal(size=(identity_count, 24))[labels] + noise
    indices = np.arange(len(labels))
    first, second = np.array(list(product(indices[:identity_count], indices[identity_count:]))).T
    pairs = TemplatePairs(first, second, labels[first] == labels[second])
    inputs = TemplateVerificationInputs(
        faces=None,
        templates=TemplateFaces(None, build_pooling_matrix(indices, indices, np.ones(len(labels)))),
        template_ids=indices,
        pairs=pairs,
        labels=infer_identity_labels(pairs, len(labels)),
    )
    assert np.array_equal(inputs.labels, labels)
    embeddings = [Embeddings("method", "cosine", vectors.astype(np.float32))]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarities = (vectors @ vectors.T)[first, second]
    scores = TemplateVerificationProtocol(rates).compute_scores(inputs, embeddings)
    return scores, similarities, pairs.is_genuine


@pytest.mark.parametrize("seed", range(3))
def test_true_accept_rates_equal_scikit_learn(seed):
    rates = [1e-5, 1e-4, 1e-3, 0.1]
    scores, similarities, is_genuine = score_identities(np.random.default_rng(seed), 60, rates)
    expected = [np.nan, *(compute_tar(similarities, is_genuine, rate) for rate in rates[1:])]
    assert [row["value"] for row in scores.rows[:4]] == pytest.approx(expected, nan_ok=True)
    assert scores.outcomes["true_accepts_at_0.001"].mean() == pytest.approx(expected[2])
    for _, far, tar in scores.tables["roc.csv"].to_numpy()[::40]:
        assert tar == pytest.approx(compute_tar(similarities, is_genuine, far / 100))


@pytest.mark.slow
def test_interval_includes_the_error_of_the_threshold():
    rng = np.random.default_rng(0)
    rows = [score_identities(rng, 80, [2e-4])[0].rows[0] for _ in range(80)]  # 3 false accepts.
    lower, values, upper = (
        [row[k] for row in rows] for k in ("lower_bound", "value", "upper_bound")
    )
    assert np.mean((lower <= np.mean(values)) & (np.mean(values) <= upper)) >= 0.9
    assert np.mean(np.subtract(upper, lower)) < 2 * 2 * 1.96 * np.std(values)


@pytest.fixture
def embedded_vectors(monkeypatch):
    """Return a dict that receives the last embedding of each image, by file name."""
    from faceprobe.commands import scoring

    vectors, extract_features = {}, scoring.extract_features

    def record_features(faces, *arguments):
        features = extract_features(faces, *arguments)
        vectors.update(zip((s.record.name for s in faces.samples), features[0], strict=True))
        return features

    monkeypatch.setattr(scoring, "extract_features", record_features)
    return vectors


@pytest.mark.parametrize("weights", ["[magnitude,detector_score]", "[]"])
def test_verify_pooling_equals_explicit_loops(weights, run_cli, embedded_vectors):
    images = write_ijb_set(Path("data/ijbc/IJBC"))
    Path(
        "data/ijbc/IJBC/loose_crop", (lost := next(i for i in images if i.medium == 3)).name
    ).unlink()
    images.remove(lost)
    overrides = f"dataset.pooling_weights={weights}", "dataset.max_left_out=0.1"
    assert "1e-06 is not measurable" in run_cli("verify", *IJB_OVERRIDES, *overrides).out
    vectors = np.array([embedded_vectors[image.name] for image in images])
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1) == (weights == "[]")
    templates = pool_with_loops(images, vectors, uses_scores=weights != "[]")
    pairs = list_template_pairs()
    similarities = [templates[first] @ templates[second] for first, second, _ in pairs]
    is_genuine = [label for *_, label in pairs]
    curve = read_csv(list_job_directories("a")[0] / "roc.csv")
    expected = [compute_tar(similarities, is_genuine, far / 100) for far in curve.false_accept_rate]
    assert curve.true_accept_rate.tolist() == pytest.approx(expected)
    values = read_run_results("a").set_index("metric").value
    assert values["true_accepts_at_0.1"] == pytest.approx(
        compute_tar(similarities, is_genuine, 0.1)
    )
    assert values.filter(like="true_accepts").isna().tolist() == [True] * 5 + [False]


def test_identify_searches_each_gallery_of_templates(run_cli, embedded_vectors):
    images = write_ijb_set(Path("data/ijbb"), "ijbb")
    run_cli("identify", "dataset=ijbb", *IJB_OVERRIDES[1:])
    templates = pool_with_loops(images, np.array([embedded_vectors[i.name] for i in images]))
    outcomes = read_csv(list_job_directories("a")[0] / "outcomes.csv")
    assert len(outcomes) == 12
    for probe in outcomes.itertuples():
        mate = int(probe.path) % 100 + 1
        similarities = {key: templates[key] @ templates[int(probe.path)] for key in range(1, 7)}
        gallery = range(1, 3) if mate < 3 else range(3, 7)
        assert probe.mate_rank == sum(similarities[key] >= similarities[mate] for key in gallery)
        assert probe.nearest_distance == pytest.approx(1 - max(similarities.values()), abs=1e-6)


def test_degradations_apply_to_the_second_templates_only(run_cli, embedded_vectors):
    images = write_ijb_set(Path("data/ijbc"))
    run_cli("verify", *IJB_OVERRIDES, "false_accept_rates=0.5")
    clean = dict(embedded_vectors)
    run_cli("verify", *IJB_OVERRIDES, "false_accept_rates=0.5", "degradations=blur:4")
    changed = {
        i.name for i in images if not np.array_equal(clean[i.name], embedded_vectors[i.name])
    }
    assert changed == {image.name for image in images if image.template >= 100}
    assert "blur=4" in set(read_run_results("a").subset)


def test_edited_list_is_not_taken_as_finished(run_cli):
    write_ijb_set(Path("data/ijbc"))
    run_cli("verify", *IJB_OVERRIDES)
    assert "Already finished" in run_cli("verify", *IJB_OVERRIDES).out
    for suffix, old, new in (
        ("name_5pts_score", "0.", "0.0"),
        ("face_tid_mid", " 3\n", " 2\n"),
        ("template_pair_label", "1 101 0\n", ""),
    ):
        path = Path(f"data/ijbc/meta/ijbc_{suffix}.txt")
        path.write_text(new.join(path.read_text().rsplit(old, 1)))
        assert "Already finished" not in run_cli("verify", *IJB_OVERRIDES).out, suffix


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "crop=yunet"], "no detector runs"),
        (["verify", "pairs=a.txt"], "Remove pairs"),
        (["verify", "subgroup=sex"], "not a column"),
        (["verify", "dataset.pooling_weights=[norm]"], "Choose from: magnitude"),
        (["verify", "dataset.root=data"], "meta and loose_crop"),
        (["identify", "split.held_out=0.5"], "already assigns"),
        (["identify", "dataset.duplicates=keep"], "has no effect"),
        (["retrieve"], "only verify and identify"),
    ],
)
def test_inapplicable_setting_is_refused(arguments, message, run_cli):
    write_ijb_set(Path("data/ijbc"))
    command, *overrides = arguments
    assert message in run_cli(command, *IJB_OVERRIDES, *overrides, expect_failure=True).err


@pytest.mark.slow
def test_checkpoint_is_not_scored_on_its_training_images(run_cli):
    for image in write_ijb_set(Path("data/ijbc")):
        Path(f"photos/{image.subject}").mkdir(parents=True, exist_ok=True)
        shutil.copy(f"data/ijbc/loose_crop/{image.name}", f"photos/{image.subject}")
    photos = "dataset=folder", "dataset.root=photos", "crop=none", "logger=csv"
    run_cli(
        "train", *photos, "backbone=vgg_mini", "trainer.max_epochs=1", "split.train=2", "name=t"
    )
    arguments = "verify", *IJB_OVERRIDES, "checkpoint=outputs/t"
    assert "trained on 12 of the images" in run_cli(*arguments, expect_failure=True).err
    output = run_cli("identify", *photos, "checkpoint=outputs/t", "name=b").out
    assert "trained on 6 of the 6 identities" in output
    assert len(read_csv(list_job_directories("b")[0] / "outcomes.csv")) == 42 - 12 - 6


def test_template_without_a_usable_image_is_refused(run_cli):
    images = write_ijb_set(Path("data/ijbc"))
    Path("data/ijbc/loose_crop", next(i.name for i in images if i.template == 200)).unlink()
    assert "1 of 42 images" in run_cli("verify", *IJB_OVERRIDES, expect_failure=True).err
    error = run_cli("verify", *IJB_OVERRIDES, "dataset.max_left_out=0.1", expect_failure=True).err
    assert "Template 200 has no usable image" in error
