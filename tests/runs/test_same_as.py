"""`same_as` keeps a run's jobs finished, and in one method, after an edit that changes nothing."""

from pathlib import Path

import pytest

from faceprobe.runs.jobs import read_record
from faceprobe.runs.results import read_csv
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    write_files,
)

pytestmark = pytest.mark.slow

SOURCE = """
from torch import nn
from faceprobe import FaceModule

class Swish(nn.SiLU):
    pass

class Plain(FaceModule):
    pass
"""
TARGETS = {"activation": "own_parts.Swish", "module": "own_parts.Plain"}
SWEEP_ARGUMENTS = *TRAIN_ARGUMENTS, "trainer.max_epochs=1", "-m", "-cd", "conf", "name=a"


def write_component(group, appended_source="", same_as=()):
    node = f"_target_: {TARGETS[group]}\nsame_as: {list(same_as)}"
    write_files("conf", {"own_parts.py": SOURCE + appended_source, f"{group}/own.yaml": node})


def list_code_versions(run, group):
    return [read_record(job).settings[f"{group}.code"] for job in list_job_directories(run)]


@pytest.mark.parametrize("group", TARGETS)
def test_a_seed_added_after_an_unrelated_edit_joins_the_same_method(run_cli, group):
    write_component(group)
    run_cli(*SWEEP_ARGUMENTS, f"{group}=own", "seed=0")
    (version,) = list_code_versions("a", group)
    write_component(group, "class Unrelated: pass", [version])
    assert run_cli(*SWEEP_ARGUMENTS, f"{group}=own", "seed=0,1").out.count("Already finished") == 1
    assert list_code_versions("a", group) == [version, version]
    assert len(read_csv(Path("outputs/a/tables/train.csv"))) == 1

    write_component(group, "class EditedAgain: pass", [version])
    output = run_cli(*SWEEP_ARGUMENTS, f"{group}=own", "seed=0")
    assert "edited again" in output.out + output.err
    assert len(set(list_code_versions("a", group))) == 2


def test_the_scores_of_a_checkpoint_stay_finished(run_cli):
    write_component("activation")
    run_cli(*SWEEP_ARGUMENTS, "activation=own")
    retrieve = "retrieve", *SMALL_DATASET_OVERRIDES, "checkpoint=outputs/a", "logger=null", "name=b"
    run_cli(*retrieve, "-cd", "conf")
    write_component("activation", "class Unrelated: pass", list_code_versions("a", "activation"))
    assert "Already finished" in run_cli(*retrieve, "-cd", "conf").out
