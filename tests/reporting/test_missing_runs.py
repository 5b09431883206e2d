"""How verdicts and tables treat failed runs, unequal seeds and missing scores."""

from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

from faceprobe.runs.status import mark_sweep_unfinished
from tests.helpers import TRAIN_ARGUMENTS, write_files
from tests.reporting.helpers import read_report_table, write_training_job
from tests.reporting.scoring_jobs import write_scoring_job

CALLBACK_SOURCE = """
    from pytorch_lightning import Callback


    class Divergence(Callback):
        def on_train_epoch_start(self, trainer, module):
            if "RBF" in type(module.head).__name__ and module.training_config.seed == 1:
                next(module.backbone.parameters()).data.fill_(float("nan"))


    class LateNan(Callback):
        def on_validation_epoch_end(self, trainer, module):
            is_nan = "RBF" in type(module.head).__name__ and trainer.current_epoch == 1
            module.log("custom", float("nan") if is_nan else 10.0 - trainer.current_epoch)
"""


def write_head_jobs(head, error_counts):
    """Write a job for each seed. An error count of None is a failed job."""
    for seed, count in enumerate(error_counts):
        write_training_job(
            {"head.name": head}, seed=seed, error_count=count, is_finished=bool(count)
        )


def read_latex(table_name):
    return Path(f"outputs/a/tables/{table_name}.tex").read_text()


def build_sweep_arguments(callback_name):
    write_files(Path("parts"), {"unstable.py": CALLBACK_SOURCE})
    callback = f"callbacks.unstable._target_=unstable.{callback_name}"
    return *TRAIN_ARGUMENTS, "-m", "--config-dir=parts", callback, "head=softmax,rbf", "name=a"


@pytest.mark.parametrize("baseline", ["softmax", "rbf"])
def test_a_method_does_not_win_on_the_seeds_that_survived(run_cli, baseline):
    write_head_jobs("softmax", [60, 62, 61, 59, 60])
    write_head_jobs("rbf", [5, 6, None, None, None])
    output = run_cli("report", "runs=outputs/a", f"baseline={baseline}").out
    (finding,) = (line for line in output.splitlines() if line.startswith("On "))
    assert "no verdict" in finding
    for text in (finding, read_latex("train"), read_latex("comparisons")):
        assert "RBF head failed or was stopped in 3 of 5 runs" in text
        assert r"\boldmath" not in text
    assert read_report_table("a")["p (Holm)"].isna().all()
    assert "difference low" not in read_report_table("a")
    assert read_report_table("a", "train").failed.fillna(0).tolist() == [0, 3]
    assert not Path("outputs/a/figures/forest.png").exists()

    write_head_jobs("rbf", [5, 6, 5, 6, 5])
    output = run_cli("report", "runs=outputs/a", "baseline=softmax").out
    assert "RBF head lowers validation error by 55.00" in output
    assert "failed" not in output


def test_a_method_that_fails_can_still_lose(run_cli):
    write_head_jobs("softmax", [5, 6, 5, 6])
    write_head_jobs("rbf", [60, 62, 61, None])
    output = run_cli("report", "runs=outputs/a").out
    (finding,) = (line for line in output.splitlines() if line.startswith("On "))
    assert "RBF head raises validation error by 55.67" in finding
    assert "failed or was stopped in 1 of 4 runs" in finding


def test_a_method_without_a_finished_run_is_named(run_cli):
    write_head_jobs("softmax", [5, 6])
    write_head_jobs("rbf", [None, None])
    output = run_cli("report", "runs=outputs/a").out
    assert "RBF head failed or was stopped in 2 of 2 runs, so it is not compared." in output
    assert "RBF head failed" in read_latex("train")


@pytest.mark.slow
def test_a_diverged_job_counts_against_its_method(run_cli):
    result = run_cli(*build_sweep_arguments("Divergence"), "seed=0,1", expect_failure=True)
    assert "RBF head failed or was stopped in 1 of 2 runs" in result.out


def test_tables_and_verdicts_use_the_same_seeds(run_cli):
    write_head_jobs("softmax", [30, 32, 1, 1, 1])  # Its mean over all seeds is the lower one.
    write_head_jobs("rbf", [20, 22])
    run_cli("report", "runs=outputs/a")
    assert read_report_table("a", "train")["validation error"].tolist() == [31, 21]
    assert read_report_table("a").difference.tolist() == [-10]
    assert r"RBF head & {\boldmath$21.00" in read_latex("train")
    assert "Excluded: 3 runs" in read_latex("train")


def test_a_method_with_fewer_seeds_is_not_ranked_in_the_main_table(run_cli):
    accuracies = {"softmax": [99, 80, 80], "cosface": [99, 70, 70], "arcface": [98]}
    for (head, values), dataset in product(accuracies.items(), ("lfw", "cfp")):
        for seed, value in enumerate(values):
            write_scoring_job(head, dataset, {"accuracy": value}, seed=seed)
    run_cli("report", "runs=outputs/a")
    bold_rows = [line for line in read_latex("main").splitlines() if r"\boldmath" in line]
    assert [row.split()[0] for row in bold_rows] == ["softmax"]
    assert "fewer seeds" in read_latex("main")


@pytest.mark.slow
def test_a_metric_that_ends_as_nan_is_missing(run_cli):
    arguments = *build_sweep_arguments("LateNan"), "metric=[custom,map]"
    output = run_cli(*arguments).out
    assert "custom is not compared for RBF head (1 of 1 run)" in output
    assert read_report_table("a").metric.tolist() == ["mAP"]
    assert read_report_table("a", "train").custom.fillna(-1).tolist() == [9, -1]

    result = run_cli(*arguments, "optimized_metric=custom", expect_failure=True)
    assert "custom is NaN or was not logged at the last epoch" in result.out + result.err


def test_the_jobs_of_an_interrupted_comparison_get_no_ordinary_verdict(run_cli):
    for head, error_count in (("softmax", 60), ("rbf", 5)):
        for seed in range(2):
            write_training_job(
                {"head.name": head}, seed=seed, error_count=error_count + seed, is_tuned=True
            )
    with suppress(KeyboardInterrupt), mark_sweep_unfinished(Path("outputs/a"), "compare", "0"):
        raise KeyboardInterrupt
    output = run_cli("report", "runs=outputs").out
    assert "has not finished, so its jobs are excluded" in output
    assert "RBF" not in output


def test_methods_that_differ_in_several_settings_get_a_reason(run_cli):
    write_training_job({"head.name": "softmax"})
    write_training_job({"head.name": "rbf", "batch_size": 8})
    output = run_cli("report", "runs=outputs/a").out
    assert "the most similar method differs in batch_size, head. Set baseline" in output
