"""The numba kernel of the replay: descent on fixed samples, in the dtype of its arguments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgdlab.kernels.jit import inlined, kernel, set_flush_denormal


@inlined
def _compute_residual_means(
    weights: NDArray[Any], rows: NDArray[Any]
) -> tuple[float, float, float, float]:
    """Return the means of r·a₁, r·a₂, r and r² over `rows`, where r is a row's residual.

    The rounding of r bounds the loss from below, and so affects the rate. The sums are in float64,
    which is closer to PyTorch's pairwise sums than a running sum in float32 would be.
    """
    w1, w2, bias = weights[0], weights[1], weights[2]
    sum_a1 = sum_a2 = sum_residuals = sum_squares = 0.0
    for row in range(len(rows)):
        residual = np.float64(rows[row, 0] * w1 + rows[row, 1] * w2 + bias - rows[row, 2])
        sum_a1 += residual * rows[row, 0]
        sum_a2 += residual * rows[row, 1]
        sum_residuals += residual
        sum_squares += residual * residual
    count = len(rows)
    return sum_a1 / count, sum_a2 / count, sum_residuals / count, sum_squares / count


@kernel
def run_descent(
    weights: NDArray[Any],
    coefficients: NDArray[Any],
    fixed_rows: NDArray[Any],
    fresh_rows: NDArray[Any],
    has_bias: bool,
    loss_scale: float,
    losses: NDArray[np.float64],
) -> None:
    """Train `weights` in place with `coefficients`, and fill `losses` with those on `fixed_rows`.

    A row is (a₁, a₂, b). A step uses its row of `fresh_rows` if there is one, and otherwise all of
    `fixed_rows`. The gradient is that of `loss_scale` times half the mean squared error. The third
    weight is trained only if `has_bias`.
    """
    was_flushing = set_flush_denormal(True)
    decay, gain = coefficients[0], coefficients[1]
    direct, through = coefficients[2], coefficients[3]
    buffer, gradient = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(len(losses)):
        means = _compute_residual_means(weights, fixed_rows)
        losses[step] = means[3]
        if step < len(fresh_rows):
            means = _compute_residual_means(weights, fresh_rows[step : step + 1])
        for i in range(3 if has_bias else 2):
            gradient[i] = loss_scale * means[i]
            buffer[i] = decay * buffer[i] + gain * gradient[i]
            weights[i] -= direct * gradient[i] + through * buffer[i]
    set_flush_denormal(was_flushing)
