"""`train` on a packed set: lost images, stale jobs, and leaks into later jobs."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.data.packed_sets import (
    PACKED_KINDS,
    TRAIN_ARGUMENTS,
    encode_image,
    list_validated_indices,
    make_samples,
    read_job_table,
    write_dataset,
)
from tests.helpers import list_job_directories, load_run_checkpoint

NEW_MODEL_ARGUMENTS = *TRAIN_ARGUMENTS, "backbone=vgg_mini", "dataset=set"
both_kinds = pytest.mark.parametrize("kind", PACKED_KINDS)


def write_pairs(path, seeds):
    images = [encode_image(seed, "JPEG") for seed in seeds]
    Path(path).write_bytes(pickle.dumps((images, [True, False] * (len(images) // 4))))


@both_kinds
def test_limit_on_lost_images_applies_and_the_rest_are_trained_on(run_cli, kind):
    samples = make_samples(1 + np.arange(40) // 8 * 9001)
    samples[::2] = [(label, image[:100]) for label, image in samples[::2]]
    write_dataset(kind, samples)
    error = run_cli(*NEW_MODEL_ARGUMENTS, expect_failure=True).err
    assert "20 of 40 images would be excluded" in error
    run_cli(*NEW_MODEL_ARGUMENTS, "dataset.max_left_out=0.5", "name=a")
    assert len(read_job_table("a", "left_out.csv")) == 20
    entry = load_run_checkpoint("a")["faceprobe"]
    assert entry["identities"] == ["1", "9002", "18003", "27004", "36005"]
    assert len(entry["crop_hashes"]) == 20 - len(list_validated_indices("a")) == 18


@both_kinds
def test_editing_one_image_makes_a_new_job(run_cli, kind):
    samples = make_samples(np.arange(40) // 4)
    write_dataset(kind, samples)
    run_cli(*NEW_MODEL_ARGUMENTS, "name=a")
    assert "Already finished" in run_cli(*NEW_MODEL_ARGUMENTS, "name=a").out
    write_dataset(kind, [*samples[:17], (4, encode_image(99)), *samples[18:]])
    run_cli(*NEW_MODEL_ARGUMENTS, "name=a")
    assert len(list_job_directories("a")) == 2


@both_kinds
@pytest.mark.slow
def test_checkpoint_is_not_scored_on_copies_of_its_training_images(run_cli, kind):
    labels = np.arange(80) // 8
    write_dataset(kind, make_samples(labels))
    write_dataset("folders", make_samples(labels, image_format="JPEG"), "photos")
    run_cli(*NEW_MODEL_ARGUMENTS, "name=a")
    arguments = "-cd", "parts", "checkpoint=outputs/a", "logger=csv"
    run_cli("retrieve", *arguments, "dataset=photos", "ks=1", "name=b")
    scored = {int(Path(path).stem) for path in read_job_table("b", "queries.csv").path}
    assert scored == list_validated_indices("a")

    write_pairs("own.bin", range(40))
    error = run_cli("verify", *arguments, "pairs=own.bin", expect_failure=True).err
    assert "The model was trained on" in error


@pytest.mark.parametrize(
    ("first_kind", "second_kind"),
    [("folders", "map_style"), ("recordio", "recordio"), ("map_style", "folders")],
)
@pytest.mark.slow
def test_continued_run_validates_on_no_training_image(run_cli, first_kind, second_kind):
    labels = np.arange(120) // 12
    write_dataset(first_kind, make_samples(labels))
    write_dataset(second_kind, make_samples(labels, image_format="JPEG"), "second")
    run_cli(*NEW_MODEL_ARGUMENTS, "name=a")
    run_cli(*TRAIN_ARGUMENTS, "checkpoint=outputs/a", "dataset=second", "seed=1", "name=b")
    assert set() < list_validated_indices("b") <= list_validated_indices("a")


@pytest.mark.slow
def test_few_images_of_a_pair_list_are_left_out_and_many_are_refused(run_cli):
    write_dataset("recordio", make_samples(np.arange(40) // 4))
    write_pairs("many.bin", range(20, 120))
    error = run_cli(*NEW_MODEL_ARGUMENTS, "pairs=many.bin", expect_failure=True).err
    assert "The model was trained on" in error
    write_pairs("one.bin", range(39, 139))
    run_cli(*NEW_MODEL_ARGUMENTS, "pairs=one.bin", "name=a")
    excluded = read_job_table("a", "left_out.csv").to_numpy().tolist()
    assert excluded == [["train.rec:40", "in the pair list one"]]


def test_set_of_nothing_but_copies_is_refused_unless_they_are_kept(run_cli):
    write_dataset("recordio", [(index // 10, encode_image(0)) for index in range(40)])
    error = run_cli(*NEW_MODEL_ARGUMENTS, expect_failure=True).err
    assert "No identity of dataset=set has two different images" in error
    run_cli(*NEW_MODEL_ARGUMENTS, "dataset.duplicates=keep", "name=a")
    assert len(list_validated_indices("a")) == 2
