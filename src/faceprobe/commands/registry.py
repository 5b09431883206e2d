"""Lists and imports the `faceprobe` commands. Listing imports no command, so `--help` is fast.

A command is two files: `conf/NAME.yaml`, whose first line is a comment that summarizes it, and
`commands/NAME.py`, whose function `NAME` takes a `cfg` annotated with its pydantic settings model.
"""

import gc
from collections.abc import Callable
from importlib import import_module
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple, get_type_hints

if TYPE_CHECKING:
    from faceprobe.commands.result import Result
    from faceprobe.config.run_schema import RunConfig


class Command(NamedTuple):
    """The function that implements a command, and the pydantic model of its settings."""

    function: Callable[..., Result]
    schema: type[RunConfig]


def list_commands() -> dict[str, str]:
    """Return the summary of each command, by name in alphabetical order."""
    paths = {path.name: path for path in files("faceprobe.conf").iterdir()}
    return {
        name.removesuffix(".yaml"): paths[name].read_text("utf-8").partition("\n")[0].lstrip("# ")
        for name in sorted(paths)
        if name.endswith(".yaml")
    }


def import_command(name: str) -> Command:
    """Import `faceprobe.commands.NAME`, and return the command's function and settings model.

    Garbage collection is disabled during the import, because libraries such as torch create many
    long-lived objects that it would scan needlessly.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        function = getattr(import_module(f"faceprobe.commands.{name}"), name)
    finally:
        if was_enabled:
            gc.enable()
    return Command(function, get_type_hints(function)["cfg"])
