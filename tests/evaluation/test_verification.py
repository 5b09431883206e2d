from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from faceprobe.data.sources.pairs import PairList
from faceprobe.evaluation.verification import compute_pair_correctness
from tests.helpers import (
    list_job_directories,
    read_mean_score,
    read_run_results,
    save_synthetic_face,
    write_files,
)


def test_the_threshold_of_a_fold_is_selected_on_the_other_folds():
    # Each fold is separable by itself, but not at the other's threshold.
    pairs = PairList([("", "")] * 4, np.array([True, False] * 2), np.array([0, 0, 1, 1]))
    is_correct = compute_pair_correctness(np.array([0.1, 0.2, 0.8, 0.9]), pairs)
    assert is_correct.tolist() == [True, False, False, True]


def test_only_an_unreadable_image_excludes_a_pair(run_cli, shared_directory, tmp_path):
    """Image selection, deduplication and a failed face detection must not exclude any."""
    directories = sorted((shared_directory / "data/lfw_sample/lfw").iterdir())[1:]
    photos = [sorted(directory.iterdir())[:2] for directory in directories]
    Image.new("RGB", (250, 250), "grey").save(tmp_path / "wall.png")
    lines = [f"{a};{b};Yes" for a, b in photos] + [f"{photos[0][0]};{photos[0][0]};1"]
    lines += [f"{a[0]};{b[1]};no" for a, b in pairwise(photos)] + [f"wall.png;{photos[0][0]};0"]
    (tmp_path / "custom.csv").write_text("Path1;Path2;Same\n" + "\n".join(lines))
    arguments = "verify", "pairs=custom.csv", "logger=csv"

    assert "No face was found in 1 of" in run_cli(*arguments, "name=a").out
    stored_pairs = (list_job_directories("a")[0] / "pairs.csv").read_text()
    assert len(stored_pairs.splitlines()) == len(lines) + 1
    assert read_mean_score("a", "accuracy") > 90
    assert set(read_run_results("a").dataset) == {"custom"}

    (tmp_path / "wall.png").write_bytes(b"")
    output = run_cli(*arguments, "name=b").out
    assert "'wall.png'" in output
    assert "empty file (1)" in output
    assert "Excluded 1 pair with an unreadable image" in output
    assert read_mean_score("b", "pairs") == len(lines) - 1
    assert read_mean_score("b", "pairs_left_out") == 1

    error = run_cli(*arguments, "dataset.max_left_out=0", expect_failure=True).err
    assert "wall.png (empty file)" in error


def test_cfp_is_read_as_distributed_and_its_auc_matches_scikit_learn(run_cli):
    root = Path("cfp/cfp-dataset")
    for suffix, view, image_index in (("F", "frontal", 0), ("P", "profile", 1)):
        names = [f"Data/Images/{identity + 1:03}/{view}/01.jpg" for identity in range(8)]
        for identity, name in enumerate(names):
            save_synthetic_face(root / name, identity, image_index)
        text = "".join(f"{number} ../{name}\r\n" for number, name in enumerate(names, 1))
        write_files(root, {f"Protocol/Pair_list_{suffix}.txt": text})
    for fold, identities in (("01", (1, 2, 3, 4)), ("02", (5, 6, 7, 8))):
        genuine, impostor = zip(identities, identities, strict=True), permutations(identities, 2)
        for stem, pairs in (("same", genuine), ("diff", impostor)):
            text = "".join(f"{first},{second}\n" for first, second in pairs)
            write_files(root, {f"Protocol/Split/FP/{fold}/{stem}.txt": text})
    overrides = "dataset=cfp", "dataset.root=cfp", "descriptors=pixels", "backbone=vgg_mini"
    assert "AUC" in run_cli("verify", *overrides, "logger=csv", "name=a").out
    pairs = pd.read_csv(list_job_directories("a")[0] / "pairs.csv")
    assert ((pairs.path1.str[12:15] == pairs.path2.str[12:15]) == pairs.same).all()
    expected = [100 * roc_auc_score(fold.same, -fold.pixels) for _, fold in pairs.groupby("fold")]
    assert read_run_results("a").query("metric == 'auc'").value.tolist() == pytest.approx(expected)
