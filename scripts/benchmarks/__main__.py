"""Runs the parts that the command line names, or all of them, and prints Markdown tables."""

import os
import sys
from importlib import import_module

from benchmarks.harness import print_header
from faceprobe.runs.fingerprint import collect_provenance

# These parts print rows of one common table.
COMPARISON_PARTS = (
    "training",
    "overhead",
    "feeding",
    "packed",
    "partial_fc",
    "extraction",
    "search",
    "identification",
    "templates",
    "memory",
    "study",
    "classification",
    "indexing",
    "phone_photos",
    "gpu",
)
# Each of these prints a separate table.
TABLE_PARTS = ("commands", "api", "photo_api", "copies", "strangers", "coverage", "sequential")
PARTS = COMPARISON_PARTS + TABLE_PARTS

if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    selected_parts = set(sys.argv[1:] or PARTS)
    if unknown_parts := sorted(selected_parts.difference(PARTS)):
        sys.exit(f"Unknown part '{unknown_parts[0]}'. Choose from: {', '.join(PARTS)}.")
    provenance = collect_provenance(None)
    print(f"{provenance['hardware']}; torch {provenance['versions']['torch']}")
    if not selected_parts.isdisjoint(COMPARISON_PARTS):
        print_header("Work", "faceprobe", "Alternative", "Ratio")
    for part in PARTS:
        if part in selected_parts:
            import_module(f"benchmarks.{part}").main()
