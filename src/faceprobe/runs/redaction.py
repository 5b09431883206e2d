"""Removes credentials from the settings and YAML files that a job's directory keeps."""

import re
from collections.abc import Mapping
from typing import Any

REDACTED = "REDACTED"
# A shorter `token` is a model's option, as in `class_token=true` or `token=cls`.
_MIN_TOKEN_LENGTH = 12
_SECRET_NAME = r"(?:api[_-]?key|access[_-]?key|secret(?:[_-]?key)?|password|passwd|token)"
_SECRET_KEY_PATTERN = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_ASSIGNMENT_PATTERN = re.compile(
    rf"""(?P<key>{_SECRET_NAME})(?P<operator>["']?[ \t]*[=:][ \t]*)
    (?P<value>"[^"\n]*"|'[^'\n]*'|\$\{{.*\}}|[^\s,}}\]]+)""",
    re.IGNORECASE | re.VERBOSE,
)
_URL_PATTERN = re.compile(r"\b[a-z][\w+]{1,30}://[^\s'\"]+", re.IGNORECASE)
_USER_INFO_PATTERN = re.compile(r"(?<=://)[^/?]+(?=@)")
_QUERY_VALUE_PATTERN = re.compile(r"([?&][^=&]+=)[^&,}\]]+")


def redact_text(text: str) -> str:
    """Return `text`, an override or a YAML file's content, with its credentials replaced.

    These are the value of a key such as `api_key` or `password`, and a URL's user name, password
    and query values. An interpolation such as `${oc.env:KEY}` is kept.
    """

    def redact_assignment(match: re.Match[str]) -> str:
        is_secret = _is_secret(match["key"], match["value"].strip("'\""))
        return match["key"] + match["operator"] + REDACTED if is_secret else match[0]

    return _ASSIGNMENT_PATTERN.sub(redact_assignment, _URL_PATTERN.sub(_redact_url, text))


def redact_settings(value: Any, key: str = "") -> Any:
    """Return the nested settings `value` of the setting `key`, redacted as by `redact_text`."""
    if isinstance(value, Mapping):
        return {name: redact_settings(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_settings(item, key) for item in value]
    if _is_secret(key, "null" if value is None else str(value)):
        return REDACTED
    return _URL_PATTERN.sub(_redact_url, value) if isinstance(value, str) else value


def _is_secret(key: str, value: str) -> bool:
    if not _SECRET_KEY_PATTERN.search(key) or value.startswith("${"):
        return False
    if key.lower().endswith("token"):
        return len(value) >= _MIN_TOKEN_LENGTH
    return value.lower() not in ("", "null", "true", "false")


def _redact_url(match: re.Match[str]) -> str:
    return _QUERY_VALUE_PATTERN.sub(rf"\1{REDACTED}", _USER_INFO_PATTERN.sub(REDACTED, match[0]))
