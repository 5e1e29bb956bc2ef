"""Converts the Python objects that `compare` receives to entries, as `params.yaml` has them."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from sgdlab.api.entries import get_constructor_arguments
from sgdlab.api.schema import RESERVED_NAMES
from sgdlab.api.subsampling import get_inherited_settings
from sgdlab.core.problem import Problem
from sgdlab.optim.built_in import BUILT_IN
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.utils.errors import StudyError, format_choices
from sgdlab.utils.inline_classes import register_inline_class
from sgdlab.utils.local_modules import is_local_module


def convert_problem(problem: Any) -> tuple[str, dict[str, Any]]:
    """Return the import path and the constructor arguments that represent `problem`."""
    if not isinstance(problem, Problem):
        hint = f", such as {problem.__name__}()" if isinstance(problem, type) else ""
        raise StudyError(f"problem is {problem!r}; must be an instance of sgdlab.Problem{hint}")
    if any(getattr(base, "__slots__", ()) for base in type(problem).__mro__):
        raise StudyError(f"{type(problem).__name__} has __slots__; sgdlab copies only __dict__")
    for path in BUILT_IN_PROBLEMS.values():
        if type(problem) is resolve_name(path):
            return path, get_constructor_arguments(problem)
    return _register_class(type(problem), problem, get_inherited_settings()), {}


def convert_optimizers(optimizers: Any) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return {name: (built-in optimizer or "", entry)} for `compare`'s argument `optimizers`."""
    if isinstance(optimizers, str | type) or not isinstance(optimizers, Iterable) or not optimizers:
        raise StudyError(
            f"optimizers is {optimizers!r}; must be a list or a dict of at least one optimizer, "
            "such as {'sgd': 'sgd', 'mine': MyOptimizer}"
        )
    if not isinstance(optimizers, Mapping):
        optimizers = list(optimizers)
        names = [derive_name(optimizer) for optimizer in optimizers]
        for name in {name for name in names if names.count(name) > 1}:
            raise StudyError(f"optimizers has two named {name}; use a dict to name them")
        optimizers = dict(zip(names, optimizers, strict=True))
    return {name: _convert_optimizer(name, value) for name, value in optimizers.items()}


def convert_value(value: Any) -> Any:
    """Return `value` with lists for tuples and arrays, and `{"class": path}` for each class."""
    if isinstance(value, type):
        return {"class": _get_class_path(value)}
    if isinstance(value, Mapping):
        return {
            key: _get_class_path(item) if key == "class" else convert_value(item)
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(convert_value, value)) if isinstance(value, list | tuple | range) else value


def derive_name(value: Any) -> str:
    """Return a valid default name for `value`: a class, an import path, or an optimizer's entry."""
    value = value.get("class") if isinstance(value, Mapping) else getattr(value, "func", value)
    text = value.rpartition(".")[2] if isinstance(value, str) else getattr(value, "__name__", "")
    name = re.sub("^[^a-z]+|[^a-z0-9_]", "", text.lower())[:32] or "unnamed"
    is_reserved = name in RESERVED_NAMES or name.partition("_")[0] == "replay"
    return f"my_{name}" if is_reserved else name


def _convert_optimizer(name: str, value: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(value, partial) and not value.args:
        value = {"class": value.func, "fixed": value.keywords}
    entry = {"class": value} if isinstance(value, str | type) else value
    if not isinstance(entry, Mapping):
        raise StudyError(
            f"optimizers.{name} is a {type(value).__name__} object; must be a built-in optimizer's "
            "name, a class, or a dict such as {'class': MyOptimizer, 'fixed': {'beta': 0.9}}"
        )
    entry = _move_learning_rate_to_grid(dict(entry))
    reference = entry.get("class")
    if isinstance(reference, str) and not re.search("[.:]", reference):
        if reference not in BUILT_IN:
            raise StudyError(
                f"optimizers.{name} is {reference!r}; {format_choices(reference, BUILT_IN)}"
            )
        return reference, convert_value({k: v for k, v in entry.items() if k != "class"})
    return "", convert_value(entry)


def _move_learning_rate_to_grid(entry: dict[str, Any]) -> dict[str, Any]:
    """Return `entry` with a fixed `lr` as a one-point grid, which runs as it is."""
    if not (isinstance(fixed := entry.get("fixed"), Mapping) and "lr" in fixed) or "grids" in entry:
        return entry
    other_arguments = {name: value for name, value in fixed.items() if name != "lr"}
    return entry | {"fixed": other_arguments, "grids": {"default": {"lr": fixed["lr"]}}}


def _get_class_path(reference: Any) -> Any:
    """Return the import path for a class or a path. Uninstalled code becomes an inline class."""
    try:
        definition = resolve_name(reference) if isinstance(reference, str) else reference
    except Exception as error:  # the user's module may raise anything
        raise StudyError(f"cannot import {reference}: {type(error).__name__}: {error}") from None
    if not isinstance(definition, type):
        return reference  # validation reports it
    if is_local_module(definition.__module__) or "<locals>" in definition.__qualname__:
        return _register_class(definition)
    if isinstance(reference, str):
        return reference
    return f"{definition.__module__}.{definition.__qualname__}"


def _register_class(definition: type, instance: Any = None, context: Any = None) -> str:
    try:
        return register_inline_class(definition, instance, context)
    except Exception as error:  # pickling raises many exception types
        raise StudyError(
            f"{definition.__name__} cannot be sent to worker processes, because one of its "
            f"attributes or global variables cannot be pickled: {error}"
        ) from None
