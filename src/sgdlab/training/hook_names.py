"""Detects a misspelled hook of a user's problem, which sgdlab would otherwise never call."""

import inspect
import sys
from difflib import get_close_matches
from functools import cached_property
from types import CodeType
from typing import Any

from sgdlab.core.problem import Problem
from sgdlab.utils.errors import StudyError

# Ordinary helper methods have similar names, such as `count_tokens` or `compute_metrics`.
GENERIC_HOOKS = ("count_targets", "compute_split_metrics", "get_metadata", "draw_augmentations")


def check_hook_names(problem_class: type[Problem]) -> None:
    """Raise a StudyError if `problem_class` has an unused method with nearly a hook's name."""
    members = vars(problem_class)
    hooks = [name for name in vars(Problem) if not name.startswith("_") and name not in members]
    for name, member in members.items():
        if not inspect.isfunction(member) or hasattr(Problem, name):
            continue
        for hook in get_close_matches(name, hooks, 1, 0.7):
            is_misspelling = hook not in GENERIC_HOOKS or get_close_matches(name, [hook], 1, 0.9)
            if is_misspelling and name not in _find_referenced_names(problem_class):
                raise StudyError(f"nothing calls its method {name}; did you mean {hook}?")


def _find_referenced_names(problem_class: type[Problem]) -> set[Any]:
    """Return the names and strings in the functions of the modules that define `problem_class`."""
    modules = {base.__module__ for base in problem_class.__mro__} - {"builtins", Problem.__module__}
    pending: list[Any] = [*problem_class.__mro__]
    for name in modules & sys.modules.keys():
        pending += vars(sys.modules[name]).values()
    names, visited_ids = set[Any](), set[int]()
    while pending:
        if id(value := pending.pop()) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, CodeType):
            names.update(value.co_names, (c for c in value.co_consts if isinstance(c, str)))
            pending += value.co_consts
        elif isinstance(value, type):
            pending += vars(value).values() if value.__module__ in modules else ()
        elif inspect.isfunction(value):
            pending += [value.__code__, getattr(value, "__wrapped__", None)]
        elif isinstance(value, property | cached_property | staticmethod | classmethod):
            pending += (getattr(value, key, None) for key in ("fget", "func", "__func__"))
    return names
