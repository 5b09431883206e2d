"""Creates and locks a job's output directory, and writes `results.csv` and `left_out.csv`.

A job is one execution of a command with one configuration. A sweep has several.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import yaml

from faceprobe.commands.job_sources import find_job_sources
from faceprobe.config.run_schema import RunConfig
from faceprobe.config.schemas import DataConfig
from faceprobe.data.image_dataset import ImageDataset
from faceprobe.data.records import ExcludedImage, get_exclusion_category
from faceprobe.data.sources.layouts import IMAGE_NAME_PATTERN
from faceprobe.field_traits import collect_traits
from faceprobe.formatting import format_count
from faceprobe.resources import get_global_rank
from faceprobe.runs.fingerprint import collect_provenance
from faceprobe.runs.jobs import (
    IS_TUNED_KEY,
    Job,
    JobRecord,
    claim_job,
    find_job,
    wait_until_claimed,
)
from faceprobe.runs.redaction import redact_settings
from faceprobe.runs.results import RESULTS_FILENAME, Row, build_results_table, read_csv, write_csv
from faceprobe.runs.status import record_job_error
from faceprobe.storage.atomic import write_text

EXCLUDED_IMAGES_FILENAME = "left_out.csv"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobSpec:
    """The metadata that is recorded for a job in addition to its configuration.

    `settings` and `inputs` are part of the hash that identifies the job, so changing them causes
    recomputation. `a | b` merges two instances, and `b` takes precedence.

    Attributes:
        columns: Constant columns of `results.csv`, such as `dataset`. Their values are also part of
            the name of the job's directory.
        settings: Values that reports treat as settings, such as hashes of weights and source code.
        inputs: Content hashes and parameters of the job's inputs, such as its images.
        facts: Metadata for reports, such as the image count. It is not hashed.
    """

    columns: Row = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: JobSpec) -> JobSpec:
        return JobSpec(**{name: value | getattr(other, name) for name, value in vars(self).items()})


def describe_dataset(cfg: DataConfig, faces: ImageDataset) -> JobSpec:
    """Return the job metadata for the data set `faces`: its name, content hashes and counts.

    The result also has the `crop` and `illumination` settings of `cfg`.
    """
    return JobSpec(
        columns={"dataset": cfg.dataset.name},
        inputs={
            "images": faces.compute_fingerprint(),
            "assignment": faces.compute_assignment_digest(),
            "crop": vars(cfg.crop),
            "illumination": vars(cfg.illumination),
        },
        facts={
            "images": len(faces),
            "part_of": faces.parent_fingerprint,
            "people": len(faces.identities),
            "paper_counts": cfg.dataset.paper_counts,
            "paper_crop": cfg.dataset.crop,
        },
    )


@contextmanager
def open_job(
    cfg: RunConfig, spec: JobSpec, epochs: int | None = None, gpu_name: str | None = None
) -> Iterator[Job]:
    """Yield the job for `cfg` and `spec`, creating its directory if needed, and hold its lock.

    A job with the same settings and inputs in `cfg.run_dir` is reused, and may be finished already.
    In distributed training, only rank 0 takes the lock.

    Args:
        cfg: The resolved settings.
        spec: The job's input hashes and other metadata that are not in `cfg`.
        epochs: The total number of epochs to train for, or None if that does not apply.
        gpu_name: The model name of the GPU, which is recorded with the job. None on a CPU.
    """
    config = cfg.to_dict()
    settings = cfg.select_hashed_settings(config) | spec.settings
    tuned = {name for key in cfg.context.tuned_keys for name in (key, f"{key}.name")}
    derived = {
        *cfg.context.derived_keys,
        *tuned,
        *(key for key in settings if key.endswith((".code", ".sha256"))),
    }
    facts = spec.facts | {"derived": sorted(derived & settings.keys())}
    facts |= {IS_TUNED_KEY: True} if tuned else {}
    sources = find_job_sources(cfg)
    provenance = collect_provenance(gpu_name) | sources.describe_origin()
    record = JobRecord(cfg.command, settings, spec.inputs, epochs, False, facts, provenance)
    label = "-".join([cfg.command, *map(str, spec.columns.values()), f"seed{cfg.seed}"])
    if get_global_rank():  # Rank 0 holds the lock for all ranks.
        wait_until_claimed(find_job(cfg.run_dir, label, record))
        yield find_job(cfg.run_dir, label, record)
        return
    with claim_job(cfg.run_dir, label, record) as job:
        if job.record.finished:
            yield job
            return
        with record_job_error(job.directory):
            write_text(job.directory / "config.yaml", to_yaml(redact_settings(config)))
            sources.save(job.directory)
            yield job


def to_yaml(config: Any) -> str:
    """Format `config` as block-style YAML, preserving the order of its keys."""
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False, default_flow_style=False)


def write_results(cfg: RunConfig, job: Job, spec: JobSpec, rows: list[Row]) -> pd.DataFrame:
    """Write a job's `results.csv`, and return it as read back from the file.

    Args:
        cfg: The resolved settings. Each command-line override that affects the results becomes a
            column, unless its value is a list.
        job: The job in whose directory the file is written.
        spec: Job metadata, whose `columns` are added to every row.
        rows: One row for each score.
    """
    traits = collect_traits(type(cfg))
    override_columns = {
        key: value
        for key, value in cfg.context.overrides.items()
        if traits.is_hashed(key)
        and not (key.startswith(("hydra", "~")) or "@" in key)
        and not isinstance(getattr(cfg, key, None), list)
    }
    path = job.directory / RESULTS_FILENAME
    write_csv(path, build_results_table(rows, override_columns | spec.columns | {"seed": cfg.seed}))
    return read_csv(path)


def write_counts(cfg: RunConfig, job: Job, spec: JobSpec, counts: dict[str, int]) -> pd.DataFrame:
    """Write `counts`, such as the number of images, to a job's `results.csv`; return the table.

    Args:
        cfg: The resolved settings.
        job: The job in whose directory the file is written.
        spec: Job metadata, whose `columns` are added to every row.
        counts: Each count by name. The name is written to the `metric` column.
    """
    rows = [{"method": cfg.command, "metric": name, "value": counts[name]} for name in counts]
    return write_results(cfg, job, spec, rows)


def write_excluded_images(job: Job, excluded: Iterable[ExcludedImage]) -> pd.DataFrame:
    """Write the path and reason of each `excluded` file to the job's `left_out.csv`.

    Unusable images are listed before harmless exclusions, such as duplicates and text files. Logs a
    summary if any image is excluded, and returns the table.
    """
    items = sorted(excluded, key=lambda item: not item.is_data_loss)
    table = pd.DataFrame([item[:2] for item in items], columns=["path", "reason"])
    write_csv(job.directory / EXCLUDED_IMAGES_FILENAME, table)
    has_data_loss = any(item.is_data_loss for item in items)
    # Files that are not images, such as a README, do not deserve a message.
    if has_data_loss or any(IMAGE_NAME_PATTERN.search(item.path) for item in items):
        reason_counts = Counter(map(get_exclusion_category, table.reason))
        log.log(
            logging.WARNING if has_data_loss else logging.INFO,
            "%s %s, such as %r. %s in the job's directory lists them. Reasons: %s.",
            "Excluded" if has_data_loss else "Skipped",
            format_count(len(table), "file" if has_data_loss else "extra file"),
            table.path[0],
            EXCLUDED_IMAGES_FILENAME,
            "; ".join(f"{reason} ({count:,})" for reason, count in reason_counts.items()),
        )
    return table
