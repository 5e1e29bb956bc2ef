"""Hyperparameter grids, and the scale on which each hyperparameter is searched."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

Hyperparameters = dict[str, Any]
Grid = dict[str, list[Any]]


def expand_grid(grid: Grid) -> list[Hyperparameters]:
    """Return all points of `grid`, with the last axis varying fastest."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def count_grid_points(grid: Grid) -> int:
    """Return the number of points of `grid`."""
    return math.prod(map(len, grid.values()))


def sort_grid(grid: Grid) -> Grid:
    """Return `grid` with sorted axes and values, so that their input order changes no search."""

    def get_sort_key(value: Any) -> tuple[float, str]:
        return (value, "") if is_number(value) else (math.inf, repr(value))

    names = sorted(grid, key=lambda name: (name != "lr", name))
    return {name: sorted(grid[name], key=get_sort_key) for name in names}


def is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float, but not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Scale:
    """Maps a hyperparameter x to the search coordinate log x, or log(1 − x) if `complement`."""

    complement: bool = False  # for a momentum-like hyperparameter
    integer: bool = False

    def to_coordinate(self, value: float) -> float:
        """Return the search coordinate of `value`."""
        return math.log(1 - value if self.complement else value)

    def to_value(self, coordinate: float) -> float:
        """Return the hyperparameter's value at `coordinate`."""
        return max(0.0, 1 - math.exp(coordinate)) if self.complement else math.exp(coordinate)

    def to_rounded_value(self, coordinate: float) -> float:
        """Return the value at `coordinate`, as an integer or to three significant digits."""
        if self.integer:
            return max(1, round(math.exp(coordinate)))
        rounded = float(f"{math.exp(coordinate):.3g}")
        return max(0.0, round(1 - rounded, 12)) if self.complement else rounded


def infer_scale(name: str, values: list[Any]) -> Scale | None:
    """Return the scale of the hyperparameter `name` with these `values`, or None if categorical."""
    if len(values) < 2 or not all(map(is_number, values)):
        return None
    if name == "lr":
        return Scale()
    if min(values) >= 0 and max(values) < 1 and (name == "momentum" or max(values) >= 0.5):
        return Scale(complement=True)
    is_integer = all(isinstance(value, int) for value in values)
    return Scale(integer=is_integer) if min(values) > 0 else None
