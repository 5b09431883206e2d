"""Handles `--help`, `--cfg`, `--info` and other flags that print text instead of running a job."""

from argparse import Namespace
from textwrap import fill

from omegaconf import OmegaConf

from faceprobe.commands.jobs import to_yaml
from faceprobe.commands.launcher import resolve_base_config
from faceprobe.commands.registry import list_commands
from faceprobe.config.composition import Invocation, compose_base_config, open_hydra
from faceprobe.config.resolve import strip_hydra_node
from faceprobe.errors import UserError, require
from faceprobe.hydra_internals import build_hydra_parser


def handle_info_flags(invocation: Invocation, flags: Namespace) -> bool:
    """Print the help or configuration that a flag such as `--help`, `--cfg` or `--info` requests.

    Returns:
        True if `flags` has such a flag, in which case the caller must not run the command. False if
        it has none and nothing was printed.
    """
    if flags.help:
        print(_format_command_help(invocation))
        print(_format_help_config(invocation), end="")
    elif flags.cfg == "job":
        print(_format_resolved_config(invocation, flags.package), end="")
    elif flags.cfg or flags.info or flags.hydra_help or flags.shell_completion:
        _print_hydra_info(invocation, flags)
    else:
        require(
            not flags.resolve,
            "--resolve requires --cfg. Add `--cfg job` to print the resolved configuration, or "
            "remove --resolve to run the command.",
        )
        return False
    return True


def _format_resolved_config(invocation: Invocation, package: str | None = None) -> str:
    config = resolve_base_config(invocation).to_dict()
    for key in package.split(".") if package and package != "_global_" else ():
        require(
            isinstance(config, dict) and key in config,
            f"--package={package} is not a key of the configuration. Run `--cfg job` without "
            "--package to list the keys.",
        )
        config = config[key]
    return to_yaml(config)


def _format_help_config(invocation: Invocation) -> str:
    try:
        return _format_resolved_config(invocation)
    except UserError:  # A required path may still be unset, for example.
        with open_hydra(invocation) as hydra:
            cfg = compose_base_config(invocation, hydra)
        return OmegaConf.to_yaml(strip_hydra_node(cfg))


def _print_hydra_info(invocation: Invocation, flags: Namespace) -> None:
    name, overrides = invocation.config_name, invocation.overrides
    with open_hydra(invocation) as hydra:
        if flags.cfg:
            hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            hydra.show_info(flags.info, name, overrides)
        elif flags.hydra_help:
            hydra.hydra_help(name, build_hydra_parser(), flags)
        else:
            hydra.shell_completion(name, flags.overrides)


def _list_choices(invocation: Invocation) -> dict[str, list[str]]:
    """Return the config options to show in a command's `--help`, keyed by setting name.

    A setting that selects YAML files from a Hydra config group, such as `backbone` or `pipelines`,
    maps to the names of those files. Experiment configs for other commands are omitted.
    """
    command, catalog = invocation.command, invocation.catalog
    groups = {group: group for group in catalog.list_groups(command)}
    groups |= invocation.schema.list_groups
    choices = {setting: list(catalog.list_files(group)) for setting, group in groups.items()}
    choices["experiment"] = [
        name
        for name in choices.get("experiment", ())
        if catalog.read_config("experiment", name).get("command", command) == command
    ]
    return choices


def _format_command_help(invocation: Invocation) -> str:
    command = invocation.command
    listing = [
        fill(f"  {group:<13}{', '.join(names)}", 100, subsequent_indent=" " * 15)
        for group, names in _list_choices(invocation).items()
        if names
    ]
    return "\n".join(
        [
            f"usage: faceprobe {command} [-m] [--config-dir DIR] [key=value ...]\n",
            f"{list_commands()[command]}.\n",
            "Choices, as group=name:\n",
            *listing,
            "\nSettings, as key=value or group.key=value; docs/commands.md explains them:\n",
        ]
    )
