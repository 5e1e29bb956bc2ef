"""The public functions of the exact analysis: the expected loss and its convergence rate."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sgdlab.linreg.distributions import Floats, create_distribution
from sgdlab.linreg.moments import compute_moment_increment, compute_rates
from sgdlab.optim.built_in import COEFFICIENT_RULES
from sgdlab.optim.coefficients import require
from sgdlab.utils.errors import format_choices


def _compute_coefficient_row(optimizer: Any, hyperparameters: Mapping[str, float]) -> Floats:
    rule = COEFFICIENT_RULES.get(optimizer) or getattr(optimizer, "coefficients", None)
    if rule is None:
        raise ValueError(
            f"optimizer is {optimizer!r}; {format_choices(optimizer, COEFFICIENT_RULES)}, or a "
            "class with coefficients"
        )
    return np.array([rule(**hyperparameters)], np.float64)


def expected_rate(
    optimizer: Any,
    settings: Mapping[str, float],
    distribution: str,
    kappa: float,
    batch_size: float = 1,
    stiff: int = 1,
    flat: int = 1,
) -> float:
    """Return the rate r at which the expected loss falls like exp(−r·t); negative if it grows.

    Args:
        optimizer: "sgd", "hb", "nag", "asgd", or a class with `coefficients`.
        settings: the optimizer's hyperparameters.
        distribution: the name of the input distribution.
        kappa: the distribution's parameter κ.
        batch_size: the samples in a step. `math.inf` gives exact gradients.
        stiff, flat: for Gaussian inputs, the numbers of directions of variance 1 and 1/κ.

    >>> round(expected_rate("hb", {"lr": 0.1, "momentum": 0.8}, "gaussian", 256), 6)
    0.003931
    """
    inputs = create_distribution(distribution, kappa, stiff, flat)
    coefficients = _compute_coefficient_row(optimizer, settings)
    return float(compute_rates(coefficients, inputs, batch_size)[0])


def expected_loss(
    optimizer: Any,
    settings: Mapping[str, float],
    distribution: str,
    kappa: float,
    steps: int,
    batch_size: float = 1,
    start: Sequence[float] = (1.0, 1.0),
    stiff: int = 1,
    flat: int = 1,
) -> float:
    """Return E[f(w)] after `steps` steps from w − w* = `start`, where f(w) = E[(⟨w, a⟩ − b)²] / 2.

    `start` has a number for each direction, the stiff ones first, or one for each of the two kinds.
    The other arguments are those of `expected_rate`.
    """
    require(steps >= 0, "steps", steps, "at least 0")
    inputs = create_distribution(distribution, kappa, stiff, flat)
    require(len(start) in (2, stiff + flat), "start", start, "of length 2 or stiff + flat")
    squares_by_kind = np.split(np.square(start), [1 if len(start) == 2 else int(stiff)])
    coefficients = _compute_coefficient_row(optimizer, settings)
    step_matrix = np.eye(6) + compute_moment_increment(coefficients, inputs, batch_size)[0]
    with np.errstate(over="ignore", invalid="ignore"):
        initial_squares = [squares.mean() for squares in squares_by_kind]
        final_squares = np.linalg.matrix_power(step_matrix, steps)[::3, ::3] @ initial_squares
        loss = float(final_squares @ (inputs.curvature * inputs.direction_counts) / 2)
    return math.inf if math.isnan(loss) else loss
