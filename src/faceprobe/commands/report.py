"""`faceprobe report`: compares the results of finished jobs in tables and charts."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from faceprobe.commands.result import Result
from faceprobe.config.base_schema import ExpandedPath, OneOrMany
from faceprobe.config.report_schema import ComparisonSchema
from faceprobe.config.run_schema import RunConfig
from faceprobe.errors import require
from faceprobe.field_traits import INPUT_PATH
from faceprobe.reporting.report import write_report
from faceprobe.runs.jobs import RECORD_FILENAME, walk_directories
from faceprobe.storage.digests import compute_digest

_MAX_NAME_LENGTH = 60


class ReportConfig(RunConfig, ComparisonSchema):
    """The settings of `faceprobe report`."""

    unused_keys = ("seed", "logger")

    runs: Annotated[OneOrMany[ExpandedPath], INPUT_PATH, Field(min_length=1)]


def report(cfg: ReportConfig) -> Result:
    """Write a report that compares the finished jobs under the directories `cfg.runs`."""
    paths = (_find_run(path, cfg.output_dir) for path in cfg.runs)
    sources = list({path.resolve(): path for path in paths}.values())
    for path in sources if len(sources) > 1 else ():
        require(_has_jobs(path), f"There are no jobs under {path}. Remove it from runs.")
    directory = _select_report_directory(cfg, sources)
    # null is also the default, so only the command line can tell a reset from an omission.
    cleared_keys = [
        key
        for key in ComparisonSchema.model_fields
        if key in cfg.context.overrides and not getattr(cfg, key)
    ]
    config = replace(cfg.comparison, cleared_keys=cleared_keys)
    written = write_report(directory, config, sources=sources)
    return Result(directory, written.results, written.build_summary())


def _find_run(path: Path, output_dir: Path) -> Path:
    """Return the directory `path`, or else the run of that name in `output_dir`."""
    directory = path if path.is_dir() else output_dir / path
    require(
        directory.is_dir(),
        f"Cannot write a report: runs={path} is not a directory, nor the name of a run in "
        f"output_dir={output_dir}. `faceprobe list` shows the runs.",
    )
    return directory


def _select_report_directory(cfg: ReportConfig, sources: list[Path]) -> Path:
    """Return the only item of `sources`, or else a directory in `cfg.output_dir` without jobs."""
    if cfg.name != "auto":
        directory = cfg.run_dir
    elif len(sources) == 1:
        directory = sources[0]
    else:
        directory = cfg.output_dir / _generate_report_name(sources, cfg.output_dir)
    require(
        [path.resolve() for path in sources] == [directory.resolve()] or not _has_jobs(directory),
        f"{directory} is a run with a report of its own, which this one would replace. Set name "
        "to another directory's name.",
    )
    return directory


def _has_jobs(directory: Path) -> bool:
    return any(RECORD_FILENAME in filenames for _, filenames in walk_directories(directory))


def _generate_report_name(sources: list[Path], output_dir: Path) -> str:
    """Return a name such as `report-a+b`, which only the same `sources` get, in any order."""
    paths = sorted(path.resolve() for path in sources)
    name = "report-" + "+".join(path.name for path in paths)
    if len(name) <= _MAX_NAME_LENGTH and {path.parent for path in paths} == {output_dir.resolve()}:
        return name
    return f"{name[:_MAX_NAME_LENGTH]}-{compute_digest(list(map(str, paths)))[:6]}"
