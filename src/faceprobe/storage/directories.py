"""The default directories for data sets, model weights and the cache."""

import os
from pathlib import Path

import platformdirs


def get_default_directory(kind: str) -> Path:
    """Return the default directory for `kind`, which is "data", "models" or "cache".

    The environment variable `FACEPROBE_<KIND>`, such as `FACEPROBE_DATA`, takes precedence over the
    operating system's per-user data or cache directory.
    """
    if override := os.environ.get(f"FACEPROBE_{kind.upper()}"):
        return Path(override).expanduser()
    if kind == "cache":
        return platformdirs.user_cache_path("faceprobe")
    return platformdirs.user_data_path("faceprobe") / kind
