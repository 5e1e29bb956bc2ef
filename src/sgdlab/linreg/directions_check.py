"""Checks the exact rate in more than two dimensions by simulation."""

import numpy as np

from sgdlab.linreg.distributions import Distribution, Floats
from sgdlab.linreg.rate_check import RateCheckTask
from sgdlab.optim.coefficients import Coefficients


class DirectionsCheckTask(RateCheckTask):
    """A rate check on Gaussian inputs with `stiff` and `flat` directions, at batch size 1."""

    def simulate_log_losses(
        self,
        coefficients: Coefficients,
        inputs: Distribution,
        initial_error: Floats,
        rng: np.random.Generator,
    ) -> Floats:
        """Implement `RateCheckTask.simulate_log_losses` with a kernel for any dimension."""
        from sgdlab.linreg.gaussian_kernel import simulate_gaussian_losses  # imports numba

        initial_errors = np.tile(initial_error, (self.trial_count, 1))
        return np.log(
            simulate_gaussian_losses(coefficients, inputs, initial_errors, rng, self.step_count)
        )
