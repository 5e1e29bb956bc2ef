"""The job of one optimizer on linear regression."""

from functools import partial
from typing import Any

from sgdlab.core.tasks import Computation, Executor
from sgdlab.linreg.exact_analysis import ExactJob
from sgdlab.linreg.grid_search import GridSearchJob
from sgdlab.optim.spec import OptimizerSpec


class LinearJob(Computation):
    """Runs the simulated `grid_search` and the `exact` analysis of one optimizer concurrently."""

    grid_search: GridSearchJob
    exact: ExactJob

    @property
    def optimizer(self) -> OptimizerSpec:
        """The optimizer of both parts."""
        return self.grid_search.optimizer

    def tune(self, executor: Executor) -> dict[str, Any]:
        """Return the selected grid points and the exact optima, computed by `executor`."""
        parts: list[Computation] = [self.grid_search, self.exact]
        selections, optima = executor.run_concurrently([partial(p.tune, executor) for p in parts])
        return {"grid_search": selections, "exact": optima}

    def train(self, executor: Executor, tuning: dict[str, Any]) -> dict[str, Any]:
        """Measure what `tuning` selected with `executor`, and return the record of each part."""
        simulated_record, exact_record = executor.run_concurrently(
            [
                partial(self.grid_search.train, executor, tuning["grid_search"]),
                partial(self.exact.train, executor, tuning["exact"]),
            ]
        )
        return {"simulated": simulated_record, "exact": exact_record}
