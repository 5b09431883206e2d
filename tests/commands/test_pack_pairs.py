"""`faceprobe pack` of pair lists, and the scores of packed real faces against their directory's."""

import shutil
from itertools import chain, combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import faceprobe
from faceprobe.data.packing.bin_writer import order_pairs
from faceprobe.data.sources.pairs import PairList
from faceprobe.data.sources.recordio import RecordIOReader
from tests.commands.test_pack import write_shard
from tests.data.insightface_readers import decode_image, read_folds
from tests.data.packed_sets import encode_image, read_job_table
from tests.helpers import read_mean_score

PACK = "pack", "pairs=pairs.csv", "file=a.bin", "crop=none", "image_size=64", "image_format=png"


def write_pair_list(is_genuine, **columns):
    """Write pairs.csv, whose pair i has the images of seeds i and i + 1."""
    for seed in range(len(is_genuine) + 1):
        Path(f"{seed}.png").write_bytes(encode_image(seed))
    rows = [(f"{i}.png", f"{i + 1}.png", same) for i, same in enumerate(is_genuine)]
    table = pd.DataFrame(rows, columns=["path1", "path2", "same"])
    table.assign(**columns).to_csv("pairs.csv", index=False)


def read_pair_indices(is_genuine):
    """Return the rows of pairs.csv that are in each of InsightFace's folds of a.bin."""
    seeds = {decode_image(encode_image(i)).tobytes(): i for i in range(len(is_genuine) + 1)}
    folds = []
    for fold in read_folds("a.bin"):
        folds.append([])
        for *images, label in fold:
            first, second = (seeds[decode_image(image).tobytes()] for image in images)
            assert second == first + 1
            assert label is is_genuine[first]
            folds[-1].append(first)
    return folds


def test_a_list_with_its_genuine_pairs_first_gets_its_published_folds(run_cli):
    write_pair_list(is_genuine := [True] * 20 + [False] * 20)
    assert "divided anew" not in run_cli(*PACK, "name=a").out
    expected = [[2 * k, 2 * k + 1, 20 + 2 * k, 21 + 2 * k] for k in range(10)]
    assert read_pair_indices(is_genuine) == expected
    assert read_job_table("a", "pairs.csv").path1.tolist() == [
        f"{i}.png" for i in np.ravel(expected)
    ]


def test_interleaved_folds_are_preserved(run_cli):
    write_pair_list(is_genuine := [True] * 20 + [False] * 20, fold=np.arange(40) % 10 + 1)
    run_cli(*PACK)
    assert read_pair_indices(is_genuine) == [list(range(k, 40, 10)) for k in range(10)]


def test_an_unreadable_pair_is_listed_and_the_new_folds_are_noted(run_cli):
    write_pair_list(is_genuine := [True] * 20 + [False] * 20)
    Path("0.png").write_text("broken")
    assert "divided anew" in run_cli(*PACK, "name=a").out
    assert sorted(chain(*read_pair_indices(is_genuine))) == list(range(1, 40))
    assert read_job_table("a", "left_out.csv").path.tolist() == ["0.png"]


def test_any_other_folds_become_stratified():
    rng = np.random.default_rng(0)
    for _ in range(100):
        size, fold_count = rng.integers(60, 300), rng.integers(1, 10)
        is_genuine = np.arange(size) < rng.integers(10, size - 10)
        pairs = PairList([("", "")] * size, is_genuine, rng.integers(fold_count, size=size))
        order, has_same_folds = order_pairs(pairs)
        assert not has_same_folds
        assert sorted(order) == list(range(size))
        for fold in np.array_split(is_genuine[order], 10):
            assert abs(fold.sum() - len(fold) * is_genuine.mean()) <= 1


def test_an_existing_bin_is_replaced_only_on_request(run_cli):
    write_pair_list([True, False] * 10)
    Path("a.bin").write_text("mine")
    assert "overwrite=true" in run_cli(*PACK, expect_failure=True).err
    assert Path("a.bin").read_text() == "mine"
    run_cli(*PACK, "overwrite=true")
    assert len(read_folds("a.bin")[0]) == 2


@pytest.fixture
def photo_paths(run_cli, shared_directory):
    """Copy three photos of each of five identities of LFW to ./photos."""
    for directory in sorted((shared_directory / "data/lfw_sample/lfw").iterdir())[:5]:
        Path("photos", directory.name).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:3]:
            shutil.copy(path, Path("photos", directory.name))
    return sorted(Path("photos").glob("*/*"))


@pytest.mark.slow
def test_a_bin_scores_as_its_list_does(run_cli, photo_paths):
    pairs = [(a, b, a.parent == b.parent) for a, b in combinations(photo_paths, 2)]
    rows = [pair for pair in pairs if pair[2]][:10] + [pair for pair in pairs if not pair[2]][::9]
    pd.DataFrame(rows, columns=["path1", "path2", "same"]).to_csv("pairs.csv", index=False)
    run_cli("pack", "pairs=pairs.csv", "file=a.bin", "name=packed")
    for run, path in (("list", "pairs.csv"), ("bin", "a.bin")):
        run_cli("verify", f"pairs={path}", "logger=csv", f"name={run}")
    order = read_job_table("packed", "pairs.csv")[["path1", "path2"]]
    expected, actual = (
        order.merge(read_job_table("list", "pairs.csv")),
        read_job_table("bin", "pairs.csv"),
    )
    assert actual.fold.tolist() == expected.fold.tolist()
    assert np.allclose(actual.iloc[:, -1], expected.iloc[:, -1], atol=0.03)
    assert read_mean_score("bin", "accuracy") == read_mean_score("list", "accuracy")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["directory", "shard"])
def test_packed_faces_embed_as_their_photos_do(source, run_cli, photo_paths):
    arguments = "dataset=folder", "dataset.root=photos", "dataset.find_named_face=false"
    if source == "shard":
        members = [
            (path.stem + suffix, content)
            for path in photo_paths
            for suffix, content in (
                (".jpg", path.read_bytes()),
                (".cls", path.parent.name.encode()),
            )
        ]
        write_shard("set/a.tar", members)
        arguments = "dataset=webdataset", "dataset.root=set", "crop=yunet"
    run_cli("pack", *arguments, "file=out/train.rec")
    reader = RecordIOReader(Path("out"))
    crops, labels = zip(*map(reader.read_sample, range(len(reader))), strict=True)
    assert [reader.class_names[label] for label in labels] == [p.parent.name for p in photo_paths]
    expected = faceprobe.load("mobilefacenet").embed(photo_paths)
    actual = faceprobe.load("mobilefacenet", ["crop=none"]).embed(list(crops))
    similarities = (expected * actual).sum(1) / np.linalg.norm([expected, actual], axis=2).prod(0)
    assert similarities.min() > 0.98
