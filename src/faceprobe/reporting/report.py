"""Writes the report of a directory of jobs: a self-contained HTML page, tables and figures."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from faceprobe.errors import require
from faceprobe.evaluation.result_specs import BUILT_IN_RESULT_SPECS, TEMPLATE_VERIFICATION
from faceprobe.reporting.best_epochs import describe_initial_best_checkpoints
from faceprobe.reporting.compared_methods import group_methods
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.figures import CHART_NAMES, build_study_charts
from faceprobe.reporting.findings import build_findings, build_tuned_findings
from faceprobe.reporting.finished_jobs import FinishedJob
from faceprobe.reporting.identity_tables import (
    build_confused_identities_table,
    build_hardest_identities_table,
)
from faceprobe.reporting.main_table import MAIN_TABLE_NAME, build_main_table
from faceprobe.reporting.notes import (
    describe_uncompared_methods,
    describe_uncompared_runs,
    describe_unused_display_names,
)
from faceprobe.reporting.published import build_published_table
from faceprobe.reporting.report_jobs import read_report_jobs
from faceprobe.reporting.run_labels import label_jobs_by_run
from faceprobe.reporting.shared_settings import build_shared_settings_table
from faceprobe.reporting.stored_settings import apply_stored_settings
from faceprobe.reporting.studies import group_studies
from faceprobe.reporting.subgroup_tables import SUBGROUP_TABLE_NAMES, build_subgroup_tables
from faceprobe.reporting.summaries import build_score_tables
from faceprobe.reporting.tables import Table
from faceprobe.reporting.tuned_comparison import read_tuned_comparison
from faceprobe.reporting.verdict_groups import (
    describe_verdict_count,
    group_verdicts,
    split_verdicts,
)
from faceprobe.reporting.verdicts import Verdict
from faceprobe.storage.atomic import write_text

REPORT_FILENAME, _PROCEDURE_FILENAME = "report.html", "procedure.txt"
REPORT_OUTPUT_NAMES = (REPORT_FILENAME, _PROCEDURE_FILENAME, "tables", "figures")
_JOB_FIGURE_NAMES = ("matches", "roc", "activations", "signals")
_GENERATED_FILE_STEMS = (
    *(*BUILT_IN_RESULT_SPECS, r"evaluate_\w+", *CHART_NAMES, r"forest(_\d+)?"),
    *(TEMPLATE_VERIFICATION.name, MAIN_TABLE_NAME, SUBGROUP_TABLE_NAMES),
    *("comparisons", "published", "hardest_people", "confused_people", "settings"),
    *("compare", "tuning"),
)
_GENERATED_FILE_PATTERN = re.compile(rf"({'|'.join(_GENERATED_FILE_STEMS)})\.(csv|md|tex|png|pdf)")
_MAX_JOB_FIGURES = 8


@dataclass(frozen=True)
class Report:
    """The contents of a report that `write_report` has saved, and the paths of its files.

    Attributes:
        html_path: The path of `report.html`.
        main_table: The methods by the benchmarks, or None if there is only one score to show.
        score_tables: The mean scores of the methods, in one table per command or evaluation
            protocol.
        verdicts: The conclusion of each comparison of two methods, with the statistically
            significant ones first.
        notes: Advice on all verdicts, and warnings about report settings that match nothing and
            about jobs that are corrupt or cannot be compared.
        curve_paths: The PNG files of the line charts.
        results: The concatenated `results.csv` of all finished jobs.
    """

    html_path: Path
    main_table: Table | None
    score_tables: list[Table]
    verdicts: list[Verdict]
    notes: list[str]
    curve_paths: list[Path]
    results: pd.DataFrame

    def build_summary(self) -> list[Table | str]:
        """Return the console summary: score tables, conclusions, warnings and output paths."""
        leading, others = split_verdicts(self.verdicts)
        lines = [
            "\n  ".join(["\n".join(group.findings), *group.remarks])
            for group in group_verdicts(leading)
        ]
        if others:
            lines.append(f"The report has {describe_verdict_count(others)}.")
        lines += self.notes + [f"Curves: {path}" for path in self.curve_paths[:1]]
        summary: list[Table | str] = [*self.score_tables, "", *lines]
        if self.main_table:
            latex_path = self.html_path.with_name("tables") / f"{self.main_table.name}.tex"
            summary += [self.main_table, "", f"Main table: {latex_path}"]
        return [*summary, f"Report: {self.html_path}"]


def write_report(
    root: Path, config: ComparisonConfig, *, sources: Sequence[Path] = (), strict: bool = True
) -> Report:
    """Write `report.html`, `tables/` and `figures/` for one or several directories of jobs.

    Args:
        root: The directory that the output is written into.
        config: The baseline, the metrics to compare, the main table's layout and display names.
            Those that an earlier report in `root` or `sources` was given are the defaults.
        sources: The directories that are searched recursively for jobs. Default: `root`.
        strict: If True, a baseline, metric, column or row in `config` that matches no job raises
            `UserError`. If False, the report uses the defaults, and includes a warning.
    """
    sources = sources or [root]
    # A sweep that is added to the directory of a comparison gets its usual report.
    if tuned := read_tuned_comparison(sources[0]) if strict and len(sources) == 1 else None:
        require(
            not (config.baseline or config.metric_names),
            f"{sources[0]} holds a comparison whose baseline and metric were fixed before it ran. "
            "Remove those settings, or repeat `faceprobe compare` with them.",
        )
        config = replace(config, cleared_keys={*config.cleared_keys, "baseline", "metric"})
    selection = read_report_jobs(sources, tuned)
    if len(sources) > 1:
        selection = label_jobs_by_run(selection)
    jobs = selection.finished
    studies = group_studies(jobs, selection.failed)

    methods = group_methods(studies)
    name_notes = describe_unused_display_names(studies, methods, config.display_names)
    config, notes = apply_stored_settings(config, [root, *sources], studies, methods, strict)
    display_names, main_table = config.display_names, build_main_table(methods, config)
    notes += name_notes
    notes += describe_uncompared_runs(studies, config)
    notes += describe_initial_best_checkpoints(studies)
    notes += selection.notes + ([] if tuned else describe_uncompared_methods(studies, config))

    findings = (
        build_tuned_findings(tuned, jobs, display_names)
        if tuned
        else build_findings(studies, config)
    )
    score_tables = build_score_tables(studies, config)
    score_tables += build_subgroup_tables(studies, display_names)
    detail_tables = [
        findings.comparison_table,
        build_published_table(studies, display_names),
        build_hardest_identities_table(studies, display_names),
        build_confused_identities_table(studies, display_names),
        build_shared_settings_table(studies),
    ]
    tables = [table for table in findings.tables + score_tables + detail_tables if table.rows]
    charts = [*findings.charts, *build_study_charts(studies, display_names)]
    saved_tables = [main_table, *tables] if main_table else tables
    chart_names = [chart.name for chart in charts]
    _remove_stale_files(root, [table.name for table in saved_tables] + chart_names)
    for table in saved_tables:
        table.save(root / "tables")
    for chart in charts:
        chart.save(root / "figures")

    figures = [(chart.caption, root / "figures" / f"{chart.name}.png") for chart in charts]
    leading_figures, curve_figures = (
        figures[: len(findings.charts)],
        figures[len(findings.charts) :],
    )
    report = Report(
        html_path=root / REPORT_FILENAME,
        main_table=None if tuned else main_table,
        score_tables=findings.tables or score_tables,
        verdicts=findings.verdicts,
        notes=[*findings.advice, *notes],
        curve_paths=[path for _, path in curve_figures],
        results=pd.concat([job.results for job in jobs] or [pd.DataFrame()], ignore_index=True),
    )
    if findings.procedure:
        write_text(root / _PROCEDURE_FILENAME, findings.procedure + "\n")
    leading_verdicts, other_verdicts = split_verdicts(report.verdicts)
    html = _load_template().render(
        title=root.resolve().name,
        report=report,
        leading_groups=group_verdicts(leading_verdicts),
        other_groups=group_verdicts(other_verdicts),
        other_count=describe_verdict_count(other_verdicts),
        tables=tables,
        procedure=findings.procedure,
        leading_figures=_encode_figures(leading_figures),
        figures=_encode_figures(curve_figures + _list_job_figures(jobs, chart_names)),
        failures=selection.failures,
        unfinished=[job.directory.name for job in selection.failed],
        provenance=_build_provenance_table(jobs),
    )
    write_text(report.html_path, html)
    return report


@cache
def _load_template() -> Template:
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("report.html.j2")


def _list_job_figures(jobs: list[FinishedJob], chart_names: list[str]) -> list[tuple[str, Path]]:
    """Return (caption, path) for up to 8 PNG figures, such as `roc.png`, that the `jobs` saved.

    The caption is the name of the job's directory. Those in `chart_names`, which the report draws
    for all methods together, are omitted.
    """
    names = [name for name in _JOB_FIGURE_NAMES if name not in chart_names]
    paths = (job.directory / f"{name}.png" for job in jobs for name in names)
    return [(path.parent.name, path) for path in paths if path.is_file()][:_MAX_JOB_FIGURES]


def _encode_figures(figures: list[tuple[str, Path]]) -> list[tuple[str, str]]:
    return [(caption, base64.b64encode(path.read_bytes()).decode()) for caption, path in figures]


def _remove_stale_files(root: Path, current_stems: list[str]) -> None:
    """Delete the files that earlier reports generated in `root/tables` and `root/figures`.

    A file is kept if its name without the extension is in `current_stems`, or is not the name of a
    built-in table or figure.
    """
    for path in [*root.glob("tables/*"), *root.glob("figures/*")]:
        if _GENERATED_FILE_PATTERN.fullmatch(path.name) and path.stem not in current_stems:
            path.unlink()


def _build_provenance_table(jobs: list[FinishedJob]) -> Table:
    rows = [
        {
            "job": job.directory.name,
            "images": job.record.facts["images"],
            "fingerprint": job.data_fingerprint[:10],
            "started": job.record.provenance["started"][:19],
            "hardware": job.record.provenance["hardware"],
            "faceprobe": job.record.provenance["versions"]["faceprobe"],
            "torch": job.record.provenance["versions"]["torch"],
        }
        for job in jobs
    ]
    caption = "Each job's directory holds its full configuration and provenance."
    return Table("provenance", caption, rows)
