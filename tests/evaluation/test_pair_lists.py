"""`faceprobe verify` on several lists, by subgroup and under degradations."""

import io
import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import faceprobe
from faceprobe import UserError
from faceprobe.runs.results import read_csv
from tests.helpers import save_synthetic_face, write_files

PIXEL_OVERRIDES = ["descriptors=pixels", "backbone=vgg_mini", "logger=null", "name=a"]
IDENTITY_COUNT = 10
# All genuine pairs come first: (first identity, its image, second identity, its image).
PAIRS = [
    (identity, index, (identity + offset) % IDENTITY_COUNT, index + 1)
    for offset in (0, 2)
    for index in range(8)
    for identity in range(IDENTITY_COUNT)
]


@pytest.fixture(scope="module")
def pair_table(tmp_path_factory):
    root = tmp_path_factory.mktemp("faces")
    paths = {
        (identity, index): save_synthetic_face(root / f"p{identity}/{index}.png", identity, index)
        for identity, index in np.ndindex(IDENTITY_COUNT, 9)
    }
    rows = [(paths[a, i], paths[b, j], a == b, "fm"[a % 2]) for a, i, b, j in PAIRS]
    return pd.DataFrame(rows, columns=["path1", "path2", "same", "sex"])


@pytest.fixture(autouse=True)
def pair_file(tmp_path, monkeypatch, pair_table):
    monkeypatch.chdir(tmp_path)
    pair_table.to_csv("list.csv", index=False)


@pytest.fixture
def lfw_table(shared_directory):
    """Return pairs of six real photos each of six identities."""
    directories = sorted((shared_directory / "data/lfw_sample/lfw").iterdir())
    photos = [paths[:6] for path in directories if len(paths := sorted(path.iterdir())) >= 6][:6]
    rows = [(a, b, True) for paths in photos for a, b in pairwise(paths)]
    rows += [(a, b, False) for x, y in pairwise(photos) for a, b in zip(x, y, strict=True)]
    return pd.DataFrame(rows, columns=["path1", "path2", "same"])


def write_bin(filename, table, encode=Path.read_bytes):
    images = [encode(path) for path in table[["path1", "path2"]].to_numpy().ravel()]
    Path(filename).write_bytes(pickle.dumps((images, table.same.tolist())))


def encode_central_crop(path, margin):
    buffer, box = io.BytesIO(), (margin, margin, 250 - margin, 250 - margin)
    Image.open(path).crop(box).resize((112, 112)).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def run_verify(*overrides):
    return faceprobe.run("verify", [*PIXEL_OVERRIDES, *overrides])


def read_distances(result):
    return read_csv(result.folder / "pairs.csv").pixels.to_numpy()


def compute_reference_correctness(pairs):
    """Cross-validate a threshold halfway between adjacent distances, by exhaustive search."""
    is_correct = []
    for pair in pairs.itertuples():
        others = pairs[pairs.fold != pair.fold]
        distances, is_genuine = others.pixels.to_numpy(), others.same.to_numpy()
        thresholds = [-np.inf, *((a + b) / 2 for a, b in pairwise(sorted(distances))), np.inf]
        threshold = max(thresholds, key=lambda t: ((distances < t) == is_genuine).sum())
        is_correct.append((pair.pixels < threshold) == pair.same)
    return pd.Series(is_correct, pairs.index)


def test_a_sorted_bin_scores_as_its_csv_and_each_list_is_a_job(pair_table):
    write_bin("sorted.bin", pair_table)
    result = run_verify("pairs=[list.csv,sorted.bin]", "crop=none")
    values = result.results.groupby("dataset").value.apply(list)
    assert values["sorted"] == pytest.approx(values["list"], nan_ok=True)
    assert len(result.results.query("dataset == 'sorted' and metric == 'auc'")) == 10
    assert result.folder == Path("outputs/a")
    assert run_verify("pairs=sorted.bin", "crop=none").was_finished


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["pairs=[list.csv,missing.csv]"], "no pair list at missing.csv"),
        (["pairs=[list.csv,notes.txt]"], "notes.txt is not a pair list"),
        (["pairs=[list.csv,list.bin]"], "have the name list"),
        (["pairs=list.bin", "dataset.root=."], "dataset.root=. would have no effect"),
        (["pairs=list.bin", "crop.choose=largest"], "crop.choose would have no effect"),
        (["pairs=list.csv", "dataset.root=absent"], "no directory or file at dataset.root=absent"),
        (["pairs=list.csv", "subgroup=age"], "of list. Available columns: sex"),
        (["pairs=list.csv", "degradations=[fog]"], "Unknown degradations 'fog'"),
    ],
)
def test_invalid_settings_are_refused_before_any_job(pair_table, overrides, message):
    write_bin("list.bin", pair_table)
    Path("notes.txt").write_text("Not a list.\n")
    with pytest.raises(UserError, match=message):
        run_verify(*overrides, *["crop=none"] * ("pairs=list.csv" in overrides))
    assert not list(Path().glob("outputs/*/*"))


def test_a_rate_that_the_impostors_cannot_measure_has_no_value():
    result = run_verify("pairs=list.csv", "crop=none", "false_accept_rates=[0.0125,1e-6]")
    values = result.results.set_index("metric").value
    genuine, impostor = read_distances(result).reshape(2, 80)
    assert values["true_accepts_at_0.0125"] == 100 * np.mean(genuine < np.sort(impostor)[1])
    assert np.isnan(values["true_accepts_at_1e-06"])
    assert "1e-06 is not measurable with 80 impostor pairs" in str(result)
    lowest_point = read_csv(result.folder / "roc.csv").iloc[0]
    assert lowest_point.tolist() == ["pixels", 1.25, values["true_accepts_at_0.0125"]]


def test_subgroup_scores_equal_an_exhaustive_computation(pair_table):
    result = run_verify("pairs=list.csv", "crop=none", "subgroup=sex", "false_accept_rates=0.1")
    pairs = read_csv(result.folder / "pairs.csv").assign(sex=pair_table.sex)
    threshold, accuracies = sorted(pairs.pixels[~pairs.same])[8], []
    is_correct = compute_reference_correctness(pairs)
    for sex, group in pairs.groupby("sex"):
        rows = result.results[result.results.subset == f"sex={sex}"].set_index("metric")
        accuracies.append(100 * compute_reference_correctness(group).mean())
        assert rows.value.to_dict() == pytest.approx(
            {
                "accuracy": accuracies[-1],
                "shared_accuracy": 100 * is_correct[group.index].mean(),
                "fmr_at_0.1": 100 * (group.pixels[~group.same] < threshold).mean(),
                "fnmr_at_0.1": 100 * (group.pixels[group.same] >= threshold).mean(),
            }
        )
        assert rows.value.between(rows.lower_bound, rows.upper_bound).all()
    summaries = result.results[result.results.subset == "sex"].set_index("metric").value
    assert summaries["group_deviation"] == pytest.approx(np.std(accuracies))


@pytest.mark.parametrize("source", ["list", "manifest"])
def test_a_pair_whose_images_differ_is_in_no_subgroup(pair_table, source):
    def get_age(path):
        return "young" if path.parent.name < "p5" else "old"

    overrides = ["pairs=list.csv", "crop=none", "subgroup=age"]
    if source == "list":
        ages = {f"age{side}": pair_table[f"path{side}"].map(get_age) for side in "12"}
        pair_table.assign(**ages).to_csv("list.csv", index=False)
    else:
        paths = pd.Series(sorted({*pair_table.path1, *pair_table.path2}))
        manifest = {"path": paths, "identity": paths.map(lambda path: path.parent.name)}
        pd.DataFrame(manifest | {"Age": paths.map(get_age)}).to_csv("images.csv", index=False)
        overrides += ["dataset=manifest", "dataset.root=images.csv"]
    result = run_verify(*overrides)
    counts = result.results.query("metric == 'accuracy'").groupby("subset")["count"].sum()
    assert counts.to_dict() == {"age=old": 64, "age=young": 64}
    assert "omit 32 of 160 samples" in str(result)


def test_editing_a_subgroup_label_starts_a_new_job(pair_table):
    overrides = "pairs=list.csv", "crop=none", "subgroup=sex"
    run_verify(*overrides)
    pair_table.assign(sex=np.roll(pair_table.sex, 1)).to_csv("list.csv", index=False)
    assert not run_verify(*overrides).was_finished


def test_only_the_second_image_of_each_pair_is_degraded(pair_table):
    """Most images are the first of one pair and the second of another."""
    compressed = {path: f"{path.parent.name}_{path.stem}.jpg" for path in pair_table.path2}
    for path, name in compressed.items():
        Image.open(path).save(name, quality=1)
    pair_table.assign(path2=pair_table.path2.map(compressed)).to_csv("jpeg.csv", index=False)
    expected = run_verify("pairs=jpeg.csv", "crop=none").results.query("metric != 'images'")
    results = run_verify("pairs=list.csv", "crop=none", "degradations=[jpeg:1]").results
    results = results.query("metric != 'images'")
    degraded = results[results.subset == "jpeg=1"].value.tolist()
    assert degraded == pytest.approx(expected.value.tolist(), nan_ok=True)
    assert degraded != pytest.approx(results[results.subset.isna()].value.tolist(), nan_ok=True)


def test_rfw_is_scored_by_race_by_default():
    for identity, race in enumerate(("African", "Asian", "Caucasian", "Indian")):
        for offset, index in np.ndindex(2, 3):
            path = Path(f"rfw/test/data/{race}/m.{offset}/m.{offset}_{index:04}.jpg")
            save_synthetic_face(path, 2 * identity + offset, index)
        lines = "m.0\t0\t1\nm.0\t0\tm.1\t1\nm.1\t1\t2\nm.0\t2\tm.1\t2\n"
        write_files("rfw/test/txts", {f"{race}/{race}_pairs.txt": lines})
    results = run_verify("pairs=[list.csv,rfw]", "data_dir=.", "crop=none").results
    assert results.query("dataset == 'list'").subset.isna().all()
    assert results.query("metric == 'shared_accuracy'")["count"].tolist() == [4] * 4
    assert run_verify("dataset=rfw", "data_dir=.", "crop=none").was_finished


@pytest.mark.slow
def test_a_bin_is_cropped_only_if_it_holds_whole_photos(lfw_table):
    lfw_table.to_csv("photos.csv", index=False)
    write_bin("photos.bin", lfw_table)
    distances = [read_distances(run_verify(f"pairs=photos.{end}")) for end in ("csv", "bin")]
    assert distances[1] == pytest.approx(distances[0])
    for margin, expected in ((0, "viola_jones"), (60, "none")):
        write_bin("small.bin", lfw_table, lambda path, m=margin: encode_central_crop(path, m))
        config = (run_verify("pairs=small.bin").folder / "config.yaml").read_text()
        assert f"crop:\n  method: {expected}" in config


@pytest.mark.slow
@pytest.mark.parametrize("crop", ["viola_jones", "yunet"])
def test_crops_of_training_photos_are_refused_and_shared_identities_are_counted(lfw_table, crop):
    is_trained = lfw_table.path1.map(lambda path: path.parent).rank(method="dense") <= 3
    photos = sorted({*lfw_table.path1[is_trained]})
    rows = {"path": photos, "identity": [path.parent.name for path in photos]}
    pd.DataFrame(rows).to_csv("images.csv", index=False)
    overrides = ["dataset=manifest", "dataset.root=images.csv", f"crop={crop}", "logger=null"]
    overrides += ["backbone=vgg_mini", "trainer.max_epochs=1"]
    checkpoint = f"checkpoint={faceprobe.run('train', overrides).folder}"

    write_bin("leaked.bin", lfw_table, lambda path: encode_central_crop(path, 60))
    write_bin("unseen.bin", lfw_table[~is_trained], lambda path: encode_central_crop(path, 60))
    for command, arguments in (("train", overrides), ("verify", [checkpoint, "logger=null"])):
        with pytest.raises(UserError, match=r"trained on at least \d+ of the images"):
            faceprobe.run(command, [*arguments, "pairs=leaked.bin"])
    faceprobe.run("verify", [checkpoint, "logger=null", "pairs=unseen.bin"])

    lfw_table.to_csv("photos.csv", index=False)
    result = faceprobe.run(
        "verify", [checkpoint, "logger=null", "pairs=photos.csv", "include_trained=true"]
    )
    assert "trained on 3 identities in this list, shown in 33 of its 60 pairs" in str(result)
    assert result.results.set_index("metric").value["pairs_with_trained_identity"] == 33
