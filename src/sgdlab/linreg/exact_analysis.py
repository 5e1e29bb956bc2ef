"""The exact analysis: optimal rates against κ, batch size and dimension, and maps of the rate."""

import math
from typing import Any

from sgdlab.core.tasks import Computation, Executor, Task
from sgdlab.linreg.directions_check import DirectionsCheckTask
from sgdlab.linreg.minibatch_check import MinibatchCheckTask
from sgdlab.linreg.optimum import OptimumTask, RateMapTask
from sgdlab.linreg.rate_check import RateCheckTask
from sgdlab.optim.grids import Grid
from sgdlab.optim.spec import OptimizerSpec

# A simulated run ends when its expected loss has fallen by the factor exp(TARGET_E_FOLDS), or
# after MAX_STEPS_PER_KAPPA · κ steps. Near the stability limit, the noise in several stiff
# directions takes many times κ steps to reach its stationary level.
TARGET_E_FOLDS = 40
MAX_STEPS_PER_KAPPA = {"minibatch": 4, "directions": 100}
_CHECK_CLASSES = {"minibatch": MinibatchCheckTask, "directions": DirectionsCheckTask}


class ExactJob(Computation):
    """Maximizes the exact rate of `optimizer`, and checks some of the optima by simulation."""

    optimizer: OptimizerSpec
    seed: int
    distributions: list[str]
    kappas: list[int]  # at batch size 1
    search_grid: Grid  # the hyperparameters to search, with typical values
    focus_kappa: int  # for the batch sizes, the simulations and the maps
    batch_sizes: list[int]
    simulated_batch_sizes: list[int]
    simulated_trials: int
    slope_kappas: list[int]  # for `directions`
    directions: list[tuple[int, int]]  # numbers of stiff and flat directions, of Gaussian inputs

    def tune(self, executor: Executor) -> dict[str, Any]:
        """Return the `OptimumTask` results from `executor`, under "optima" and "directions"."""
        shared: dict[str, Any] = {"optimizer": self.optimizer, "search_grid": self.search_grid}
        batch_sizes = sorted({*self.batch_sizes, *self.simulated_batch_sizes}, reverse=True)
        cases = [(self.focus_kappa, size) for size in batch_sizes] + [(k, 1) for k in self.kappas]
        planar_tasks = [
            OptimumTask(**shared, distribution=distribution, kappa=kappa, batch_size=batch_size)
            for kappa, batch_size in dict.fromkeys(cases)
            for distribution in self.distributions
        ]
        direction_tasks = [
            OptimumTask(**shared, distribution="gaussian", kappa=kappa, stiff=stiff, flat=flat)
            for kappa in sorted({self.focus_kappa, *self.slope_kappas})
            for stiff, flat in self.directions
        ]
        optima = executor.map([*planar_tasks, *direction_tasks])
        return {"optima": optima[: len(planar_tasks)], "directions": optima[len(planar_tasks) :]}

    def train(self, executor: Executor, tuning: dict[str, Any]) -> dict[str, Any]:
        """Return `tuning` with the "maps", and a "simulated_rate" in each checked optimum.

        `executor` runs the simulations and computes the maps.
        """
        record: dict[str, Any] = {
            section: [dict(optimum) for optimum in tuning[section]]
            for section in ("optima", "directions")
        }
        checked_optima = [
            (kind, optimum)
            for kind, section in (("minibatch", "optima"), ("directions", "directions"))
            for optimum in record[section]
            if optimum["kappa"] == self.focus_kappa and optimum["rate"] is not None
            if kind == "directions" or optimum["batch_size"] in self.simulated_batch_sizes
        ]
        mapped_distributions = (
            self.distributions if set(self.search_grid) == {"lr", "momentum"} else []
        )
        tasks: list[Task] = [self._create_check(*pair) for pair in checked_optima]
        tasks += [
            RateMapTask(optimizer=self.optimizer, distribution=distribution, kappa=self.focus_kappa)
            for distribution in mapped_distributions
        ]
        results = iter(executor.map(tasks))
        for _, optimum in checked_optima:
            optimum.update(next(results))
        return record | {"maps": dict(zip(mapped_distributions, results, strict=True))}

    def _create_check(self, kind: str, optimum: dict[str, Any]) -> RateCheckTask:
        max_steps = MAX_STEPS_PER_KAPPA[kind] * optimum["kappa"]
        problem_keys = "distribution", "kappa", "batch_size", "stiff", "flat"
        return _CHECK_CLASSES[kind](
            optimizer=self.optimizer,
            hyperparameters=optimum["settings"],
            seed=self.seed,
            trial_count=self.simulated_trials,
            step_count=2 * math.ceil(min(TARGET_E_FOLDS / optimum["rate"], max_steps) / 2),
            **{key: optimum[key] for key in problem_keys},
        )
