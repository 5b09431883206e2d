"""The main table: its rows, its columns, its names and its files."""

import re
import shutil
import subprocess
from math import nan
from statistics import mean, stdev

import pytest

from faceprobe.runs.results import read_csv
from tests.helpers import REPOSITORY_ROOT, list_job_directories
from tests.reporting.helpers import (
    ONE_EPOCH_ARGUMENTS,
    SPECIAL_CHARACTER_NAMES,
    read_report_table,
    write_pair_list,
)
from tests.reporting.scoring_jobs import RUN_DIRECTORY, build_subgroup_rows, write_scoring_job

REPORT_ARGUMENTS = "report", "runs=outputs/a"
# For each seed: the accuracy on two folds of LFW, the accuracy on CFP-FP, and rank-1.
ARCFACE_SCORES = [([98, 99], 90, 60), ([96, 99], 93, 66), ([99, 100], 87, 63)]


@pytest.fixture
def paper(run_cli):
    """Write a published model and two trained methods, on three benchmarks with two crops."""

    def write_jobs(model, lfw, cfp, rank_1, cost, seed=None):
        lfw_scores = {"accuracy": lfw, "true_accepts_at_0.0001": nan, "equal_error_rate": 100 - cfp}
        subgroup_rows = build_subgroup_rows({"female": lfw[0] - 4, "male": lfw[0] - 2})
        write_scoring_job(model, "lfw", lfw_scores, seed=seed, rows=subgroup_rows, cost=cost)
        aligned = {"crop.method": "none"}
        write_scoring_job(model, "cfp_fp", {"accuracy": [cfp]}, seed=seed, settings=aligned)
        write_scoring_job(model, "tinyface", {"rank_1": rank_1, "rank_5": 80}, seed=seed)

    write_jobs("mobilefacenet", [99, 100], 87, 50, (1e6, 4.4e8, 9, "CPU A"))
    for seed, scores in enumerate(ARCFACE_SCORES):
        write_jobs("arcface", *scores, (2.4e7, 5.2e9, [50, 52, 90][seed], "CPU A"), seed)
        write_jobs("softmax", [90, 92], 80 + seed, 40, (2.4e7, 5.2e9, 3, "GPU B"), seed)


def read_main_table(extension):
    """Return the file's text, without the invisible padding that aligns the means in LaTeX."""
    text = (RUN_DIRECTORY / "tables" / f"main.{extension}").read_text()
    return re.sub(r"\\phantom\{(0|\$.*?\$)\}", "", text)


def test_the_seeds_of_a_method_form_one_row_over_all_benchmarks(run_cli, paper):
    output = run_cli(*REPORT_ARGUMENTS).out
    published, arcface, softmax = read_report_table("a", "main").to_dict("records")
    lfw = [mean(folds) for folds, _, _ in ARCFACE_SCORES]
    averages = [(mean(folds) + cfp + rank_1) / 3 for folds, cfp, rank_1 in ARCFACE_SCORES]
    assert (arcface["method"], arcface["name"]) == ("iresnet, arcface", "IResNet, ArcFace")
    for column, values in {"LFW: Accuracy": lfw, "Average": averages}.items():
        assert arcface[column] == pytest.approx(mean(values))
        assert arcface[f"{column} deviation"] == pytest.approx(stdev(values))
    assert (arcface["Params (M)"], arcface["GFLOPs"], arcface["Latency (ms)"]) == (24, 5.2, 52)
    assert (published["seeds"], softmax["seeds"]) == (1, 3)

    lines = read_main_table("tex").splitlines()
    # The variation over folds is not one over seeds, and a GPU's latency is not a CPU's.
    assert any(line.startswith(r"MobileFaceNet & {\boldmath$99.50$} & $87.00$") for line in lines)
    assert any(line.endswith(r"$24.0$ & $5.20$ & -- \\") for line in lines)
    for text in (output, read_main_table("tex"), (RUN_DIRECTORY / "report.html").read_text()):
        assert "over 3 seeds" in text
        assert "float32 on CPU A" in text


def test_the_user_selects_and_orders_columns_and_rows(run_cli, paper):
    columns = (
        "columns=tinyface/5,CFP-FP,average,lfw/sex=male,lfw/true_accepts_at_1e-4,"
        "lfw/sex/skewed_error_ratio,flops"
    )
    run_cli(*REPORT_ARGUMENTS, columns, "rows=Ours,mobilefacenet", "display_names.arcface=Ours")
    header, _, ours, published, _, caption = read_main_table("md").splitlines()
    assert header.strip("| ").split(" | ") == [
        *("method", "TinyFace: Rank-5", "CFP-FP: Accuracy", "Average"),
        *("LFW accuracy by sex: male", "LFW: TAR@FAR=1e-4"),
        *("LFW accuracy by sex: skewed error ratio", "GFLOPs"),
    ]
    assert ours.startswith("| Ours | 80.00 ± 0.00 | **90.00 ± 3.00** | **85.00 ± 1.50** |")
    assert published == "| MobileFaceNet | 80.00 | 87.00 | 83.50 | **97.00** | n/a | 1.67 | 0.44 |"
    assert "The average is over the first 2 scores." in caption
    assert "Samples in LFW: male 50." in caption


def test_a_method_without_a_score_has_no_average(run_cli, paper):
    write_scoring_job("edgeface", "lfw", {"accuracy": [100, 100]})
    run_cli(*REPORT_ARGUMENTS, "columns=lfw,cfp_fp,average")
    assert r"EdgeFace & {\boldmath$100.00$} & -- & -- \\" in read_main_table("tex")
    assert r"Method & LFW & CFP-FP & Average \\" in read_main_table("tex")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("columns=lfw,cfp_pf", "Did you mean cfp_fp?"),
        ("columns=lfw/rank_1", "After lfw/, write any of: accuracy"),
        ("columns=average,lfw", "needs at least two"),
        ("columns=lfw,lfw/equal_error_rate,average", "one unit and direction"),
        ("rows=cosface", "iresnet, arcface"),
    ],
)
def test_a_selector_that_matches_nothing_is_refused(run_cli, paper, setting, expected):
    assert expected in run_cli(*REPORT_ARGUMENTS, setting, expect_failure=True).err


def test_a_name_applies_to_the_one_method_that_its_terms_select(run_cli):
    for model in ("arcface+relu", "arcface+ab_relu", "softmax+relu"):
        for dataset in ("lfw", "cfp_fp"):
            write_scoring_job(model, dataset, {"accuracy": [90]}, seed=0)
    names = "arcface.ab_relu=Ours (full)", "softmax=Baseline", "relu=plain"
    output = run_cli(*REPORT_ARGUMENTS, *(f"display_names.{name}" for name in names)).out
    expected = ["ArcFace, plain", "Ours (full)", "Baseline"]
    assert read_report_table("a", "main").name.tolist() == expected
    assert "| LFW | Ours (full) |" in (RUN_DIRECTORY / "tables/verify.md").read_text()
    assert "matches no" not in output


@pytest.mark.parametrize("accuracy", [100, 99])
def test_perfect_scores_call_for_a_harder_data_set_instead_of_more_seeds(run_cli, accuracy):
    for model in ("softmax", "arcface"):
        for seed in (0, 1):
            write_scoring_job(model, "lfw", {"accuracy": [100, accuracy, 100]}, seed=seed)
    output = run_cli(*REPORT_ARGUMENTS).out
    assert ("use a harder data set" in output) == (accuracy == 100)
    assert ("Add seeds" in output) == (accuracy != 100)


def test_scores_under_different_settings_are_in_different_rows(run_cli):
    for model, gallery_size in {"mobilefacenet": 1, "edgeface": 5}.items():
        write_scoring_job(model, "lfw", {"accuracy": [99]})
        write_scoring_job(model, "lfw", {"rank_1": 90}, settings={"split.gallery": gallery_size})
    run_cli(*REPORT_ARGUMENTS)
    table = read_report_table("a", "main").dropna(subset="LFW: Rank-1")
    assert table.method.tolist() == ["mobilefacenet, split.gallery=1", "edgeface, split.gallery=5"]


def test_jobs_of_an_earlier_format_stay_out_of_the_table(run_cli):
    shutil.copytree(REPOSITORY_ROOT / "tests/stored", RUN_DIRECTORY)
    run_cli(*REPORT_ARGUMENTS)
    assert "0.1.0" not in read_main_table("csv")
    assert "pca_nn" in read_report_table("a", "main").method.tolist()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_any_names(run_cli, paper):
    keys = "arcface", "softmax", "lfw", "tinyface"
    names = zip(keys, SPECIAL_CHARACTER_NAMES, strict=True)
    run_cli(*REPORT_ARGUMENTS, *(f"display_names.{key}={name}" for key, name in names))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    body = r"\begin{table}\input{tables/main}\end{table}\input{tables/verify_subgroups}"
    (RUN_DIRECTORY / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "paper"]
    assert "Overfull" not in subprocess.check_output(command, cwd=RUN_DIRECTORY, text=True)
    assert "<script>" not in (RUN_DIRECTORY / "report.html").read_text()
    assert ",=1+1" not in read_main_table("csv")


@pytest.mark.slow
def test_one_command_takes_a_sweep_and_a_named_backbone_to_the_table(run_cli, tmp_path):
    run_cli(*ONE_EPOCH_ARGUMENTS, "-m", "activation=ab_relu", "seed=0,1", "name=study")
    for name in ("first", "second"):
        write_pair_list(f"{name}.csv", tmp_path / name)
    arguments = "verify", "pairs=[first.csv,second.csv]", "crop=none", "logger=csv", "name=a"
    run_cli(*arguments, "-m", "checkpoint=vgg_mini,outputs/study", "display_names.ab_relu=Ours")

    untrained, trained = read_report_table("a", "main").to_dict("records")
    assert (untrained["name"], trained["name"], trained["seeds"]) == ("vgg_mini", "Ours", 2)
    results = [
        read_csv(directory / "results.csv").query("metric == 'accuracy'").value.mean()
        for directory in list_job_directories("a")
    ]
    assert untrained["Average"] + 2 * trained["Average"] == pytest.approx(sum(results) / 2)
    assert trained["GFLOPs"] == untrained["GFLOPs"] > 0
    assert run_cli(*arguments, "backbone=vgg_mini").out.count("Already finished") == 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["checkpoint=mobilfacenet"], "Did you mean mobilefacenet?"),
        (["checkpoint=vgg_mini", "backbone=iresnet"], "Remove the setting backbone"),
    ],
)
def test_a_named_model_that_is_misspelled_or_contradicted_is_refused(run_cli, settings, expected):
    assert expected in run_cli("verify", *settings, expect_failure=True).err
