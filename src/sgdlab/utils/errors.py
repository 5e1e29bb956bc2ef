"""The exception for errors that the user can fix, and helpers for its messages."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches


class StudyError(ValueError):
    """Invalid parameters, data or environment. A stage prints its message without a traceback."""


def raises_exception(action: Callable[[], object]) -> bool:
    """Call `action`, and return whether it raised an exception."""
    try:
        action()
    except Exception:  # user code may raise any type
        return True
    return False


def format_choices(value: object, allowed: Iterable[str]) -> str:
    """Return a message that lists the `allowed` values and suggests the closest to `value`."""
    names = list(allowed)
    matches = get_close_matches(str(value).lower(), names, n=1)
    return f"allowed: {', '.join(names)}" + (f" (did you mean {matches[0]}?)" if matches else "")
