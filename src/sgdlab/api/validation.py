"""Error messages that name the key at fault."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from sgdlab.utils.errors import StudyError, format_choices


def check_keys(key: str, names: Iterable[str], *known: Iterable[str]) -> None:
    """Raise a StudyError if one of `names`, the keys under `key`, is in no group of `known`."""
    allowed_names = list(dict.fromkeys(name for group in known for name in group))
    for name in names:
        if name not in allowed_names:
            raise StudyError(f"{key} has the key {name}; {format_choices(name, allowed_names)}")


@contextmanager
def explain_validation_errors(get_key: Callable[[str], str] = str) -> Iterator[None]:
    """Convert pydantic's errors to a StudyError. `get_key` maps a field to its dotted key."""
    try:
        yield
    except ValidationError as error:
        raise StudyError("\n".join(_format_error(e, get_key) for e in error.errors())) from None


def _format_error(error: Any, get_key: Callable[[str], str]) -> str:
    field, *subkeys = [str(part) for part in error["loc"] if part != "[key]"] or [""]
    key = ".".join([get_key(field), *subkeys]).rstrip(".") or "the top level"
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if error["type"] == "missing":
        return f"{key} is missing"
    if error["type"] in ("model_type", "dict_type"):
        reason = "must be a mapping, such as {name: value, name: value}"
    if error["type"] == "literal_error":
        reason = format_choices(error["input"], re.findall("'(.*?)'", error["ctx"]["expected"]))
    if reason.startswith("unknown key"):
        return f"{key} has the {reason}"
    return f"{key} is {error['input']!r}; {reason}"
