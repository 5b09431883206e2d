"""`faceprobe compare`, from its command line to its report."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import faceprobe
from faceprobe.data.sources.synthetic import SyntheticConfig
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import split_faces
from tests.helpers import (
    list_job_directories,
    load_test_dataset,
    make_image_directory,
    read_wandb_records,
    write_files,
)
from tests.reporting.helpers import read_report_table, write_training_job

PARTS = """
import os
import torch
from torch import nn
from faceprobe import Head

class Pixels(nn.Sequential):
    size = 16

    def __init__(self):
        super().__init__(nn.Flatten(), nn.LayerNorm(768, elementwise_affine=False))

class Scaled(Head):
    '''A linear classifier. Under SGD, `gain` multiplies its rate by its square.'''

    def __init__(self, features, classes, gain=1.0, used_features=768, diverging_seeds=()):
        super().__init__()
        if os.path.exists("fail") and torch.initial_seed() == 2:
            raise MemoryError("out of memory")
        self.weight = nn.Parameter(0.3 * torch.randn(classes, used_features) / gain)
        self.gain = float("nan") if torch.initial_seed() in diverging_seeds else gain

    def forward(self, features):
        return self.gain * features[:, : self.weight.shape[1]] @ self.weight.T
"""
HEAD_OPTIONS = {
    "plain": "",
    "rescaled": f"gain: {0.1**0.5}",
    "blind": "used_features: 1",
    "unstable": "diverging_seeds: [0, 2, 3]",
}
SETTINGS = (
    *("--config-dir=parts", "backbone=pixels", "dataset=synthetic", "dataset.synthetic.people=12"),
    *(
        "dataset.synthetic.images_per_person=12",
        "trainer.max_epochs=3",
        "trainer.precision=32-true",
    ),
    *("optimizer.weight_decay=0", "optimizer.momentum=0.5", "logger=csv", "name=a"),
)
COMMAND = "compare", *SETTINGS, "tuning.seed_count=1"
QUICK = "tuning.space.optimizer.lr=0.1", "max_seeds=4"


@pytest.fixture(autouse=True)
def custom_parts(run_cli):
    files = {
        f"head/{name}.yaml": f"_target_: compare_parts.Scaled\n{options}"
        for name, options in HEAD_OPTIONS.items()
    }
    files["backbone/pixels.yaml"] = "_target_: compare_parts.Pixels"
    write_files("parts", files | {"compare_parts.py": PARTS})


def read_comparison():
    return pd.read_csv("outputs/a/tables/comparisons.csv").iloc[0]


def read_settings(directory):
    return json.loads((directory / "job.json").read_text())["settings"]


@pytest.mark.slow
def test_two_parametrizations_of_a_head_differ_in_a_sweep_but_not_when_tuned(run_cli):
    methods = "head=plain,rescaled", "optimizer.lr=0.1"
    sweep = run_cli("train", "-m", *SETTINGS, *methods, "seed=range(4)", "name=sweep").out
    assert "rescaled raises validation error" in sweep
    output = run_cli(*COMMAND, *methods, "max_seeds=8").out
    assert "no clear difference in test error between rescaled and plain" in output
    rates = pd.read_csv("outputs/a/tuning.csv").query("chosen").set_index("method")["optimizer.lr"]
    assert rates["rescaled"] == pytest.approx(10 * rates["plain"], rel=0.1)


@pytest.mark.slow
@pytest.mark.charts
def test_a_worse_head_is_found_early_on_images_that_tuning_never_saw(run_cli):
    overrides = "head=blind,plain", "baseline=plain", "optimizer.lr=0.1", "tuning.trial_count=3"
    output = run_cli(*COMMAND, *overrides, "display_names.blind=Blind & slow", "logger=wandb").out
    assert output.startswith("Comparing 2 methods takes 14 to 76 jobs.")
    assert "with both tuned, Blind & slow raises test error" in output
    assert read_comparison()["over"] == "4 seeds, 12 identities"

    tuning = pd.read_csv("outputs/a/tuning.csv")
    assert tuning.groupby("method")["optimizer.lr"].agg(tuple).nunique() == 1
    scored_paths, seeds, errors = {None: set(), "test": set()}, {None: set(), "test": set()}, []
    for directory in list_job_directories("a"):
        settings = read_settings(directory)
        stage = settings.get("split.validate_on")
        scored_paths[stage] |= set(pd.read_csv(directory / "outcomes.csv").path)
        seeds[stage].add(settings["seed"])
        assert read_wandb_records(directory)[0].run_group == "a"
        if stage:
            sign = 1 if settings["head.name"] == "blind" else -1
            errors.append(sign * pd.read_csv(directory / "epochs.csv").val_error.iloc[-1])
            assert not (directory / "best.ckpt").exists()
    assert len(scored_paths["test"]) == 12 * 4
    assert not scored_paths["test"] & scored_paths[None]
    assert not seeds["test"] & seeds[None]
    assert read_comparison()["difference"] == pytest.approx(sum(errors) / 4, abs=1e-3)

    page = Path("outputs/a/report.html").read_text()
    assert (
        page.index("raises test error")
        < page.index("A circle marks")
        < page.index("fresh seeds (0")
    )
    assert "best epoch" not in page
    assert r"Blind \& slow" in Path("outputs/a/tables/compare.tex").read_text()
    verdict = next(line for line in output.splitlines() if "with both tuned" in line)
    assert verdict in run_cli("report", "runs=outputs/a").out

    for head in ("softmax", "rbf"):
        write_training_job({"head.name": head})
    output = run_cli("report", "runs=outputs").out
    assert "`faceprobe compare` run in" in output
    assert read_report_table("", "train").method.tolist() == ["softmax", "rbf"]
    assert read_report_table("").method.tolist() == ["rbf"]


def test_it_continues_after_a_failure_and_its_jobs_are_train_jobs(run_cli):
    command = *COMMAND, *QUICK, "head=plain,blind"
    Path("fail").touch()
    assert "2 of 8 jobs failed" in run_cli(*command, expect_failure=True).err
    for directory in ("outputs/a", "outputs"):
        output = run_cli("report", f"runs={directory}").out
        assert "run in outputs/a has not finished" in output
        assert "blind" not in output
        assert "out of memory" in Path(directory, "report.html").read_text()
    Path("fail").unlink()
    assert run_cli(*command).out.count("Already finished") == 8
    job = "head=blind", "optimizer.lr=0.1", "seed=3", "split.test=0.3", "split.validate_on=test"
    assert faceprobe.run("train", [*SETTINGS[1:], *job], config_dir="parts").was_finished


def test_convergence_is_compared_by_the_area_under_the_error_curve(run_cli):
    output = run_cli(*COMMAND, *QUICK, "head=plain,blind", "metric=val_error_area").out
    assert "blind raises area under the test error curve" in output
    assert "(4 seeds, 12 identities)" in output


def test_progress_lines_tell_validation_scores_from_test_scores(run_cli):
    output = run_cli(*COMMAND, *QUICK, "head=plain,blind", "max_seeds=2").out
    assert "seed=1000  validation error" in output
    assert "seed=1  test error" in output


def test_another_comparison_of_the_same_name_keeps_the_report_that_it_replaces(run_cli):
    command = *COMMAND, *QUICK, "head=plain,blind"
    run_cli(*command, "max_seeds=2")
    assert "replaces" not in run_cli(*command).out  # More seeds continue the same test.
    names = "report.html", "procedure.txt", "tuning.csv", "comparison.json", "tables/compare.tex"
    expected = {name: Path("outputs/a", name).read_text() for name in names}
    output = run_cli(*command, "metric=map").out
    [archive] = Path("outputs/a/replaced").iterdir()
    assert f"Its report is kept in {archive}." in output
    assert {name: (archive / name).read_text() for name in names} == expected
    assert read_comparison()["metric"] == "mAP"
    assert "replaces" in run_cli(*command, "metric=map", "max_seeds=2").out
    assert "replaced" not in run_cli("list").out + run_cli("report", "runs=outputs").out


def test_the_jobs_of_a_failed_repetition_are_not_reported_as_methods(run_cli):
    command = *COMMAND, *QUICK, "head=plain,blind"
    run_cli(*command, "max_seeds=2")
    Path("fail").touch()
    run_cli(*command, expect_failure=True)
    run_cli("report", "runs=outputs")
    assert not Path("outputs/tables/train.csv").exists()


def test_the_verdict_names_an_unequal_initialization_and_an_unequal_budget(run_cli):
    output = run_cli(
        *COMMAND, *QUICK, "head=softmax,cosface", "tuning.space.head.margin=0.1,0.2"
    ).out
    assert "They also differ in: head.init class_means against random, head.scale=64" in output
    budget = "softmax has no head.margin, so it had 1 distinct trial of 2."
    assert budget in output
    procedure = Path("outputs/a/procedure.txt").read_text()
    assert budget in procedure
    assert "were learning rate 0.1 for softmax; learning rate 0.1, head.margin" in procedure
    assert pd.read_csv("outputs/a/tables/compare.csv")["head.margin"].isna().tolist() == [
        True,
        False,
    ]


def test_scores_of_the_winners_name_each_method_without_its_tuned_values(run_cli):
    rates = "tuning.space.optimizer.lr=0.1,1", "tuning.max_extensions=0", "max_seeds=2"
    run_cli(*COMMAND, *rates, "head=plain,rescaled")
    assert pd.read_csv("outputs/a/tuning.csv").query("chosen")["optimizer.lr"].nunique() == 2
    dataset = f"dataset.root={make_image_directory(Path('photos'))}", "dataset=folder", "crop=none"
    scoring = "checkpoint=outputs/a", "--config-dir=parts", "logger=csv", "name=b"
    output = run_cli("retrieve", "-m", *dataset, *scoring).out
    assert sorted(read_report_table("b", "retrieve").method) == ["plain", "rescaled"]
    assert "They also differ in: checkpoint.optimizer.lr" in output
    assert "untuned" not in output


def test_perfect_scores_call_for_a_harder_data_set_instead_of_more_seeds(run_cli):
    for identity, name in enumerate(("ann", "bob")):
        for index in range(8):  # Noise, with a bright stripe whose position is the identity's.
            pixels = np.random.default_rng([identity, index]).integers(64, size=(16, 16, 3))
            pixels[8 * identity : 8 * identity + 8] += 100
            Path("photos", name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{name}/{index}.png")
    arguments = [item for item in COMMAND if not item.startswith("dataset")]
    dataset = "dataset=folder", "dataset.root=photos", "crop=none", "dataset.duplicates=keep"
    output = run_cli(*arguments, *dataset, *QUICK, "head=cosface,arcface").out
    assert "Both have a perfect score in every run, so use a harder data set." in output
    assert "higher max_seeds" not in output


def test_a_run_that_diverges_counts_as_the_worst_score(run_cli):
    output = run_cli(*COMMAND, *QUICK, "head=blind,unstable").out
    assert "unstable diverged on 3 of 4 seeds" in output
    assert "lowers" not in output
    table = pd.read_csv("outputs/a/tables/compare.csv").set_index("method")
    assert table.diverged.to_dict() == {"blind": 0, "unstable": 3}
    assert table["test error"]["unstable"] >= 75
    run_cli("report", "runs=outputs")
    assert "unstable" not in Path("outputs/report.html").read_text()


@pytest.mark.slow
def test_a_pair_list_is_the_test_set_and_further_settings_are_tuned(run_cli):
    make_image_directory(Path("photos"), [f"id{index}" for index in range(20)], 2)
    lines = [
        f"photos/id{index}/0.png,photos/id{other}/1.png,{index == other}"
        for index in range(12, 20)
        for other in (index, 12 + (index + 1) % 8)
    ]
    Path("list.csv").write_text("\n".join(["path1,path2,same", *lines]))
    settings = "pairs=list.csv", "split.train=all", "head=plain", "batch_size=8,16", "max_seeds=2"
    output = run_cli(*COMMAND, *QUICK, *settings, "tuning.space.head.gain=0.5,1").out
    assert "list accuracy between batch_size=16 and batch_size=8" in output
    assert pd.read_csv("outputs/a/tuning.csv")["head.gain"].tolist() == [0.5, 1] * 2
    for directory in list_job_directories("a"):
        columns = pd.read_csv(directory / "epochs.csv").columns
        is_tuning = read_settings(directory)["seed"] >= 1000
        assert ("val_error" in columns, "list/accuracy" in columns) == (is_tuning, not is_tuning)


@pytest.mark.slow
def test_a_parallel_launcher_gives_the_same_comparison(run_cli, run_cli_subprocess):
    command = *COMMAND, *QUICK, "head=plain,blind,unstable", "max_seeds=2"
    run_cli(*command)
    run_cli_subprocess(*command, "name=b", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    first, second = (Path(f"outputs/{name}/comparison.json").read_text() for name in "ab")
    assert first == second
    assert '"directory": null' in first  # A run that diverged did not fail the comparison.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("head=plain", "needs 2 to 64 methods"),
        ("head=plain,blind seed=0,1", "seed cannot be swept"),
        ("head=plain optimizer.lr=0.1,1", "optimizer.lr cannot be tuned"),
        ("head=plain,blind baseline=rbf", "baseline=rbf matches none"),
        ("head=plain,blind metric=val_loss", "metric=val_loss is not"),
        ("head=plain,blind callbacks=early_stopping", "early_stopping.monitor would make a choice"),
        ("head=plain,blind tuning.space.optimizer.lr=0,1", "takes numbers above 0"),
        ("head=plain,blind tuning.space.batch_size=4,8 batch_size=4", "both by itself"),
    ],
)
def test_an_unfair_or_invalid_comparison_is_refused_before_any_job(run_cli, overrides, message):
    assert message in run_cli(*COMMAND, *overrides.split(), expect_failure=True).err
    assert not list_job_directories("a")


@pytest.mark.parametrize(
    "options", [{}, {"held_out": 0.3}, {"train": "all"}, {"folds": 2, "fold": 1}]
)
def test_the_locked_images_are_the_same_for_every_seed_and_in_no_other_subset(options):
    faces, locked_sets = load_test_dataset(synthetic=SyntheticConfig(6, 10)), set()
    for seed in range(3):
        tuning, test = (
            split_faces(faces, SplitConfig(seed=seed, test=0.3, validate_on=name, **options))
            for name in (None, "test")
        )
        locked_sets.add(locked := frozenset([*test.val, *test.held_out]))
        assert test.train.tolist() == tuning.train.tolist()
        assert sorted([*locked, *tuning.train, *tuning.val, *tuning.held_out]) == list(range(60))
    assert list(map(len, locked_sets)) == [18]
