"""The base of the tasks that check an exact convergence rate by simulation.

Each subclass has a module of its own, so that its cache key covers only the kernel that it uses.
"""

import numpy as np

from sgdlab.core.tasks import DurationEstimate, ResourceRequirements, Task
from sgdlab.linreg.distributions import Distribution, Floats, create_distribution
from sgdlab.optim.coefficients import Coefficients
from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.spec import OptimizerSpec, compute_coefficients
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.seeds import create_rng


class RateCheckTask(Task):
    """Simulates `trial_count` runs of `optimizer` at `hyperparameters` on one problem."""

    optimizer: OptimizerSpec
    hyperparameters: Hyperparameters
    seed: int
    distribution: str
    kappa: int
    batch_size: int = 1
    stiff: int = 1
    flat: int = 1
    trial_count: int
    step_count: int  # even

    def execute(self, *_: object) -> dict[str, float | None]:
        """Return the typical run's "simulated_rate", or None for it if it is not positive.

        It is measured over the second half of each run, because transients dominate the first.
        """
        inputs = create_distribution(self.distribution, self.kappa, self.stiff, self.flat)
        # The flat directions determine the rate, so the initial error lies along them.
        initial_error = np.repeat([0.0, 1.0], inputs.direction_counts)
        rng = create_rng(self.seed, "minibatch", self.distribution, self.batch_size)
        coefficients = compute_coefficients(self.optimizer, self.hyperparameters)
        halfway, final = self.simulate_log_losses(coefficients, inputs, initial_error, rng)
        rate = float(np.mean(halfway - final)) / (self.step_count / 2)
        return {"simulated_rate": rate if rate > 0 else None}

    def simulate_log_losses(
        self,
        coefficients: Coefficients,
        inputs: Distribution,
        initial_error: Floats,
        rng: np.random.Generator,
    ) -> Floats:
        """Return the log loss of each trial halfway (row 0) and at the end (row 1).

        Each trial runs `coefficients` from w − w* = `initial_error`, on `inputs` drawn with `rng`.
        """
        raise NotImplementedError

    @exclude_from_cache_key
    def get_placeholder_result(self) -> dict[str, None]:
        """Return a result without a rate."""
        return {"simulated_rate": None}

    @property
    @exclude_from_cache_key
    def duration_estimate(self) -> DurationEstimate:
        """Proportional to the number of coordinates that are drawn."""
        sample_count = self.step_count * self.batch_size * self.trial_count
        return DurationEstimate("rate check", 0.01 + sample_count * (self.stiff + self.flat) / 2e8)

    @property
    @exclude_from_cache_key
    def requirements(self) -> ResourceRequirements:
        """The kernel releases the GIL."""
        return ResourceRequirements(compiled=True)
