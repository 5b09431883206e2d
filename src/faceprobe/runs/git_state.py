"""Reads the git commit that a job's code and YAML files come from."""

import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

_TIMEOUT_SECONDS = 10
# These options keep git from writing its index, and from running a repository's monitor hook.
_GIT_COMMAND = ("git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=false")


def read_git_state(directory: Path, used_files: Sequence[Path] = ()) -> dict[str, Any] | None:
    """Return the `commit` of the repository that contains `directory`, and whether it `is_dirty`.

    It is dirty if a tracked file differs from the commit, or if it does not track one of those
    `used_files` that it contains. The result is None without git, a repository or a commit.
    """
    try:
        root, commit = _run_git(directory, "rev-parse", "--show-toplevel", "HEAD").splitlines()
        changes = _run_git(directory, "status", "--porcelain", "--untracked-files=no")
        paths = [str(path) for path in map(Path.resolve, used_files) if path.is_relative_to(root)]
        untracked = paths and _run_git(directory, "ls-files", "--others", "--", *paths)
    except OSError, subprocess.SubprocessError:
        return None
    return {"commit": commit, "is_dirty": bool(changes or untracked)}


@cache
def read_faceprobe_git_state() -> dict[str, Any] | None:
    """Return `read_git_state` for faceprobe itself, or None unless it runs from a clone."""
    package_directory = Path(__file__).parents[1]
    is_clone = (package_directory.parents[1] / ".git").exists()
    return read_git_state(package_directory) if is_clone else None


def _run_git(directory: Path, *arguments: str) -> str:
    return subprocess.run(
        [*_GIT_COMMAND, "-C", str(directory), *arguments],
        capture_output=True,
        check=True,
        text=True,
        errors="surrogateescape",
        timeout=_TIMEOUT_SECONDS,
    ).stdout
