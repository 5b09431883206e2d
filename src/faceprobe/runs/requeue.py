"""Requeues a SLURM batch job shortly before its time limit, so that it resumes.

The end time is polled instead of announced by a signal. That needs no `--signal` option, which
would also kill torchrun, and follows a limit that is changed while the job runs.
"""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from faceprobe.resources import get_global_rank

MAX_REQUEUE_COUNT = 20
_MAX_MARGIN_SECONDS, _MAX_POLL_SECONDS = 120, 60
_QUERY_FIELDS = "BatchFlag:4,Requeue:4,RestartCnt:8,StartTime:20,EndTime:20"
log = logging.getLogger(__name__)


class _JobStatus(NamedTuple):
    can_requeue: bool
    restart_count: int
    limit_seconds: int
    remaining_seconds: float


@contextmanager
def requeue_at_time_limit(*, is_resumable: bool) -> Iterator[None]:
    """During the `with` block, requeue the SLURM job whose time limit is about to be reached.

    This applies to rank 0 of a batch job that srun or torchrun started. Submitit requeues its own.

    Args:
        is_resumable: Whether repeating the command would continue its work, which needs a `name`.
    """
    is_launched = "SLURM_STEP_ID" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    is_responsible = not (get_global_rank() or "SUBMITIT_EXECUTOR" in os.environ)
    has_ended = threading.Event()
    if is_launched and is_responsible and "SLURM_JOB_ID" in os.environ:
        arguments = _get_job_id(), is_resumable, has_ended
        threading.Thread(target=_watch_time_limit, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _get_job_id() -> str:
    # The plain id of one task of an array also denotes the whole array.
    if array_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_id}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _watch_time_limit(job_id: str, is_resumable: bool, has_ended: threading.Event) -> None:
    wait_seconds = 0.0
    while not has_ended.wait(wait_seconds):
        try:
            status = _query_status(job_id)
            if not (status and status.can_requeue):
                return
            if not is_resumable:
                log.warning("Add name=NAME to have this job requeued at SLURM's time limit.")
                return
            margin_seconds = min(_MAX_MARGIN_SECONDS, status.limit_seconds / 5)
            if status.remaining_seconds <= margin_seconds:
                _requeue_job(job_id, status.restart_count)
                return
            poll_seconds = min(_MAX_POLL_SECONDS, status.limit_seconds / 60)
            wait_seconds = min(poll_seconds, status.remaining_seconds - margin_seconds)
        except FileNotFoundError as error:
            log.warning("%s is not installed, so this job will not be requeued.", error.filename)
            return
        except subprocess.CalledProcessError as error:  # The controller may be busy.
            log.warning("%s failed, and will be retried: %s", error.cmd[0], error.stderr.strip())
            wait_seconds = _MAX_POLL_SECONDS / 2


def _query_status(job_id: str) -> _JobStatus | None:
    """Return the status of the SLURM job `job_id`, or None if it has no end time."""
    output = _run_command("squeue", "--noheader", f"--jobs={job_id}", f"--Format={_QUERY_FIELDS}")
    fields = output.split()
    if not (fields and all(map(str.isdecimal, fields))):
        return None
    is_batch, may_requeue, restart_count, start_time, end_time = map(int, fields)
    can_requeue = bool(is_batch and may_requeue)
    return _JobStatus(can_requeue, restart_count, end_time - start_time, end_time - time.time())


def _requeue_job(job_id: str, restart_count: int) -> None:
    if restart_count >= MAX_REQUEUE_COUNT:
        log.warning("Not requeueing SLURM job %s after %d restarts.", job_id, restart_count)
    else:
        log.info("SLURM job %s is near its time limit. Requeueing it to resume.", job_id)
        _run_command("scontrol", "requeue", job_id)


def _run_command(*arguments: str) -> str:
    # A user's SQUEUE_PARTITION or SQUEUE_STATES would filter the job out.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    environment["SLURM_TIME_FORMAT"] = "%s"  # Unix time.
    return subprocess.run(
        arguments, capture_output=True, text=True, check=True, env=environment
    ).stdout
