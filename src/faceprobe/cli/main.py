"""The entry point of the `faceprobe` command line.

It imports no large library at module level, so that `faceprobe --help` returns quickly.
"""

import gc
import io
import signal
import sys

from faceprobe.commands.registry import import_command, list_commands

COMMANDS = list_commands()

_COMMAND_LISTING = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
HELP_TEXT = f"""usage: faceprobe COMMAND [-m] [key=value ...]

{_COMMAND_LISTING}

  faceprobe train experiment=smoke                     a first run: seconds, no download
  faceprobe train -m activation=relu,ab_relu seed=0,1  -m sweeps over the listed values
  faceprobe COMMAND --help                             a command's choices and defaults"""


def main() -> None:
    """Run the faceprobe command that `sys.argv` names, and exit with that command's exit code."""
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help", "help"):
        print(HELP_TEXT)
    elif command == "--version":
        from importlib.metadata import version

        print(f"faceprobe {version('faceprobe')}")
    elif command not in COMMANDS:
        sys.exit(f"error: Unknown command '{command}'. Choose from: {', '.join(COMMANDS)}.")
    else:
        from faceprobe.cli.process import prepare_process, restart_with_tuned_allocator

        restart_with_tuned_allocator()
        if isinstance(sys.stdout, io.TextIOWrapper):  # File names must print in any locale.
            sys.stdout.reconfigure(errors="backslashreplace")
        prepare_process()  # It must precede the imports that read the environment.
        sys.exit(run_command(command, arguments))


def run_command(command: str, arguments: list[str]) -> int:
    """Run `command` with its command-line `arguments`, print the result and return an exit code.

    The exit code is 0 on success, 1 on failure, and 130 after Ctrl-C or SIGTERM.
    """
    gc.disable()  # Imports create millions of objects and no garbage.
    from faceprobe.cli.arguments import parse_arguments
    from faceprobe.cli.help import handle_info_flags
    from faceprobe.cli.output import print_error, print_result
    from faceprobe.cli.sweep_progress import ProgressPrinter
    from faceprobe.commands.launcher import format_failures, launch_jobs

    schema = import_command(command).schema
    gc.freeze()
    gc.enable()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Handle it like Ctrl-C.
    printer = ProgressPrinter()
    try:
        invocation, flags = parse_arguments(command, schema, arguments)
        if handle_info_flags(invocation, flags):
            return 0
        result = launch_jobs(invocation, printer)
    except KeyboardInterrupt:
        message = "\nStopped."
        if printer.run_dir:
            message += f" To resume, repeat the command with name={printer.run_dir.name}"
        print(message, file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        print_error(error)
        return 1
    print_result(result)
    if result.failures:
        print(format_failures(result), file=sys.stderr)
    # A hyperparameter search succeeds if it has a best trial, even if other trials failed.
    return int(bool(result.failures) and not result.best)
