"""`train dataset=[a,b]`."""

import numpy as np
import pytest

from tests.data.packed_sets import (
    TRAIN_ARGUMENTS,
    encode_image,
    make_samples,
    read_job_table,
    write_dataset,
)
from tests.helpers import list_job_directories, load_run_checkpoint, read_epoch_metrics

UNION_ARGUMENTS = *TRAIN_ARGUMENTS, "backbone=vgg_mini", "dataset=[first,second]", "name=a"
LABELS = np.arange(40) // 8


@pytest.mark.parametrize(
    "kinds", [("folders", "folders"), ("recordio", "folders"), ("map_style", "recordio")]
)
def test_union_keeps_identities_distinct_and_counts_a_shared_image_once(run_cli, kinds):
    write_dataset(kinds[0], make_samples(LABELS), "first")
    write_dataset(kinds[1], make_samples(LABELS, first_seed=37, image_format="JPEG"), "second")
    run_cli(*UNION_ARGUMENTS)

    entry = load_run_checkpoint("a")["faceprobe"]
    assert [name.split("/")[0] for name in entry["identities"]] == ["first"] * 5 + ["second"] * 5
    excluded = read_job_table("a", "left_out.csv")
    assert excluded.path.str.startswith("second/").tolist() == [True] * 3
    assert excluded.reason.str.startswith("duplicate of first/").all()
    outcomes = read_job_table("a", "outcomes.csv").query("epoch > 0")
    assert len(entry["crop_hashes"]) + len(outcomes) == 77

    expected = outcomes.groupby(outcomes.path.str.split("/").str[0])[["val_error", "map"]].mean()
    assert expected.index.tolist() == ["first", "second"]
    for (name, metric), value in expected.stack().items():
        logged = read_epoch_metrics("a")[f"{name}/{metric}"].iloc[-1]
        assert logged == pytest.approx(value, abs=1e-3)


def test_identity_that_another_member_trains_on_is_not_held_out(run_cli):
    write_dataset("folders", make_samples(LABELS), "first")
    shared = [(label, encode_image(8 * label)) for label in range(4)]
    write_dataset("recordio", shared + make_samples(LABELS, first_seed=100), "second")
    run_cli(*UNION_ARGUMENTS, "split.held_out=0.4")
    outcomes = read_job_table("a", "outcomes.csv")
    assert set(outcomes[outcomes.subset == "held_out"].identity) == {"first/p4"}


@pytest.mark.slow
def test_union_is_reported_and_follows_each_member(run_cli):
    write_dataset("folders", make_samples(LABELS), "first")
    write_dataset("map_style", make_samples(LABELS), "second")
    assert "Every image of second is also in" in run_cli(*UNION_ARGUMENTS, expect_failure=True).err
    write_dataset("map_style", make_samples(LABELS, first_seed=40), "second")
    output = run_cli(*UNION_ARGUMENTS, "-m", "head=softmax,cosface").out
    assert "second validation error" in output
    write_dataset("map_style", make_samples(LABELS, first_seed=41), "second")
    run_cli(*UNION_ARGUMENTS)
    assert len(list_job_directories("a")) == 3
