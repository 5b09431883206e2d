"""The wandb workspace, and the offline runs that it displays."""

import json
import re
from pathlib import Path

import pytest

from faceprobe.reporting.dashboard import build_workspace
from tests.helpers import SMALL_DATASET_OVERRIDES, list_job_directories, read_wandb_records
from tests.reporting.helpers import ONE_EPOCH_ARGUMENTS


def test_a_sweep_logs_every_dashboard_metric_and_no_image(run_cli):
    overrides = "logger=wandb", "trainer.log_every_n_steps=2", "activation._target_=torch.nn.PReLU"
    output = run_cli(*ONE_EPOCH_ARGUMENTS, "-m", "head=softmax,rbf", *overrides, "name=a").out
    assert "wandb sync outputs/a/*/wandb/offline-run-*" in output
    assert not list(Path("outputs/a").glob("*/wandb/**/*.png"))

    workspace = build_workspace("project", ["head.name"])
    panels = [panel for section in workspace.sections for panel in section.panels]
    plotted_keys = {
        key
        for panel in panels
        for key in (getattr(panel, "metrics", None) or [panel.x, *(panel.y or ())])
    }
    patterns = [panel.metric_regex for panel in panels if getattr(panel, "metric_regex", None)]
    assert len(plotted_keys) > 5
    assert len(patterns) == 2
    for directory, head in zip(list_job_directories("a"), ("rbf", "softmax"), strict=True):
        run, history = read_wandb_records(directory)
        logged_keys = {key for row in history for key in row}
        assert plotted_keys <= logged_keys
        for pattern in patterns:
            assert any(re.search(pattern, key) for key in logged_keys)
        assert run.display_name == f"head={head}"
        config = {item.key: json.loads(item.value_json) for item in run.config.update}
        assert config["head"]["name"] == head


def test_the_dashboard_is_not_published_by_default(run_cli):
    assert "not sent" in run_cli("dashboard").out


@pytest.mark.parametrize("logs_images", [False, True])
def test_images_are_logged_only_on_request(run_cli, logs_images):
    overrides = "descriptors=pixels", f"logger.images={logs_images}", "name=a"
    run_cli("retrieve", *SMALL_DATASET_OVERRIDES, *overrides)
    (directory,) = list_job_directories("a")
    assert any(directory.glob("wandb/**/*.png")) == logs_images
    _, history = read_wandb_records(directory)
    assert "arp_at_10" in history[0]
