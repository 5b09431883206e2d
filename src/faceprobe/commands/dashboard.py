"""`faceprobe dashboard`: creates a Weights & Biases workspace with charts of training metrics."""

import pandas as pd

from faceprobe.commands.result import Result
from faceprobe.config.base_schema import OneOrMany
from faceprobe.config.run_schema import RunConfig
from faceprobe.errors import require
from faceprobe.models.components import TARGET_KEY
from faceprobe.reporting.dashboard import (
    METRICS_BY_SECTION,
    SITE_METRIC_PATTERNS,
    build_workspace,
    publish_workspace,
)
from faceprobe.reporting.tables import Table


class DashboardConfig(RunConfig):
    """The settings of `faceprobe dashboard`."""

    unused_keys = (
        "seed",
        "name",
        "logger.tags",
        "logger.images",
    )

    group_by: OneOrMany[str]


def dashboard(cfg: DashboardConfig) -> Result:
    """Build a wandb workspace of metric charts, and upload it if `logger.mode=online`."""
    require(
        cfg.logger.get(TARGET_KEY)
        == cfg.context.catalog.read_config("logger", "wandb")[TARGET_KEY],
        "`faceprobe dashboard` builds a wandb workspace, so it needs logger=wandb.",
    )
    project = cfg.logger.get("project", "faceprobe")
    workspace = build_workspace(project, cfg.group_by)
    rows = [
        {"section": name, "metrics": ", ".join(metrics)}
        for name, metrics in METRICS_BY_SECTION.items()
    ]
    rows.append({"section": "Activations", "metrics": ", ".join(SITE_METRIC_PATTERNS.values())})
    table = Table("", f"The workspace for {project}, by {', '.join(cfg.group_by)}:", rows)
    if cfg.logger.get("mode") == "online":
        outcome = f"Dashboard: {publish_workspace(workspace, cfg.logger.get('entity'))}"
    else:
        outcome = "Built, but not sent. To create it: `wandb login`, then add logger.mode=online."
    return Result(cfg.output_dir, pd.DataFrame(rows), [table, outcome])
