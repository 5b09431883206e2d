"""Applies `same_as` to jobs: edited code is recorded under the hash that a run's jobs already have.

Finished jobs then stay finished, and new jobs belong to the same method. A `same_as` line covers
the code that first ran with it, so a later edit is new code again.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

from faceprobe.errors import CorruptFileError
from faceprobe.runs.jobs import RECORD_FILENAME, read_record
from faceprobe.storage.atomic import write_text

# Takes a component's config group and name, and returns the hashes in its `same_as`.
type SameAsReader = Callable[[str, str], Sequence[str]]

_ALIASES_DIRECTORY_NAME = ".same_as"
_resolver = ContextVar[Callable[[str, str, str], str] | None]("code_alias_resolver", default=None)
log = logging.getLogger(__name__)


@contextmanager
def use_code_aliases(run_directory: Path, read_same_as: SameAsReader) -> Iterator[None]:
    """Make `resolve_code_alias` follow the jobs in `run_directory`, within the `with` block."""
    token = _resolver.set(cache(partial(_find_alias, run_directory, read_same_as)))
    try:
        yield
    finally:
        _resolver.reset(token)


def resolve_code_alias(kind: str, name: str, version: str) -> str:
    """Return the code hash to record: an equivalent one of the current run, or else `version`.

    Args:
        kind: The component's config group, such as `activation`.
        name: The component's name in that group.
        version: The hash of its current source code.
    """
    resolver = _resolver.get()
    return resolver(kind, name, version) if resolver else version


def _find_alias(
    run_directory: Path, read_same_as: SameAsReader, kind: str, name: str, version: str
) -> str:
    same_as = read_same_as(kind, name)
    recorded = set(_iter_recorded_versions(run_directory, kind)) if same_as else set()
    if not (alias := next((item for item in same_as if item in recorded), None)):
        return version
    path = run_directory / _ALIASES_DIRECTORY_NAME / f"{kind}-{alias}"
    covered_version = path.read_text() if path.exists() else version
    if covered_version not in (version, *same_as):
        log.warning(
            "The %s %s was edited again since same_as listed %s, so it counts as new code. If it "
            "still computes the same, add '%s' to same_as.",
            *(kind, name, alias, covered_version),
        )
        return version
    write_text(path, version)
    return alias


def _iter_recorded_versions(run_directory: Path, kind: str) -> Iterator[str]:
    for path in run_directory.glob(f"*/{RECORD_FILENAME}"):
        with suppress(CorruptFileError):
            if (record := read_record(path.parent)) and f"{kind}.code" in record.settings:
                yield record.settings[f"{kind}.code"]
