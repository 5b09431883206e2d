"""The files that a report writes."""

from pathlib import Path

import pytest

from faceprobe.runs.results import read_csv
from tests.helpers import make_image_directory
from tests.reporting.helpers import SPECIAL_CHARACTER_NAMES, read_report_table, write_training_job


@pytest.mark.charts
def test_tables_show_mean_and_standard_deviation_with_the_best_in_bold(run_cli):
    for activation, error_counts in {"ab_relu": (10, 20), "relu": (15, 26)}.items():
        for seed, error_count in enumerate(error_counts):
            write_training_job({"activation.name": activation}, seed=seed, error_count=error_count)
    run_cli("report", "runs=outputs/a", "display_names.ab_relu=Fixed \N{GREEK SMALL LETTER ALPHA}")
    latex = Path("outputs/a/tables/train.tex").read_text()
    assert r"Fixed $\alpha$ & {\boldmath$15.00 \pm 7.07$}" in latex
    assert r"ReLU & $20.50 \pm 7.78$" in latex
    assert latex.count("generated faces") == latex.count("batch size 4") == 1
    assert read_report_table("a", "train").method.tolist() == ["ab_relu", "relu"]
    filenames = {path.name for path in Path("outputs/a/figures").iterdir()}
    assert {"forest.pdf", "active_by_site.png", "training_error.png"} <= filenames


def test_display_names_are_stored_and_unused_ones_are_reported(run_cli):
    for learning_rate in (0.001, 0.002):
        write_training_job({"optimizer.lr": learning_rate})
    command = "report", "runs=outputs/a"
    run_cli(*command, "display_names.synthetic=Drawn (v1), 50%")
    assert r"Drawn (v1), 50\%" in Path("outputs/a/tables/train.tex").read_text()

    output = run_cli(*command, "display_names.sofmax=Plain", "display_names.vgg_mini=Narrow").out
    assert "Drawn (v1), 50%" in output
    assert set(read_report_table("a").dataset) == {"synthetic"}
    assert output.count("matches no data set") == 1
    assert "Did you mean softmax?" in output


@pytest.mark.charts
def test_names_are_escaped_in_every_output(run_cli, tmp_path):
    make_image_directory(tmp_path / "faces", SPECIAL_CHARACTER_NAMES)
    dataset = "dataset=folder", "dataset.root=faces", "dataset.name=<b>=$_&", "crop=none"
    model = "backbone=vgg_mini", "descriptors=[35R,pixels]"
    run_cli("retrieve", "-m", *dataset, *model, "logger=csv", "name=<i>")
    directory = Path("outputs/<i>")
    html = (directory / "report.html").read_text()
    assert "&lt;script&gt;" in html
    assert not any(tag in html for tag in ("<script", "<b>", "<i>"))
    identities = read_csv(directory / "tables/hardest_people.csv").person
    assert set(identities) == set(SPECIAL_CHARACTER_NAMES)
    for path in directory.rglob("*.csv"):
        assert ",=1+1" not in path.read_text()
    assert r"\<script\>" in (directory / "tables/hardest_people.md").read_text()
    assert r"a\_b\&c" in (directory / "tables/hardest_people.tex").read_text()
