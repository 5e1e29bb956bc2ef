"""Tasks that maximize an optimizer's exact convergence rate, or evaluate it on a dense grid."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.optimize on first use

from sgdlab.core.tasks import DurationEstimate, Task
from sgdlab.linreg.distributions import Distribution, Floats, create_distribution
from sgdlab.linreg.hyperparameters import resolve_hyperparameters
from sgdlab.linreg.moments import compute_rates
from sgdlab.optim.grids import Grid, Hyperparameters, Scale, expand_grid, infer_scale
from sgdlab.optim.spec import OptimizerSpec, compute_coefficients
from sgdlab.utils.code_digests import exclude_from_cache_key

RATE_MAP_RESOLUTION = 90  # points on each axis


class OptimumTask(Task):
    """Finds the hyperparameters of `optimizer` with the highest exact rate on one problem."""

    optimizer: OptimizerSpec
    search_grid: Grid  # the hyperparameters to search, with typical values
    distribution: str
    kappa: int
    batch_size: int = 1
    stiff: int = 1
    flat: int = 1

    def execute(self, *_: object) -> dict[str, Any]:
        """Return the problem's fields, the best "settings", and their "rate" if it is positive."""
        inputs = create_distribution(self.distribution, self.kappa, self.stiff, self.flat)
        hyperparameters, rate = find_optimum(
            self.optimizer, self.search_grid, inputs, self.kappa, self.batch_size
        )
        return self._create_record(hyperparameters, rate if rate > 0 else None)

    def _create_record(
        self, hyperparameters: Hyperparameters, rate: float | None
    ) -> dict[str, Any]:
        problem_fields = self.model_dump(exclude={"optimizer", "search_grid"})
        return problem_fields | {"settings": hyperparameters, "rate": rate}

    @exclude_from_cache_key
    def get_placeholder_result(self) -> dict[str, Any]:
        """Return a record with a rate of 1/κ, so that a dry run counts the simulation."""
        return self._create_record({}, 1 / self.kappa)

    @property
    @exclude_from_cache_key
    def duration_estimate(self) -> DurationEstimate:
        """Proportional to the number of hyperparameters."""
        return DurationEstimate("exact optimum", 0.02 * len(self.search_grid))


class RateMapTask(Task):
    """Evaluates the exact rate of `optimizer` over learning rates and momenta, at batch size 1."""

    optimizer: OptimizerSpec
    distribution: str
    kappa: int

    def execute(self, *_: object) -> dict[str, Any]:
        """Return the axes "momentum" and "lr", and each "rate", with `lr` varying fastest."""
        grid = {
            "momentum": (1 - np.geomspace(1, 1 / self.kappa, RATE_MAP_RESOLUTION)).tolist(),
            "lr": np.geomspace(1e-3, 4, RATE_MAP_RESOLUTION).tolist(),
        }
        inputs = create_distribution(self.distribution, self.kappa)
        rates = compute_candidate_rates(self.optimizer, expand_grid(grid), inputs)
        return {**grid, "rate": [float(f"{rate:.4g}") for rate in rates]}

    @property
    @exclude_from_cache_key
    def duration_estimate(self) -> DurationEstimate:
        """Constant, as the resolution is."""
        return DurationEstimate("map", 0.2)


class _SearchAxis(NamedTuple):
    name: str
    scale: Scale
    bounds: tuple[float, float]  # of the search coordinate


def _create_axis(name: str, values: list[Any], condition_number: float) -> _SearchAxis | None:
    """Return generous bounds, which grow with `condition_number`, or None if not continuous."""
    width = math.log(100 * condition_number)
    if name == "lr":
        return _SearchAxis(name, Scale(), (-width, width / 2))
    if name == "xi_share":
        return _SearchAxis(name, Scale(), (-width, 0))
    if name == "kappa":
        return _SearchAxis(name, Scale(), (0, width))
    scale = infer_scale(name, values)
    if scale is None or scale.integer:
        return None
    if scale.complement:
        return _SearchAxis(name, scale, (-width, 0))
    bounds = math.log(min(values)) - width / 2, math.log(max(values)) + width / 2
    return _SearchAxis(name, scale, bounds)


def compute_candidate_rates(
    spec: OptimizerSpec,
    candidates: list[Hyperparameters],
    distribution: Distribution,
    batch_size: float = 1,
) -> Floats:
    """Return the exact rate of `spec` at each of `candidates`, on `distribution` at `batch_size`.

    The rate is 0 for a candidate that the optimizer rejects.
    """
    coefficients = np.zeros((len(candidates), 4))
    for index, hyperparameters in enumerate(candidates):
        with suppress(ValueError):
            coefficients[index] = compute_coefficients(spec, hyperparameters)
    return compute_rates(coefficients, distribution, batch_size)


def find_optimum(
    spec: OptimizerSpec,
    search_grid: Grid,
    distribution: Distribution,
    kappa: float,
    batch_size: float,
) -> tuple[Hyperparameters, float]:
    """Return the hyperparameters of `spec` with the highest exact rate, and that rate.

    The problem is `distribution`, which was created for `kappa`, at `batch_size`. A hyperparameter
    in `search_grid` that has no continuous scale keeps its first value.
    """
    axes = [
        axis
        for name, values in search_grid.items()
        if (axis := _create_axis(name, values, distribution.condition_number))
    ]
    defaults = {name: values[0] for name, values in search_grid.items()}

    def decode_point(point: Floats) -> Hyperparameters:
        values = {axis.name: axis.scale.to_value(x) for axis, x in zip(axes, point, strict=True)}
        return resolve_hyperparameters(defaults | values, kappa)

    def compute_objective(points: Floats) -> Floats:
        candidates = list(map(decode_point, points.T))
        rates = compute_candidate_rates(spec, candidates, distribution, batch_size)
        # Like log(1/rate) for positive rates, and still monotonic for negative ones.
        return np.asarray(-np.arcsinh(rates * distribution.condition_number * 100))

    best_point = np.empty(0)
    if axes:
        # The rate is not smooth and has narrow ridges, on which gradient methods stall.
        best_point = scipy.optimize.differential_evolution(
            compute_objective,
            [axis.bounds for axis in axes],
            strategy="randtobest1bin",
            popsize=20,
            recombination=0.9,
            tol=0,
            atol=1e-4,
            polish=False,
            rng=0,
            vectorized=True,
            updating="deferred",
        ).x
    best = decode_point(best_point)
    return best, float(compute_candidate_rates(spec, [best], distribution, batch_size)[0])
