"""When a job asks to be requeued, with stub SLURM commands. tests/training has a real SLURM."""

import os
import threading
import time

import pytest

from faceprobe.runs.requeue import requeue_at_time_limit


@pytest.mark.parametrize(
    ("flags", "environment", "is_resumable", "expected"),
    [
        ("1 1 0", {}, True, "requeue 7\n"),
        ("1 1 19", {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, True, "requeue 7_2\n"),
        ("1 1 20", {}, True, ""),
        ("1 1 0", {}, False, ""),
        ("0 1 0", {}, True, ""),
        ("1 0 0", {}, True, ""),
        ("1 1 0", {"RANK": "1", "WORLD_SIZE": "2"}, True, ""),
        ("1 1 0", {"SUBMITIT_EXECUTOR": "slurm"}, True, ""),
    ],
    ids=["due", "array", "limit", "unnamed", "interactive", "no-requeue", "rank 1", "submitit"],
)
def test_only_a_resumable_batch_job_is_requeued(
    flags, environment, is_resumable, expected, tmp_path, monkeypatch
):
    now, calls_path = int(time.time()), tmp_path / "calls"
    calls_path.touch()
    scripts = {
        "squeue": f"echo {flags} {now - 3600} {now + 100}",
        "scontrol": f'echo "$@" >> {calls_path}',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in ({"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"} | environment).items():
        monkeypatch.setenv(name, value)
    existing_threads = set(threading.enumerate())
    with requeue_at_time_limit(is_resumable=is_resumable):
        for thread in set(threading.enumerate()) - existing_threads:
            thread.join(10)
    assert calls_path.read_text() == expected
