"""The simulated experiment: tune on a grid at each κ, then measure the selected point."""

from typing import Annotated, Any

from pydantic import Field

from sgdlab.core.tasks import Computation, Executor
from sgdlab.linreg.grid_tasks import GridSelectionTask, RateMeasurementTask
from sgdlab.optim.grids import Grid, count_grid_points
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.utils.records import Count, Number, Record

# The unit of work is one step of one grid point.
SAMPLE_COST = 100  # of drawing one sample
STEPS_PER_SECOND = 3e9  # approximate


class GridSearchProtocol(Record):
    """The length and number of the runs, and the fraction that must converge for a grid point."""

    steps_per_kappa: Count
    tuning_trials: Count
    converged_share: Annotated[Number, Field(gt=0, le=1)]
    measured_trials: Count

    def estimate_tuning_steps(self, grid: Grid, kappa: int) -> int:
        """Return the work of selecting a point of `grid` at `kappa`, in steps of one grid point."""
        step_cost = count_grid_points(grid) + SAMPLE_COST
        return self.steps_per_kappa * kappa * step_cost * self.tuning_trials

    def estimate_measurement_steps(self, kappa: int) -> int:
        """Return the work of measuring the selected point at `kappa`, in the same unit."""
        return self.steps_per_kappa * kappa * SAMPLE_COST * self.measured_trials

    def estimate_steps(self, grid: Grid, kappa: int) -> int:
        """Return the work of tuning on `grid` and measuring at `kappa`, in the same unit."""
        return self.estimate_tuning_steps(grid, kappa) + self.estimate_measurement_steps(kappa)


class GridSearchJob(Computation):
    """Simulates `optimizer` in each cell: each combination of a grid, a distribution and a κ."""

    optimizer: OptimizerSpec
    seed: int
    distributions: list[str]
    kappas: list[int]
    grids: dict[str, Grid]
    protocol: GridSearchProtocol

    def tune(self, executor: Executor) -> list[dict[str, Any]]:
        """Return each cell's `GridSelectionTask` result, from `executor`."""
        protocol = self.protocol
        tasks = [
            GridSelectionTask(
                **self._get_cell_fields(grid_name, distribution, kappa),
                grid=grid,
                trial_count=protocol.tuning_trials,
                min_converged_fraction=protocol.converged_share,
                estimated_seconds=_estimate_seconds(protocol.estimate_tuning_steps(grid, kappa)),
            )
            for kappa in reversed(self.kappas)  # longest first, to balance the workers' load
            for grid_name, grid in self.grids.items()
            for distribution in self.distributions
        ]
        return executor.map(tasks)

    def train(self, executor: Executor, tuning: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the "grids", and the "cells" of `tuning` with the rates that `executor` measures.

        "rate" and "converged" are None in a cell where no grid point converged.
        """
        cells: list[dict[str, Any]] = [cell | {"rate": None, "converged": None} for cell in tuning]
        measured_cells = [cell for cell in cells if cell["settings"] is not None]
        tasks = [
            RateMeasurementTask(
                **self._get_cell_fields(cell["grid"], cell["distribution"], cell["kappa"]),
                hyperparameters=cell["settings"],
                trial_count=self.protocol.measured_trials,
                estimated_seconds=_estimate_seconds(
                    self.protocol.estimate_measurement_steps(cell["kappa"])
                ),
            )
            for cell in measured_cells
        ]
        for cell, measurement in zip(measured_cells, executor.map(tasks), strict=True):
            cell.update(measurement)
        return {"grids": self.grids, "cells": cells}

    def _get_cell_fields(self, grid_name: str, distribution: str, kappa: int) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer,
            "seed": self.seed,
            "grid_name": grid_name,
            "distribution": distribution,
            "kappa": kappa,
            "step_count": self.protocol.steps_per_kappa * kappa,
        }


def _estimate_seconds(step_count: int) -> float:
    return 0.005 + step_count / STEPS_PER_SECOND
