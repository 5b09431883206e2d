"""Exceptions that the command line prints without a traceback, and helpers for their messages."""

from collections.abc import Collection
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """An error that the user can fix, such as an invalid setting or input file.

    The command line prints its message, which states the cause and the fix, without a traceback.
    """


class CorruptFileError(UserError):
    """Raised when a file that faceprobe wrote, such as `results.csv`, is missing or was altered.

    The arguments are the file's `Path` and, optionally, a recovery hint to append to the message.
    """

    def __str__(self) -> str:
        path, *hint = self.args
        return f"{path} is {'damaged or edited' if path.exists() else 'missing'}.{''.join(hint)}"


class DivergenceError(UserError):
    """Raised when the loss or the embeddings become NaN or infinite during training."""


def require(condition: object, message: str) -> None:
    """Raise `UserError` with `message` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def require_choice(setting: str, value: object, choices: Collection[str]) -> None:
    """Raise `UserError`, listing the valid `choices`, if `value` is not one of them.

    Args:
        setting: The setting's name, for the message.
        value: Its actual value.
        choices: The valid values.
    """
    require(value in choices, f"Unknown {setting} '{value}'. Choose from: {', '.join(choices)}.")


def is_user_error(error: BaseException) -> bool:
    """Return whether `error` is a `UserError`, or an `OSError` with an operating system message.

    The user can fix these errors, so they are printed without a traceback.
    """
    return isinstance(error, UserError) or (isinstance(error, OSError) and bool(error.strerror))


def describe_error(error: BaseException) -> str:
    """Format `error` as a short message to show to the user.

    A `UserError` gives its message, and an `OSError` gives its cause and file name. Any other
    exception gives its type name and the first line of its message.
    """
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    message = str(error).strip()
    if is_user_error(error):
        return message
    return f"{type(error).__name__}: {(message.splitlines() or [''])[0]}"


def format_single_line(error: BaseException) -> str:
    """Return the message of `error` with its whitespace collapsed."""
    return " ".join(str(error).split())


def format_suggestion(invalid_name: str, valid_names: Collection[str]) -> str:
    """Return " Did you mean X?", where X is the entry of `valid_names` closest to `invalid_name`.

    A name that ends in `invalid_name` after a dot or an underscore takes precedence over one with a
    similar spelling. The result is "" if no name is close.
    """
    suffixes = f".{invalid_name}", f"_{invalid_name}"
    matches = [name for name in valid_names if name.endswith(suffixes)]
    matches = matches or get_close_matches(invalid_name, valid_names, n=1, cutoff=0.75)
    return f" Did you mean {matches[0]}?" if matches else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import and return the optional dependency `module`.

    Raises:
        UserError: If it is not installed. The message gives the pip command for `extra`, the
            optional dependency group of faceprobe that provides it.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"The optional dependency {module} is not installed. In faceprobe's source directory, "
            f"run: pip install '.[{extra}]'"
        ) from error
