"""Prints the progress of a sweep (a Hydra multirun), with one line for each finished job."""

import logging
import time
from pathlib import Path
from typing import override

from tqdm import tqdm

from faceprobe.cli.output import print_error, print_result
from faceprobe.cli.process import prepare_process
from faceprobe.commands.hydra_task import JobObserver, SweepJob
from faceprobe.commands.result import Result
from faceprobe.config.composition import Invocation


class ProgressPrinter(JobObserver):
    """Prints a progress line whenever a job of a sweep (a Hydra multirun) finishes or fails.

    The line has the job's number, the overrides that vary between jobs, the job's metric value and
    the estimated time until the sweep ends.
    """

    configures_logging = True
    run_dir: Path | None = None

    def __init__(self) -> None:
        self.seen_messages: set[str] = set()

    @override
    def on_launch_start(self, invocation: Invocation) -> None:
        self.run_dir = invocation.run_dir
        self.metric = invocation.metric
        self.job_count = invocation.job_count
        self.start_time = time.time()
        self.skipped_count = 0

    @override
    def on_message(self, text: str) -> None:
        print(text, flush=True)

    @override
    def on_job_start(self, job: SweepJob | None) -> None:
        prepare_process()  # A launcher may run the job in a new process.
        self.job_start_time = time.time()
        for handler in logging.root.handlers if job else ():
            handler.addFilter(self._filter_duplicate_record)

    @override
    def on_job_end(self, job: SweepJob, result: Result, value: float | None) -> None:
        if result.was_finished:
            # A skipped job does not predict the duration of the others.
            self.start_time += time.time() - self.job_start_time
            self.skipped_count += 1
        for note in result.notes:
            if note not in self.seen_messages:
                self.seen_messages.add(note)
                print(note)
        score = "" if value is None else f"{self.metric} {value:.2f}"
        self._print_progress_line(job, score, "Already finished" * result.was_finished)
        if value is None:  # No report will show this job's result.
            print_result(result, show_caption=False)

    @override
    def on_job_failure(self, job: SweepJob, error: Exception) -> None:
        self._print_progress_line(job, "failed")
        print_error(error)

    def _print_progress_line(self, job: SweepJob, *status: str) -> None:
        fields = [f"[{job.number}/{self.job_count or '?'}]", job.settings, *status]
        timed_count = job.number - self.skipped_count
        remaining_count = (self.job_count or 0) - job.number
        if timed_count > 0 and remaining_count > 0:
            seconds_per_job = (time.time() - self.start_time) / timed_count
            fields.append(f"{tqdm.format_interval(seconds_per_job * remaining_count)} left")
        print("  ".join(filter(None, fields)), flush=True)

    def _filter_duplicate_record(self, record: logging.LogRecord) -> bool:
        """Return False for a faceprobe log `record` whose message was already printed, else True.

        The jobs of a sweep usually load the same data, so each would repeat the same messages.
        """
        if not record.name.startswith("faceprobe"):
            return True
        message = record.getMessage()
        is_new = message not in self.seen_messages
        self.seen_messages.add(message)
        return is_new
