"""The name, display name, optimization direction and averaging rule of each retrieval metric.

They are separate from `metrics.py` so that the reporting package can import them without loading
the code that computes distances.
"""

from faceprobe.runs.metric_specs import MetricSpec

RETRIEVAL_METRIC_SPECS = (
    MetricSpec("arp_at_{number}", "maximize", "ARP@{number}", is_macro_averaged=True),
    MetricSpec("arr_at_{number}", "maximize", "ARR@{number}", is_macro_averaged=True),
    MetricSpec("f_score_at_{number}", "maximize", "F-score@{number}", is_macro_averaged=True),
    MetricSpec("anmrr_at_{number}", "minimize", "ANMRR@{number}"),
    MetricSpec("anmrr", "minimize", "ANMRR"),
    MetricSpec("map", "maximize", "mAP"),
    MetricSpec("map_at_r", "maximize", "MAP@R"),
)
