"""Builds and uploads the wandb workspace (a page of metric plots) for `faceprobe dashboard`."""

from collections.abc import Sequence
from typing import Any

from faceprobe.errors import UserError, import_extra
from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.reporting.labels import format_metric_name

METRICS_BY_SECTION = {
    "Validation": ("val_error", "val_loss"),
    "Retrieval": ("map", "arp_at_1", "arp_at_10", "arr_at_10", "f_score_at_10", "anmrr"),
    "Training": ("train_error", "train_loss", "train_loss_step", "lr", "images_per_second"),
}
# By panel title, a regular expression for the metrics that are logged for each activation site.
SITE_METRIC_PATTERNS = {"Positive activations (%)": "^active/", "Learned parameters": "^learned/"}


def build_workspace(project: str, group_by: Sequence[str]) -> Any:
    """Return an unsaved wandb `Workspace` with plots of the metrics that training logs.

    Args:
        project: The name of the wandb project.
        group_by: The config keys by which wandb groups runs. The plots average each group's runs.
    """
    workspaces = import_extra("wandb_workspaces.workspaces", "dashboard")
    panels = import_extra("wandb_workspaces.reports.v2", "dashboard")

    def format_title(key: str) -> str:
        return format_metric_name(TRAINING.get_metric(key))

    panels_by_section = {
        section: [panels.LinePlot(title=format_title(key), x="epoch", y=[key]) for key in keys]
        for section, keys in METRICS_BY_SECTION.items()
    }
    panels_by_section["Activations"] = [
        panels.LinePlot(title=title, x="epoch", metric_regex=pattern)
        for title, pattern in SITE_METRIC_PATTERNS.items()
    ]
    panels_by_section["Last epoch"] = [
        panels.BarPlot(title=format_title(keys[0]), metrics=[keys[0]])
        for keys in METRICS_BY_SECTION.values()
    ]
    return workspaces.Workspace(
        name="faceprobe",
        entity="",  # `publish_workspace` sets it, because the default requires a login.
        project=project,
        sections=[
            workspaces.Section(name=section, panels=section_panels, is_open=True)
            for section, section_panels in panels_by_section.items()
        ],
        runset_settings=workspaces.RunsetSettings(
            groupby=[workspaces.Config(key) for key in group_by]
        ),
    )


def publish_workspace(workspace: Any, entity: str | None) -> str:
    """Upload `workspace` to wandb, and return its URL.

    `entity` is the wandb user or team that owns it. If None, the logged-in user's default is used.
    """
    import wandb

    try:
        workspace.entity = entity or wandb.Api().default_entity
        return workspace.save().url
    except wandb.Error as error:
        raise UserError(
            f"Could not upload the dashboard to wandb: {error}\nRun `wandb login`, and check that "
            f"logger.entity={entity or 'null'} is a wandb user or team that you can write to "
            "(null selects your default)."
        ) from error
