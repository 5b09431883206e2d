"""Finds the methods whose mean scores lack runs, and explains them in table captions."""

from collections.abc import Iterator

from faceprobe.formatting import format_count
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.studies import Study
from faceprobe.reporting.variants import Variant


def can_rank(study: Study, variant: Variant) -> bool:
    """Return whether a table may mark the mean of `variant` as the best in `study`.

    It may not if another method failed less often, or has paired runs that this one lacks.
    """
    return not any(
        other.failures.count < variant.failures.count
        or (other.runs & variant.runs and other.runs - variant.runs)
        for other in study.variants
    )


def describe_missing_runs(studies: list[Study], display_names: DisplayNames) -> Iterator[str]:
    """Yield the caption's sentences on the failed, unpaired and missing runs of `studies`."""
    has_unranked = False
    for study in studies:
        scope = f" on {display_names(study.dataset)}" if len(studies) > 1 else ""
        failures = {variant.label: variant.failures for variant in study.variants}
        for label, item in (failures | study.failed_methods).items():
            if item.count:
                yield f"{item.describe(display_names(label))}{scope}."
        has_unranked |= not all(can_rank(study, variant) for variant in study.variants)
    if count := sum(variant.unpaired_run_count for study in studies for variant in study.variants):
        yield f"Excluded: {format_count(count, 'run')} whose seed or split no other method has."
    if has_unranked:
        yield "A method with failed runs or with fewer seeds than another is never in bold."
