"""`faceprobe list`: shows the runs under `output_dir`.

The command's function hides the built-in `list` in this module.
"""

from pathlib import Path

import pandas as pd

from faceprobe.commands.result import Result
from faceprobe.config.run_schema import RunConfig
from faceprobe.errors import require
from faceprobe.reporting.labels import format_metric_name
from faceprobe.reporting.run_listing import RunSummary, list_runs
from faceprobe.reporting.tables import Score, Table
from faceprobe.runs.results import Row


class ListConfig(RunConfig):
    """The settings of `faceprobe list`."""

    unused_keys = ("seed", "name", "data_dir", "model_dir", "cache_dir", "cache_limit_gb", "logger")


def list(cfg: ListConfig) -> Result:
    """Return a row for each run under `cfg.output_dir`, with the newest last."""
    root = cfg.output_dir
    require(not root.is_file(), f"output_dir={root} is a file. Set it to a directory of runs.")
    if not (rows := [_build_row(run, root) for run in list_runs(root)]):
        return Result(root, summary=[f"There are no runs under output_dir={root}."])
    printed_rows = [row | {"score": Score(row["score"])} if "score" in row else row for row in rows]
    table = Table("runs", f"The runs under {root}:", printed_rows, max_printed_row_count=None)
    return Result(root, pd.DataFrame(rows), [table])


def _build_row(run: RunSummary, root: Path) -> Row:
    counts = dict.fromkeys([run.finished_count, run.job_count])
    row: Row = {
        "run": str(run.directory.relative_to(root, walk_up=True)),
        "date": f"{run.started:%Y-%m-%d %H:%M}",
        "command": ", ".join(run.commands),
        "state": str(run.state),
        "jobs": " of ".join(map(str, counts)),
    }
    if score := run.score:
        row |= {
            "dataset": score.dataset,
            "metric": format_metric_name(score.metric),
            "score": score.value,
            "best of": score.method_count,
        }
    return row
