"""Helpers for a job's `job.json` file: flatten its config, and describe its environment."""

import os
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from faceprobe.resources import count_usable_cores

_PROVENANCE_LIBRARIES = (
    "faceprobe",
    "torch",
    "pytorch-lightning",
    "numpy",
    "opencv-python-headless",
    "pillow",
)


def flatten_config(config: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Convert the nested `config` to one dict with dotted keys, each starting with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def collect_provenance(accelerator: str | None) -> dict[str, Any]:
    """Return the current time, hardware, operating system and library versions, for `job.json`.

    These values are informational: they do not affect whether a job's saved results are reused.

    Args:
        accelerator: The GPU's name, or None for a job on the CPU.
    """
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cpu_name = next(names, platform.machine())
    processor = f"{cpu_name}, {count_usable_cores()} of {os.cpu_count()} cores"
    library_versions = {name: version(name) for name in _PROVENANCE_LIBRARIES}
    return {
        "started": datetime.now(UTC).isoformat(),
        "hardware": f"{accelerator}; {processor}" if accelerator else processor,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version()} | library_versions,
    }
