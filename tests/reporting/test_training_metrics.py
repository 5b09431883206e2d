"""How reports, checkpoints and sweepers treat the metrics that a training job logs."""

from pathlib import Path

import pandas as pd
import pytest

from faceprobe.runs.results import read_csv, write_csv
from tests.helpers import (
    list_job_directories,
    load_run_checkpoint,
    write_files,
)
from tests.reporting.helpers import (
    ONE_EPOCH_ARGUMENTS,
    read_report_table,
    write_pair_list,
    write_training_job,
)

CALLBACK_SOURCE = """
    from pytorch_lightning import Callback

    from faceprobe import MetricSpec


    class Rising(Callback):
        metric_specs = [MetricSpec("mape", "minimize", "MAPE", is_bounded=False)]

        def on_validation_epoch_end(self, trainer, module):
            module.log("mape", 150.0 + trainer.global_step)
"""
CALLBACK_ARGUMENTS = "--config-dir", "parts", "callbacks.rising._target_=rising.Rising"


@pytest.mark.parametrize("name", ["mape", "mapping_loss", "accuracy_gap", "gap/accuracy"])
def test_an_undeclared_metric_has_no_direction(run_cli, name):
    for activation, value in {"relu": 1, "ab_relu": 9}.items():
        for seed in range(3):
            metrics = {name: value + value * seed / 100}
            write_training_job({"activation.name": activation}, seed=seed, metrics=metrics)
    run_cli("report", "runs=outputs/a")
    assert name not in Path("outputs/a/tables/comparisons.csv").read_text()

    run_cli("report", "runs=outputs/a", f"metric={name}")
    assert '<li class="differs">' in Path("outputs/a/report.html").read_text()
    assert "| 9.09 ± 0.09 |" in Path("outputs/a/tables/train.md").read_text()


@pytest.mark.parametrize("name", ["accuracy_gap", "gap/accuracy"])
def test_an_undeclared_metric_selects_no_checkpoint(run_cli, name):
    output = run_cli(*ONE_EPOCH_ARGUMENTS, f"checkpoints.monitor={name}", expect_failure=True)
    assert "declare it in that class's metric_specs" in output.err


@pytest.mark.slow
def test_a_declared_direction_selects_the_checkpoint_and_the_best_method(run_cli, caplog):
    write_files("parts", {"rising.py": CALLBACK_SOURCE})
    arguments = *ONE_EPOCH_ARGUMENTS, *CALLBACK_ARGUMENTS, "checkpoints.monitor=mape", "name=a"
    assert "The best epoch is epoch 0:" in run_cli(*arguments).out
    assert load_run_checkpoint("a", "best.ckpt")["epoch"] == 0
    best_path = list_job_directories("a")[0] / "best.ckpt"
    output = run_cli("export", f"checkpoint={best_path}", "--cfg", "job")
    assert "it holds the weights from before training" in output.err + caplog.text

    run_cli(*arguments, "batch_size=20")
    Path("parts/rising.py").unlink()
    assert "The best epoch is epoch 0 in 2 of 2 runs" in run_cli("report", "runs=outputs/a").out
    table = Path("outputs/a/tables/train.md").read_text()
    assert f"**{read_report_table('a', 'train').MAPE.min():.2f}**" in table


def test_a_sweeper_must_follow_a_declared_direction(run_cli):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    write_files("parts", {"rising.py": CALLBACK_SOURCE})
    sweeper = "-m", "hydra/sweeper=optuna", "hydra.sweeper.direction=maximize"
    arguments = *ONE_EPOCH_ARGUMENTS, *CALLBACK_ARGUMENTS, *sweeper, "optimized_metric=mape"
    assert "needs hydra.sweeper.direction=minimize" in run_cli(*arguments, expect_failure=True).err


def test_an_interval_stays_within_the_range_of_a_difference(run_cli):
    for activation, error_counts in {"relu": (0, 5), "ab_relu": (99, 25)}.items():
        for seed, error_count in enumerate(error_counts):
            write_training_job({"activation.name": activation}, seed=seed, error_count=error_count)
    assert "epoch 0" not in run_cli("report", "runs=outputs/a").out
    (row,) = read_report_table("a").to_dict("records")
    assert (row["difference low"], row["difference"], row["difference high"]) == (-100, 59.5, 100)


@pytest.mark.slow
def test_a_benchmark_named_like_a_formula_stays_text_in_every_csv_file(run_cli, tmp_path):
    write_pair_list("=1+1.csv", tmp_path / "faces")
    run_cli(*ONE_EPOCH_ARGUMENTS, "-m", "pairs==1+1.csv", "name=a")

    paths = list(Path("outputs/a").rglob("*.csv"))
    for path in paths:
        cells = pd.read_csv(path, header=None, dtype=str).stack().dropna()
        assert not cells.str.startswith("=").any(), path
    (logged_path,) = (path for path in paths if path.name == "metrics.csv")
    assert read_csv(logged_path)["=1+1/accuracy"].count() == 2
    assert Path("outputs/a/figures/benchmarks.pdf").exists()


def test_a_path_object_is_escaped_like_text(tmp_path):
    write_csv(tmp_path / "paths.csv", pd.DataFrame({"path": [Path("=A1.png")]}))
    assert (tmp_path / "paths.csv").read_text() == "path\n'=A1.png\n"
