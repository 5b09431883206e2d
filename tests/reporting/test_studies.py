"""Which jobs count as repeats of one variant, and which as different variants."""

from pathlib import Path

from faceprobe.runs.results import read_csv
from tests.helpers import TINY_OVERRIDES, list_job_directories
from tests.reporting.helpers import ONE_EPOCH_ARGUMENTS, read_report_table, write_training_job


def read_validation_sets(run_name):
    directories = list_job_directories(run_name)
    return [set(read_csv(directory / "outcomes.csv").path) for directory in directories]


def test_seeds_on_a_fixed_split_are_repeats_on_the_same_images(run_cli):
    run_cli(*ONE_EPOCH_ARGUMENTS, "-m", "split.seed=1", "seed=0,1", "name=fixed")
    run_cli(*ONE_EPOCH_ARGUMENTS, "seed=1", "name=default")
    assert read_validation_sets("fixed") == read_validation_sets("default") * 2
    assert read_report_table("fixed", "train").seeds.tolist() == [2]


def test_folds_are_repeats_that_test_each_image_once(run_cli):
    arguments = *ONE_EPOCH_ARGUMENTS, "split.folds=3", "name=a"
    assert "split.fold=range(3)" in run_cli(*arguments, expect_failure=True).err
    run_cli(*arguments, "-m", "split.fold=range(3)")
    folds = read_validation_sets("a")
    assert sorted(map(len, folds)) == [11, 12, 12]
    assert len(set().union(*folds)) == 35
    assert read_report_table("a", "train").splits.tolist() == [3]


def test_a_key_that_only_one_job_sets_distinguishes_its_variant(run_cli):
    write_training_job()
    write_training_job({"trainer.gradient_clip_val": 1})
    output = run_cli("report", "runs=outputs").out
    assert "trainer.gradient_clip_val=1 against trainer.gradient_clip_val=default" in output


def test_an_edited_descriptor_is_a_new_variant(run_cli):
    path = Path("conf/descriptor/custom.yaml")
    path.parent.mkdir(parents=True)
    arguments = "retrieve", "--config-dir", "conf", *TINY_OVERRIDES, "descriptors=custom", "name=a"
    path.write_text("layer: pool1")
    run_cli(*arguments)
    path.write_text("layer: relu7")
    run_cli(*arguments, "-m")
    assert read_report_table("a", "retrieve").mAP.nunique() == 2
