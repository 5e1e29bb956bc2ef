"""The coordinates in which an optimizer's hyperparameters are searched."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.optim.grids import Grid, Hyperparameters, Scale, infer_scale, is_number
from sgdlab.optim.spec import OptimizerSpec, accepts_hyperparameters, compute_coefficients

Point = NDArray[np.float64]


class Axis(NamedTuple):
    """The continuous coordinate of the hyperparameter `name`."""

    name: str
    scale: Scale
    element_index: int | None = None  # if the hyperparameter is a list, such as Adam's `betas`

    def get_value(self, hyperparameters: Hyperparameters) -> Any:
        """Return this axis's value in `hyperparameters`."""
        value = hyperparameters[self.name]
        return value if self.element_index is None else value[self.element_index]

    def replace_value(self, hyperparameters: Hyperparameters, coordinate: float) -> Hyperparameters:
        """Return a copy of `hyperparameters` with this axis's rounded value at `coordinate`."""
        value: Any = self.scale.to_rounded_value(coordinate)
        if self.element_index is not None:
            elements = enumerate(hyperparameters[self.name])
            value = [value if index == self.element_index else old for index, old in elements]
        return hyperparameters | {self.name: value}


def _create_axes(name: str, values: list[Any]) -> list[Axis]:
    if not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [Axis(name, scale)] if (scale := infer_scale(name, values)) else []
    columns = [list(column) for column in zip(*values, strict=True)]
    return [
        Axis(name, scale, element_index)
        for element_index, column in enumerate(columns)
        if all(map(is_number, column)) and (scale := infer_scale(name, sorted(set(column))))
    ]


class SearchSpace:
    """Maps the hyperparameters in `grid` of the optimizer `spec` to points, and back.

    The first coordinate is the log of the effective step size. Each other one belongs to an entry
    of `axes`. Hyperparameters without an axis are categorical.

    Up to a sign and an offset, log(1 − momentum) and log κ equal the log of the momentum horizon,
    1/(1 − decay). Moving along them keeps the effective step size constant.
    """

    def __init__(self, spec: OptimizerSpec, grid: Grid) -> None:
        self._spec, self.tunes_lr = spec, len(grid["lr"]) > 1
        self.axes = [a for name in grid if name != "lr" for a in _create_axes(name, grid[name])]
        continuous_names = {"lr", *(axis.name for axis in self.axes)}
        self._categorical_grid = {k: v for k, v in grid.items() if k not in continuous_names}

    def compute_step_ratio(self, hyperparameters: Hyperparameters) -> float:
        """Return the effective step size at `hyperparameters`, divided by their learning rate.

        The effective step size is the steady-state update for a constant gradient of 1.
        """
        if not (self._spec.linear and self.tunes_lr):
            return 1
        decay, gain, direct, through = compute_coefficients(self._spec, hyperparameters)
        ratio = (direct + through * gain / (1 - decay)) / hyperparameters["lr"] if decay < 1 else 0
        return ratio if ratio > 0 else 1

    def encode_point(self, hyperparameters: Hyperparameters) -> Point:
        """Return the continuous coordinates of `hyperparameters`."""
        log_step = math.log(hyperparameters["lr"] * self.compute_step_ratio(hyperparameters))
        others = (axis.scale.to_coordinate(axis.get_value(hyperparameters)) for axis in self.axes)
        return np.array([log_step, *others])

    def encode_categories(self, hyperparameters: Hyperparameters) -> tuple[int, ...]:
        """Return the index in the grid of each categorical value in `hyperparameters`."""
        return tuple(
            values.index(hyperparameters[name]) for name, values in self._categorical_grid.items()
        )

    def decode_point(self, point: Point, template: Hyperparameters) -> Hyperparameters | None:
        """Return the rounded hyperparameters at `point`, with the categorical values of `template`.

        Returns None if the optimizer rejects them.
        """
        decoded = template
        for axis, coordinate in zip(self.axes, point[1:], strict=True):
            decoded = axis.replace_value(decoded, coordinate)
        if self.tunes_lr and self.is_valid(decoded):
            log_lr = point[0] - math.log(self.compute_step_ratio(decoded))
            decoded = decoded | {"lr": Scale().to_rounded_value(log_lr)}
        return decoded if self.is_valid(decoded) else None

    def clip_points(self, points: Point) -> Point:
        """Return `points`, indexed by [point, coordinate], with no momentum below zero."""
        upper_bounds = [0 if axis.scale.complement else math.inf for axis in self.axes]
        return np.minimum(points, [math.inf, *upper_bounds])

    def is_valid(self, hyperparameters: Hyperparameters) -> bool:
        """Return whether the optimizer accepts `hyperparameters`."""
        return accepts_hyperparameters(self._spec, hyperparameters)

    def find_boundary_names(
        self, selected: Hyperparameters, evaluated: list[Hyperparameters]
    ) -> list[str]:
        """Return the hyperparameters in which `selected` is an extreme of those `evaluated`."""
        point, others = self.encode_point(selected), np.array([*map(self.encode_point, evaluated)])
        is_extreme = (point <= others.min(0)) | (point >= others.max(0))
        names = ["lr"] if self.tunes_lr and is_extreme[0] else []
        # Zero momentum is a limit of the valid range, so a wider search cannot pass it.
        names += [
            axis.name
            for axis, is_on_boundary in zip(self.axes, is_extreme[1:], strict=True)
            if is_on_boundary and axis.get_value(selected)
        ]
        return list(dict.fromkeys(names))
