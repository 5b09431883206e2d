"""faceprobe 0.2.0 wrote the files in format2/ from generated faces, and they must stay usable.

commands.txt lists the commands. Images and logger output were deleted afterwards. The expected
values, and the report tables in format2/tables, are those that 0.2.0 produced.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from faceprobe.runs.jobs import read_record
from faceprobe.runs.results import read_csv
from tests.helpers import make_image_directory, save_synthetic_face

STORED_DIRECTORY = Path(__file__).parent / "format2"
COMMAND_LINES = dict(
    line.split(": ", 1)
    for line in (STORED_DIRECTORY / "commands.txt").read_text().splitlines()
    if ": " in line
)


def build_arguments(command_line):
    """Expand a line of commands.txt. A later override replaces an earlier one of the same key."""
    arguments = f"{command_line.format(**COMMAND_LINES)} {COMMAND_LINES['common']}".split()
    return list({argument.partition("=")[0]: argument for argument in arguments}.values())


def read_job_table(run_name, filename):
    (path,) = Path("runs", run_name).glob(f"*/{filename}")
    return read_csv(path)


def get_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path("runs").glob("*/*-seed*/*")}


@pytest.fixture(autouse=True)
def stored_files(tmp_path):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for identity_index, identity in enumerate(("ann", "bob", "cy")):
        for index in range(4):
            save_synthetic_face(
                tmp_path / f"pairs/{identity}/{index}.png", 20 + identity_index, index
            )


@pytest.mark.parametrize("label", ["sweep", "vgg", "custom", "gelu", "retrieve", "classify"])
def test_repeating_a_finished_command_reruns_nothing(run_cli, label):
    before = get_modification_times()
    assert "Already finished" in run_cli(*build_arguments(COMMAND_LINES[label])).out
    assert get_modification_times() == before


def test_a_job_with_scores_at_unmeasurable_rates_is_run_again(run_cli):
    (stored_directory,) = Path("runs/scores").glob("verify-*")
    assert "Already finished" not in run_cli(*build_arguments(COMMAND_LINES["verify"])).out
    (new_directory,) = set(Path("runs/scores").glob("verify-*")) - {stored_directory}
    stored, new = (read_csv(path / "results.csv") for path in (stored_directory, new_directory))
    expected = stored.value.mask(stored.metric.str.startswith("true_accepts"))
    assert new.value.tolist() == pytest.approx(expected.tolist(), nan_ok=True)
    records = [read_record(path) for path in (stored_directory, new_directory)]
    assert records[0].settings == records[1].settings


def test_the_report_tables_are_unchanged(run_cli):
    run_cli("report", "runs=runs")
    renamed_columns = {"true accepts@0.01": "TAR@FAR=1e-2", "true accepts@0.001": "TAR@FAR=1e-3"}
    for path in Path("tables").iterdir():
        actual = read_csv("runs" / path)
        expected = read_csv(path).rename(columns=renamed_columns)
        if path.stem == "comparisons":
            # A network that starts untrained is not compared with its starting weights.
            expected = expected.query("method != 'fine-tuning'").reset_index(drop=True)
            expected["over"] = expected.over.str.replace("people", "identities")
            expected["advice"] = actual.advice
        pd.testing.assert_frame_equal(actual, expected)


def test_an_interrupted_job_resumes_within_its_epoch(run_cli, monkeypatch):
    monkeypatch.setenv("INTERRUPT_AT_STEP", "110")  # its checkpoint is at this step already
    run_cli(*build_arguments(COMMAND_LINES["interrupted"]))
    epochs = read_job_table("interrupted", "epochs.csv")
    assert epochs.val_loss.tolist() == pytest.approx([1.789544, 1.478157, 1.350985], rel=1e-4)
    assert epochs.train_loss[1:].tolist() == pytest.approx([1.690463, 1.374610], rel=1e-4)
    assert epochs.train_error[1:].tolist() == pytest.approx([73.33334, 43.33333])
    assert set(read_job_table("interrupted", "outcomes.csv").epoch) == {0, 2}
    assert "val_error_area" not in epochs  # The checkpoint lacks each image's earlier errors.


def test_a_finished_job_is_extended_with_its_optimizer_state(run_cli):
    output = run_cli(*build_arguments(COMMAND_LINES["custom"] + " trainer.max_epochs=3"))
    assert "last.ckpt" in "".join(output)
    assert read_job_table("custom", "epochs.csv").val_loss.tolist() == pytest.approx(
        [2.080705, 1.634836, 1.194033, 0.9045459], rel=1e-4
    )


@pytest.mark.parametrize(
    ("model_overrides", "query_count", "expected_map"),
    [
        ("checkpoint=runs/vgg", 18, 82.78),
        ("checkpoint=runs/custom", 18, 50.87),
        ("checkpoint=runs/gelu", 24, 89.23),
        ("backbone=onnx backbone.weights=custom.onnx", 18, 50.87),
    ],
)
def test_a_model_scores_only_images_that_it_was_not_trained_on(
    run_cli, model_overrides, query_count, expected_map
):
    run_cli(*build_arguments(f"retrieve {{faces}} {model_overrides} name=new"))
    scores = read_job_table("new", "results.csv").set_index("metric").value
    assert scores["queries"] == query_count
    assert scores["map"] == pytest.approx(expected_map, abs=0.5)


@pytest.mark.parametrize(("gallery", "second_distance"), [("vgg", 0.0292), ("custom", 0.4699)])
def test_a_gallery_can_be_searched_and_extended(run_cli, tmp_path, gallery, second_distance):
    make_image_directory(tmp_path / "photos")
    run_cli(*build_arguments(f"search gallery={gallery}.db query=photos/ann/0.png name=before"))
    matches = read_job_table("before", "matches.csv")
    assert matches.identity[:2].tolist() == ["ann", "ann"]
    assert matches.distance[:2].tolist() == pytest.approx([0, second_distance], abs=0.005)

    make_image_directory(tmp_path / "more", ["p0", "p1", "p2", "dee"], 1)
    run_cli(*build_arguments(f"index gallery={gallery}.db dataset.root=more"))
    run_cli(*build_arguments(f"search gallery={gallery}.db query=more/dee/0.png k=99 name=after"))
    assert set(read_job_table("after", "matches.csv").identity) >= {"ann", "bob", "cy", "dee"}
