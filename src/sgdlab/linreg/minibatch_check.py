"""Checks the exact rate at a batch size by simulation, in two dimensions."""

import numpy as np

from sgdlab.linreg.distributions import Distribution, Floats
from sgdlab.linreg.rate_check import RateCheckTask
from sgdlab.optim.coefficients import Coefficients


class MinibatchCheckTask(RateCheckTask):
    """A rate check with one stiff and one flat direction, at any `batch_size`."""

    def simulate_log_losses(
        self,
        coefficients: Coefficients,
        inputs: Distribution,
        initial_error: Floats,
        rng: np.random.Generator,
    ) -> Floats:
        """Implement `RateCheckTask.simulate_log_losses` with the grid search's kernel."""
        from sgdlab.linreg.simulation import simulate_runs  # imports numba

        log_losses = simulate_runs(
            np.array([coefficients]),
            inputs,
            initial_error,
            rng,
            trial_count=self.trial_count,
            step_count=self.step_count,
            batch_size=self.batch_size,
        )
        return np.array([log_losses.halfway, log_losses.final])
