"""A job's directory records its origin, and suffices to repeat the job on another machine."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from faceprobe.runs.jobs import read_record
from faceprobe.runs.redaction import redact_settings, redact_text
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    make_image_directory,
    write_files,
)

USER_FILES = {
    "parts/activation/base.yaml": "_target_: repeated_layers.scaled.Scaled\nfactor: 1.0",
    "parts/activation/scaled.yaml": "defaults: [base, _self_]\nfactor: 0.5",
    "parts/activation/unrelated.yaml": "_target_: unrelated.Idea",
    "parts/experiment/recipe.yaml": """\
        # @package _global_
        callbacks:
          accumulate:
            _target_: pytorch_lightning.callbacks.GradientAccumulationScheduler
            scheduling: {0: 2}
        """,
    "parts/unrelated.py": "class Idea: ...",
    "parts/repeated_layers/__init__.py": "",
    "parts/repeated_layers/scaled.py": """
        import torch
        from repeated_helper import scale

        class Scaled(torch.nn.Module):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor

            def forward(self, x):
                return scale(x.relu(), self.factor)
        """,
    "repeated_helper.py": """
        from pathlib import Path
        Path("imported").touch()

        def scale(x, factor):
            return x * factor
        """,
}
CUSTOM_ARGUMENTS = (
    *(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", "--config-dir=parts"),
    *("activation=scaled", "experiment=recipe", "name=a"),
)
CLASSIFY_ARGUMENTS = (
    *("classify", *SMALL_DATASET_OVERRIDES, "repeats=1"),
    *("pipelines=[pca_nn]", "dimensions=[4]", "name=a"),
)


@pytest.fixture
def move_job(tmp_path, monkeypatch):
    """Return a function that moves a job to a new working directory, and deletes all else."""
    monkeypatch.setattr("faceprobe.runs.user_code._added_directories", [])

    def move(job, *input_paths):
        destination = tmp_path / "elsewhere"
        destination.mkdir()
        for path in (job, *input_paths):
            shutil.move(path, destination / ("job" if path == job else path))
        for path in set(tmp_path.iterdir()) - {destination}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for name in [name for name in sys.modules if name.startswith("repeated_")]:
            del sys.modules[name]
        monkeypatch.chdir(destination)
        monkeypatch.setenv("FACEPROBE_CACHE", str(destination / "cache"))

    return move


def repeat_job(run_cli, command, *overrides):
    """Repeat ./job, and assert that its hash and scores are reproduced."""
    run_cli(command, "--config-dir", "job/source", "--config-name", "repeat", "name=b", *overrides)
    (repeated,) = list_job_directories("b")
    assert read_record(repeated).job_hash == read_record(Path("job")).job_hash
    expected, actual = (pd.read_csv(job / "results.csv") for job in (Path("job"), repeated))
    pd.testing.assert_frame_equal(actual[["metric", "value"]], expected[["metric", "value"]])
    return repeated


def list_files(directory):
    paths = (path for path in directory.rglob("*.*") if path.suffix != ".pyc")
    return sorted(str(path.relative_to(directory)) for path in paths)


@pytest.mark.slow
def test_a_moved_job_repeats_and_its_code_runs_only_if_its_directory_is_named(run_cli, move_job):
    write_files(".", USER_FILES)
    run_cli(*CUSTOM_ARGUMENTS, "-m", "seed=3", "display_names.scaled=Ours")
    move_job(*list_job_directories("a"))
    expected_files = [
        *("activation/base.yaml", "activation/scaled.yaml", "experiment/recipe.yaml"),
        *("repeat.yaml", "repeated_helper.py"),
        *("repeated_layers/__init__.py", "repeated_layers/scaled.py"),
    ]
    assert list_files(Path("job/source")) == expected_files

    assert "finished" in run_cli("list", "output_dir=.").out
    run_cli("report", "runs=.")
    scoring = "retrieve", *SMALL_DATASET_OVERRIDES, "checkpoint=job", "logger=null", "name=c"
    assert "Pass --config-dir" in run_cli(*scoring, expect_failure=True).err
    assert not Path("imported").exists()

    repeat_job(run_cli, "train", "logger=csv")
    assert Path("imported").exists()
    run_cli(*scoring, "--config-dir=job/source")
    scoring_files = list_files(list_job_directories("c")[0] / "source")
    assert scoring_files == [name for name in expected_files if "recipe" not in name]


def test_a_scoring_job_repeats_with_a_custom_pipeline_and_moved_images(run_cli, move_job):
    write_files("parts", {"pipeline/mine.yaml": "defaults: [pca_nn, _self_]"})
    make_image_directory(Path("photos"), images_per_identity=6)
    arguments = "dataset=folder", "dataset.root=photos", "crop=none", "repeats=2", "dimensions=[3]"
    run_cli("classify", *arguments, "pipelines=[mine]", "-cd", "parts", "logger=null", "name=a")
    move_job(*list_job_directories("a"), "photos")
    Path("photos").rename("faces")
    repeat_job(run_cli, "classify", "dataset.root=faces", "logger=null")


@pytest.mark.parametrize(
    "command",
    [
        "inspect",
        "inspect backbone=vgg_mini",
        "index backbone=vgg_mini gallery=faces.db",
        "pack file=packed/train.rec",
    ],
)
def test_a_job_without_scores_repeats(run_cli, move_job, command):
    make_image_directory(Path("photos"))
    run_cli(*command.split(), "dataset=folder", "dataset.root=photos", "crop=none", "name=a")
    move_job(*list_job_directories("a"), "photos")
    run_cli(command.split()[0], "--config-dir=job/source", "--config-name=repeat", "name=b")
    assert read_record(*list_job_directories("b")).job_hash == read_record(Path("job")).job_hash


def test_a_job_records_its_command_line_and_the_state_of_the_repository(run_cli):
    def run_git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    def run_job(seed):
        run_cli(*CLASSIFY_ARGUMENTS, "pipelines=[mine]", "-cd", "my parts", "logger=null", seed)
        return read_record(list_job_directories("a")[-1]).provenance

    write_files("my parts", {"pipeline/mine.yaml": "defaults: [pca_nn, _self_]", "notes": "a"})
    provenance = run_job("seed=0")
    assert provenance["git"] is None
    assert "Already finished" in run_cli(*shlex.split(provenance["command_line"])[1:]).out
    run_git("init")
    run_git("add", "my parts/notes")
    run_git("commit", "-m", "Add notes")
    assert run_job("seed=1")["git"]["is_dirty"], "The pipeline's file is untracked."
    run_git("add", "my parts")
    run_git("commit", "-m", "Add a pipeline")
    assert run_job("seed=2")["git"] == {"commit": run_git("rev-parse", "HEAD"), "is_dirty": False}
    Path("my parts/notes").write_text("b")
    assert run_job("seed=3")["git"]["is_dirty"]


def test_no_file_of_a_job_has_a_credential(run_cli):
    recipe = "# @package _global_\nlogger:\n  settings:\n    api_key: hunter1  # Mine\n"
    write_files("parts", {"experiment/recipe.yaml": recipe})
    url = "dataset.obtain='https://me:hunter2@example.com/a.zip?signature=hunter3'"
    logger = "logger=csv", "logger.password=hunter4"
    run_cli(*CLASSIFY_ARGUMENTS, "-cd", "parts", "experiment=recipe", url, *logger)
    (job,) = list_job_directories("a")
    assert [path for path in job.rglob("*.*") if b"hunter" in path.read_bytes()] == []
    assert (job / "source/experiment/recipe.yaml").read_text() == recipe.replace(
        "hunter1", "REDACTED"
    )


@pytest.mark.slow
def test_wandb_receives_neither_the_command_line_nor_the_commit_nor_the_copies(run_cli):
    write_files("private", {"pipeline/mine.yaml": "# An idea\ndefaults: [pca_nn, _self_]"})
    url = "dataset.obtain='https://me:hunter2@example.com'"
    run_cli(*CLASSIFY_ARGUMENTS, "pipelines=[mine]", "-cd", "private", url)
    (job,) = list_job_directories("a")
    (run,) = job.glob("wandb/offline-run-*")
    paths = [*run.glob("*.wandb"), *(path for path in run.glob("files/**") if path.is_file())]
    content = b"".join(path.read_bytes() for path in paths)
    assert b"mine" in content
    commit = (read_record(job).provenance["faceprobe_git"] or {}).get("commit", "commit")
    for text in ("private", "An idea", "repeat.yaml", "command_line", "hunter2", commit):
        assert text.encode() not in content


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("+logger.api_key=abc", "+logger.api_key=REDACTED"),
        ("logger={apiKey: 'a b', mode: online}", "logger={apiKey: REDACTED, mode: online}"),
        ("source.hf_token=hf_0123456789", "source.hf_token=REDACTED"),
        ("storage=mysql://me:p@ss@host/db", "storage=mysql://REDACTED@host/db"),
        ("url: https://host/a?id=1&sig=2", "url: https://host/a?id=REDACTED&sig=REDACTED"),
        ("api_key: ${oc.env:KEY,null}", None),
        ("backbone.class_token=false", None),
        ("pool_token: cls", None),
        ("url: https://host/a.zip", None),
    ],
)
def test_credentials_are_redacted_and_other_values_are_kept(text, expected):
    assert redact_text(text) == (expected or text)


def test_nested_settings_are_redacted():
    settings = {"class_token": True, "api_key": None, "source": {"urls": ["s3://me:key@bucket"]}}
    assert redact_settings(settings | {"password": 1234}) == settings | {
        "password": "REDACTED",
        "source": {"urls": ["s3://REDACTED@bucket"]},
    }
