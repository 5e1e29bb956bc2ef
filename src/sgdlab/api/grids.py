"""Checks a grid of hyperparameters against the optimizer that is to take them."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager

from sgdlab.linreg.hyperparameters import resolve_hyperparameters
from sgdlab.optim.grids import Grid, Hyperparameters, count_grid_points, expand_grid, is_number
from sgdlab.optim.spec import (
    AdamHyperparameters,
    OptimizerSpec,
    load_coefficient_rule,
    validate_hyperparameters,
)
from sgdlab.utils.errors import StudyError, format_choices

MAX_GRID_POINTS = 10_000


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Convert any exception to a StudyError whose message starts with `prefix`."""
    try:
        yield
    except Exception as error:  # a user's optimizer may raise anything
        raise StudyError(f"{prefix} {error}") from None


def validate_grid(spec: OptimizerSpec, key: str, grid: Grid, kappa: int | None = None) -> Grid:
    """Return `grid`, or raise a StudyError that names `key` if `spec` refuses one of its points.

    For linear regression, `kappa` is a condition number at which to resolve the points.
    """
    if "lr" not in grid:
        raise StudyError(f"{key} has no lr; it has: {', '.join(grid) or 'nothing'}")
    for lr in grid["lr"]:
        if not (is_number(lr) and 0 < lr < math.inf):
            raise StudyError(f"{key}.lr lists {lr!r}; must be a number above 0")
    if (point_count := count_grid_points(grid)) > MAX_GRID_POINTS:
        raise StudyError(f"{key} has {point_count} points; allowed: at most {MAX_GRID_POINTS}")
    for name in sorted(grid.keys() & spec.fixed.keys()):
        raise StudyError(f"{name} stands in both {key} and methods.{spec.name}.fixed; keep one")
    for point in expand_grid(grid):
        with prefix_errors(f"{key} has the point {spec.fixed | point}, where"):
            _validate_point(spec, resolve_hyperparameters(point, kappa) if kappa else point)
    if spec.path and not spec.linear:
        from sgdlab.optim.probe import require_known_hyperparameters

        with prefix_errors(f"{key} has the point {spec.fixed | point}, where"):
            require_known_hyperparameters(spec, point)
    return grid


def _validate_point(spec: OptimizerSpec, point: Hyperparameters) -> None:
    arguments = spec.fixed | point
    if spec.linear or not spec.path:
        rule = load_coefficient_rule(spec) if spec.linear else AdamHyperparameters
        known_names = [*inspect.signature(rule).parameters, "weight_decay"]
        for name, value in arguments.items():
            if name not in known_names:
                raise StudyError(f"{name} is unknown; {format_choices(name, known_names)}")
            if not (spec.path or name == "betas" or is_number(value)):
                raise StudyError(f"{name} is {value!r}, but must be a number")
    if is_number(momentum := arguments.get("momentum", 0)) and momentum >= 1:
        raise StudyError(f"momentum is {momentum}, but must be at least 0 and below 1")
    validate_hyperparameters(spec, point)
