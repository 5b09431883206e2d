"""The locked test set of a data set that has its own split, and of a packed one."""

import numpy as np
import pytest

from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import split_faces
from tests.data.packed_sets import TRAIN_ARGUMENTS, make_samples, read_job_table, write_dataset
from tests.helpers import load_run_checkpoint, load_test_dataset, make_image_directory


@pytest.mark.parametrize(
    ("names", "locked_name", "tuning_name"),
    [
        (["train", "val", "test"], "test", "val"),
        (["train", "test"], "test", "train"),
        (["train", "val"], "val", "train"),
    ],
)
def test_a_predefined_test_set_is_the_locked_one(tmp_path, names, locked_name, tuning_name):
    root = make_image_directory(tmp_path / "photos", images_per_identity=6)
    rows = [
        f"{identity}/{index}.png,{identity},{names[index % len(names)]}"
        for identity in ("ann", "bob", "cy")
        for index in range(6)
    ]
    (root / "list.csv").write_text("\n".join(["path,identity,split", *rows]))
    faces = load_test_dataset(root / "list.csv", layout="manifest")
    splits = np.array([sample.record.split for sample in faces.samples])
    tuning, test = (
        split_faces(faces, SplitConfig(test=0.3, validate_on=name)) for name in (None, "test")
    )
    assert test.val.tolist() == np.flatnonzero(splits == locked_name).tolist()
    assert set(splits[tuning.val]) == {tuning_name}
    assert set(splits[tuning.train]) == set(splits[test.train]) == {"train"}


def test_a_packed_set_locks_the_same_images_for_every_seed(run_cli):
    write_dataset("recordio", make_samples(np.arange(60) // 12), "faces")
    command = *TRAIN_ARGUMENTS, "backbone=vgg_mini", "dataset=faces", "split.test=0.25"
    runs = {
        "tuning": ["seed=0"],
        "first": ["seed=0", "split.validate_on=test"],
        "second": ["seed=1", "split.validate_on=test", "split.train=all"],
    }
    paths = {}
    for name, overrides in runs.items():
        run_cli(*command, *overrides, f"name={name}")
        paths[name] = set(read_job_table(name, "outcomes.csv").path)
    assert paths["first"] == paths["second"]
    assert len(paths["first"]) == 15
    assert not paths["first"] & paths["tuning"]
    assert len(load_run_checkpoint("second")["faceprobe"]["crop_hashes"]) == 60 - 15
