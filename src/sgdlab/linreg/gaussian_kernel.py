"""The numba kernel for Gaussian inputs in any dimension, which draws every coordinate."""

import numpy as np

from sgdlab.kernels.jit import kernel
from sgdlab.linreg.distributions import Distribution, Floats
from sgdlab.optim.coefficients import Coefficients


@kernel
def _run_steps(
    coefficients: Floats,
    standard_deviations: Floats,
    errors: Floats,
    buffers: Floats,
    rng: np.random.Generator,
    step_count: int,
) -> None:
    decay, gain = coefficients[0], coefficients[1]
    direct, through = coefficients[2], coefficients[3]
    inputs = np.empty_like(standard_deviations)
    for trial in range(len(errors)):
        error, buffer = errors[trial], buffers[trial]
        for _ in range(step_count):
            residual = 0.0
            for i in range(len(inputs)):
                inputs[i] = standard_deviations[i] * rng.standard_normal()
                residual += inputs[i] * error[i]
            for i in range(len(inputs)):
                gradient = residual * inputs[i]
                buffer[i] = decay * buffer[i] + gain * gradient
                error[i] -= direct * gradient + through * buffer[i]


def simulate_gaussian_losses(
    coefficients: Coefficients,
    distribution: Distribution,
    initial_errors: Floats,
    rng: np.random.Generator,
    step_count: int,
) -> Floats:
    """Return the loss of each trial halfway (row 0) and after `step_count` steps (row 1).

    A trial runs `coefficients` from w − w* = `initial_errors[trial]` at batch size 1, on samples
    that `rng` draws from `distribution`.
    """
    coefficient_array = np.array(coefficients, np.float64)
    variances = np.repeat(distribution.curvature, distribution.direction_counts)
    errors, buffers, losses = initial_errors.copy(), np.zeros_like(initial_errors), []
    for length in (step_count // 2, step_count - step_count // 2):
        _run_steps(coefficient_array, np.sqrt(variances), errors, buffers, rng, length)
        losses.append((variances * errors**2).sum(axis=1) / 2)
    return np.array(losses)
