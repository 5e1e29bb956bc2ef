"""The tasks of the grid search: select a grid point, and measure its rate on new samples."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sgdlab.core.tasks import DurationEstimate, ResourceRequirements, Task
from sgdlab.linreg.distributions import Floats, create_distribution
from sgdlab.linreg.hyperparameters import resolve_hyperparameters
from sgdlab.optim.grids import Grid, Hyperparameters, expand_grid
from sgdlab.optim.spec import OptimizerSpec, compute_coefficients
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.seeds import create_rng

if TYPE_CHECKING:  # imports numba
    from sgdlab.linreg.simulation import LogLosses


class _CellTask(Task):
    """Simulates `optimizer` in one cell: a combination of a grid, a distribution and a κ."""

    optimizer: OptimizerSpec
    seed: int
    grid_name: str
    distribution: str
    kappa: int
    step_count: int
    trial_count: int
    estimated_seconds: float = 1

    fields_excluded_from_key: ClassVar[Any] = {"estimated_seconds"}

    def _simulate(self, candidates: list[Hyperparameters], stream_name: str) -> "LogLosses":
        from sgdlab.linreg.simulation import simulate_runs  # imports numba

        return simulate_runs(
            np.array([compute_coefficients(self.optimizer, point) for point in candidates]),
            create_distribution(self.distribution, self.kappa),
            -create_rng(self.seed, "optimum").standard_normal(2),
            create_rng(self.seed, stream_name, self.distribution, self.kappa),
            trial_count=self.trial_count,
            step_count=self.step_count,
        )

    @property
    @exclude_from_cache_key
    def duration_estimate(self) -> DurationEstimate:
        """The job's `estimated_seconds`."""
        return DurationEstimate("linreg", self.estimated_seconds)

    @property
    @exclude_from_cache_key
    def requirements(self) -> ResourceRequirements:
        """The kernel releases the GIL."""
        return ResourceRequirements(compiled=True)


class GridSelectionTask(_CellTask):
    """Runs all points of `grid` on the same samples, and selects the best."""

    grid: Grid
    min_converged_fraction: float

    def execute(self, *_: object) -> dict[str, Any]:
        """Return the cell, the selected "settings" or None, and the statistics of each point."""
        points = expand_grid(self.grid)
        candidates = [resolve_hyperparameters(point, self.kappa) for point in points]
        log_losses = self._simulate(candidates, "tuning")
        best_index = select_best_point(log_losses, self.min_converged_fraction)
        return self._describe_cell() | {
            "settings": None if best_index is None else candidates[best_index],
            # One number for each grid point, with the last axis varying fastest.
            "tuning_log_loss": _to_json_numbers(log_losses.final.mean(axis=0)),
            "tuning_converged": _to_json_numbers(log_losses.converged.mean(axis=0)),
        }

    def _describe_cell(self) -> dict[str, Any]:
        return {"grid": self.grid_name, "distribution": self.distribution, "kappa": self.kappa}

    @exclude_from_cache_key
    def get_placeholder_result(self) -> dict[str, Any]:
        """Return a result with a selection, so that a dry run counts its measurement."""
        return self._describe_cell() | {"settings": {}}


class RateMeasurementTask(_CellTask):
    """Measures the rate at the selected `hyperparameters`, on samples that tuning has not seen."""

    hyperparameters: Hyperparameters

    def execute(self, *_: object) -> dict[str, Any]:
        """Return the "rate", or None unless positive, and the fraction of trials "converged"."""
        log_losses = self._simulate([self.hyperparameters], "measuring")
        rate = -float(log_losses.final.mean()) / self.step_count
        return {"rate": rate if rate > 0 else None, "converged": float(log_losses.converged.mean())}

    @exclude_from_cache_key
    def get_placeholder_result(self) -> dict[str, Any]:
        """Return a result without a rate."""
        return {"rate": None, "converged": None}


def select_best_point(log_losses: "LogLosses", min_converged_fraction: float) -> int | None:
    """Return the index of the point with the lowest mean of `log_losses.final`, or None.

    A point is eligible if at least `min_converged_fraction` of its trials converged. The mean
    covers all its trials.
    """
    is_eligible = log_losses.converged.mean(axis=0) >= min_converged_fraction
    scores = np.where(is_eligible, log_losses.final.mean(axis=0), np.inf)
    return int(scores.argmin()) if np.isfinite(scores.min()) else None


def _to_json_numbers(values: Floats) -> list[float | None]:
    return [float(value) if np.isfinite(value) else None for value in values]
