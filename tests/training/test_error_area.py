"""`val_error_area` against NumPy's trapezoidal rule on the logged error curve."""

import pytest

from faceprobe.runs.results import read_csv
from tests.helpers import (
    TRAIN_ARGUMENTS,
    compute_mean_heights,
    list_job_directories,
    read_epoch_metrics,
)

ARGUMENTS = *TRAIN_ARGUMENTS, "trainer.max_epochs=5", "name=a"


@pytest.mark.parametrize(
    ("override", "first_epochs"),
    [
        ("trainer.num_sanity_val_steps=-1", [0, 1]),
        ("trainer.num_sanity_val_steps=1", [1, 2]),
        ("trainer.check_val_every_n_epoch=2", [0, 2]),
        ("trainer.val_check_interval=0.5", [0, 0.5]),
    ],
)
def test_the_area_is_that_of_the_logged_curve(run_cli, override, first_epochs):
    run_cli(*ARGUMENTS, override)
    epochs = read_epoch_metrics("a")
    assert epochs.epoch[:2].tolist() == first_epochs
    assert epochs.val_error.nunique() > 1
    assert epochs.val_error_area.tolist() == pytest.approx(compute_mean_heights(epochs), abs=1e-4)
    outcomes = read_csv(list_job_directories("a")[0] / "outcomes.csv").query("epoch == 5")
    assert outcomes.val_error_area.mean() == pytest.approx(epochs.val_error_area.iloc[-1], abs=1e-3)


def test_an_extended_job_continues_its_area(run_cli):
    run_cli(*ARGUMENTS, "trainer.max_epochs=2")
    assert "Resuming" in "".join(run_cli(*ARGUMENTS))
    epochs = read_epoch_metrics("a")
    assert len(epochs) == 6
    assert epochs.val_error_area.tolist() == pytest.approx(compute_mean_heights(epochs), abs=1e-4)
