"""Builds the main table's columns of parameters, FLOPs and latency, from what the jobs recorded."""

from collections import Counter
from math import ceil, log10
from statistics import median
from typing import Any, NamedTuple

from faceprobe.reporting.compared_methods import ComparedMethod
from faceprobe.reporting.tables import Score

COST_KEY = "cost"  # In a job's facts: the fields of a `ModelCost`, by descriptor.


class CostColumn(NamedTuple):
    """One measure of a model's cost.

    Attributes:
        field: The name of the measure in a job's recorded cost.
        heading: The column's heading.
        unit: The recorded value that the column shows as 1.
        note: The sentence that the caption adds, in which `{hardware}` is replaced.
        depends_on_hardware: Whether only measurements on the same hardware can be compared.
    """

    field: str
    heading: str
    unit: float
    note: str = ""
    depends_on_hardware: bool = False

    def build_cells(self, methods: list[ComparedMethod]) -> list[Score | None]:
        """Return each method's median over its jobs, or None if none of them has a measurement."""
        hardware = find_common_hardware(methods)
        medians = []
        for method in methods:
            values = [
                cost[self.field] / self.unit
                for cost in _list_costs(method)
                if cost[self.field] is not None
                and (cost["hardware"] == hardware or not self.depends_on_hardware)
            ]
            medians.append(median(values) if values else None)
        # The smallest value keeps two significant digits.
        decimal_count = max(1, ceil(1 - log10(min(filter(None, medians), default=1))))
        return [
            None if value is None else Score(value, decimal_count=decimal_count)
            for value in medians
        ]


COST_COLUMNS = {
    "parameters": CostColumn("parameter_count", "Params (M)", 1e6),
    "flops": CostColumn(
        "flop_count", "GFLOPs", 1e9, "FLOPs are for one image, and count a multiply-add as two."
    ),
    "latency": CostColumn(
        "latency_ms", "Latency (ms)", 1, "Latency is for one image in float32 on {hardware}.", True
    ),
}


def find_common_hardware(methods: list[ComparedMethod]) -> str | None:
    """Return the hardware on which the most `methods` were timed, or None if none was."""
    counts = Counter(
        hardware
        for method in methods
        for hardware in dict.fromkeys(cost["hardware"] for cost in _list_costs(method))
    )
    return max(counts, key=counts.__getitem__, default=None)


def _list_costs(method: ComparedMethod) -> list[dict[str, Any]]:
    return [
        cost
        for variant in method.variants.values()
        for job in variant.jobs
        if (cost := job.record.facts.get(COST_KEY, {}).get(variant.resolved_settings["method"]))
    ]
