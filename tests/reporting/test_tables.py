"""The LaTeX output of a table."""

import shutil
import subprocess

import pytest

from faceprobe.reporting.statistics import Estimate
from faceprobe.reporting.tables import Score, Table
from tests.reporting.helpers import SPECIAL_CHARACTER_NAMES


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_and_fits_the_line_with_graphicx(tmp_path, packages):
    names = ["[1]", r"\input{x}", "wide " * 30, "\N{GREEK SMALL LETTER ALPHA}"]
    rows = [
        {"name_": name, "score %": Estimate(-1, -2, 0), "p": 1e-9, "best": Score(1, 2, True)}
        for name in SPECIAL_CHARACTER_NAMES + names
    ]
    Table("scores", "a caption\nof 100%", rows).save(tmp_path)
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}"
    body = r"\begin{document}A sentence.\input{scores}\end{document}"
    (tmp_path / "main.tex").write_text(preamble + body)
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "main"], cwd=tmp_path, text=True)
    assert ("Overfull" in log) == (packages == "booktabs")
