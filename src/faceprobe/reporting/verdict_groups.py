"""Groups a report's verdicts, so that a remark that several of them share is stated once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from faceprobe.formatting import format_count
from faceprobe.reporting.verdicts import Verdict

_MAX_LEADING_VERDICTS = 8


class VerdictGroup(NamedTuple):
    """Verdicts of one `kind`: the first sentence of each (`findings`), and their `remarks`."""

    kind: str
    findings: list[str]
    remarks: list[str]


def split_verdicts(verdicts: Sequence[Verdict]) -> tuple[list[Verdict], list[Verdict]]:
    """Return the `verdicts` that a report leads with, at most 8, and all others."""
    leading = [verdict for verdict in verdicts if verdict.is_leading][:_MAX_LEADING_VERDICTS]
    return leading, [verdict for verdict in verdicts if verdict not in leading]


def group_verdicts(verdicts: Sequence[Verdict]) -> list[VerdictGroup]:
    """Return `verdicts` in groups of equal kind and remarks, ordered by their first member."""
    findings = defaultdict(list)
    for verdict in verdicts:
        finding, *remarks = verdict.sentences
        findings[verdict.kind, tuple(remarks)].append(finding)
    return [
        VerdictGroup(
            kind,
            items,
            [f"For these {len(items)}: {' '.join(remarks)}"]
            if items[1:] and remarks
            else list(remarks),
        )
        for (kind, remarks), items in findings.items()
    ]


def describe_verdict_count(verdicts: Sequence[Verdict]) -> str:
    """Return a phrase such as `16 more comparisons (2 clear)` for `verdicts` that do not lead."""
    clear_count = sum(verdict.kind != "unclear" for verdict in verdicts)
    return f"{format_count(len(verdicts), 'more comparison')} ({clear_count or 'none'} clear)"
