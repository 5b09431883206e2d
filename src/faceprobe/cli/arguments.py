"""Parses the arguments of a `faceprobe` command: Hydra's flags and `key=value` overrides."""

from argparse import Namespace
from pathlib import Path

from faceprobe.config.composition import Invocation
from faceprobe.config.run_schema import RunConfig
from faceprobe.errors import UserError, require
from faceprobe.hydra_internals import build_hydra_parser
from faceprobe.models.components import open_catalog
from faceprobe.runs.user_code import make_importable


def parse_arguments(
    command: str, schema: type[RunConfig], arguments: list[str]
) -> tuple[Invocation, Namespace]:
    """Parse the command-line `arguments` of a faceprobe command.

    It also makes the Python modules in the config directories and the working directory importable.

    Args:
        command: The command's name, such as `train`.
        schema: The class that declares and validates the command's settings.
        arguments: The command-line arguments that follow the command's name.

    Returns:
        An `Invocation` that holds the command and its config overrides, and a namespace with the
        values of Hydra's flags, such as `--cfg` and `--multirun`.
    """
    parser = build_hydra_parser()
    parser.prog = f"faceprobe {command}"
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise UserError(
            f"There is no option {unknown[0]}. Write settings as key=value without dashes, such as "
            f"seed=1. `faceprobe {command} --help` lists them."
        )
    require(
        not flags.experimental_rerun,
        "--experimental-rerun is not supported. To resume a run, repeat its original command and "
        "add name=NAME, where NAME is the name of the run's output directory.",
    )
    catalog = open_catalog([path for path in (flags.config_path, flags.config_dir) if path])
    # Modules in the working directory are importable, as they would be from a script there.
    make_importable([*catalog.config_dirs, Path.cwd()])
    config_name = flags.config_name and flags.config_name.removesuffix(".yaml")
    invocation = Invocation.from_overrides(
        command, schema, flags.overrides, catalog, flags.multirun, config_name
    )
    return invocation, flags
