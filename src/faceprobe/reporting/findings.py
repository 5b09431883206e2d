"""Collects what a report leads with: the verdicts, and the tables and figures behind them."""

from collections.abc import Sequence
from typing import NamedTuple

from faceprobe.reporting.charts import BaseChart
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.comparisons import compute_comparisons
from faceprobe.reporting.finished_jobs import FinishedJob
from faceprobe.reporting.forest_plot import build_forest_plots
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.studies import Study
from faceprobe.reporting.summaries import build_comparison_table
from faceprobe.reporting.tables import Table
from faceprobe.reporting.tuned_comparison import TunedComparison, decide_comparisons
from faceprobe.reporting.tuned_verdicts import build_decision_table, build_tuned_verdict
from faceprobe.reporting.tuning_summary import (
    build_tuning_chart,
    build_winner_table,
    describe_procedure,
)
from faceprobe.reporting.verdicts import Verdict, build_verdict, list_general_advice


class Findings(NamedTuple):
    """The conclusions of a report.

    Attributes:
        verdicts: One for each comparison, the clear ones first.
        comparison_table: The same comparisons as a table.
        charts: The figures that follow the verdicts.
        tables: The score tables that the console shows in place of the usual ones, if any.
        procedure: A paragraph on how the methods were tuned and compared, or "".
        advice: Sentences that apply to all verdicts.
    """

    verdicts: list[Verdict]
    comparison_table: Table
    charts: list[BaseChart]
    tables: list[Table]
    procedure: str = ""
    advice: Sequence[str] = ()


def build_findings(studies: list[Study], config: ComparisonConfig) -> Findings:
    """Return the conclusions on `studies`, for the comparisons that `config` selects."""
    comparisons, names = compute_comparisons(studies, config), config.display_names
    significant_first = sorted(comparisons, key=lambda comparison: not comparison.is_significant)
    leading = [comparison for comparison in comparisons if comparison.is_leading]
    return Findings(
        [build_verdict(comparison, names) for comparison in significant_first],
        build_comparison_table(comparisons, names),
        [*build_forest_plots(leading, names)],
        [],
        advice=list_general_advice(comparisons),
    )


def build_tuned_findings(
    record: TunedComparison, jobs: list[FinishedJob], names: DisplayNames
) -> Findings:
    """Return the conclusions of a `faceprobe compare` run.

    Args:
        record: The run's `comparison.json`.
        jobs: Its confirmation jobs.
        names: The display names of its methods and data set.
    """
    decisions = decide_comparisons(record, jobs)
    verdicts = [build_tuned_verdict(record, decision, names) for decision in decisions]
    return Findings(
        sorted(verdicts, key=lambda verdict: verdict.kind == "unclear"),
        build_decision_table(record, decisions, names),
        [build_tuning_chart(record, names)],
        [build_winner_table(record, names)],
        describe_procedure(record, names),
    )
