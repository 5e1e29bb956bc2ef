"""The single definition of SGD, heavy ball, Nesterov and Accelerated SGD.

All four are linear optimizers: the same recursion on a buffer s that is initialized to zero,

    s ← decay·s + gain·g
    w ← w − direct·g − through·s

Each coefficient rule is named after its optimizer, and raises ValueError for an argument that is
out of range.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

DEFAULT_KAPPA, DEFAULT_XI, DEFAULT_SMALL_CONST = 1000.0, 10.0, 0.7


class Coefficients(NamedTuple):
    """One step of a linear optimizer: s ← decay·s + gain·g, then w ← w − direct·g − through·s."""

    decay: float
    gain: float
    direct: float
    through: float


# Maps hyperparameters, passed by keyword, to coefficients.
CoefficientRule = Callable[..., Coefficients]


def require(condition: bool, name: str, value: object, constraint: str) -> None:
    """Unless `condition`, raise a ValueError: the `value` of `name` violates `constraint`."""
    if not condition:
        raise ValueError(f"{name} is {value}, but must be {constraint}")


def require_non_negative(name: str, value: float) -> None:
    """Raise a ValueError unless the `value` of the argument `name` is finite and at least 0."""
    require(0 <= value < math.inf, name, value, "finite and at least 0")


def _require_valid_momentum(momentum: float) -> None:
    require(0 <= momentum < 1, "momentum", momentum, "at least 0 and below 1")


def sgd(lr: float) -> Coefficients:
    """Return the coefficients of plain SGD with the learning rate `lr`."""
    require_non_negative("lr", lr)
    return Coefficients(decay=0.0, gain=0.0, direct=lr, through=0.0)


def heavy_ball(lr: float, momentum: float) -> Coefficients:
    """Return the coefficients of heavy ball with the learning rate `lr` and `momentum`."""
    require_non_negative("lr", lr)
    _require_valid_momentum(momentum)
    return Coefficients(decay=momentum, gain=1.0, direct=0.0, through=lr)


def nesterov(lr: float, momentum: float) -> Coefficients:
    """Return the coefficients of Nesterov's method with the learning rate `lr` and `momentum`."""
    require_non_negative("lr", lr)
    _require_valid_momentum(momentum)
    return Coefficients(decay=momentum, gain=1.0, direct=lr, through=lr * momentum)


def accelerated_sgd(
    lr: float,
    kappa: float = DEFAULT_KAPPA,
    xi: float = DEFAULT_XI,
    small_const: float = DEFAULT_SMALL_CONST,
) -> Coefficients:
    """Return the coefficients of `AccSGD` with `lr`, `kappa`, `xi` and `small_const`.

    The buffer is w − w̄, the offset from the running average.
    """
    require_non_negative("lr", lr)
    require(1 <= kappa < math.inf, "kappa", kappa, "finite and at least 1")
    max_xi = math.sqrt(kappa)
    if not 0 < xi <= max_xi * (1 + 1e-12):  # kappa ** 0.5 can round above sqrt(kappa)
        raise ValueError(f"xi is {xi}, but must be above 0 and at most sqrt(kappa) = {max_xi:g}")
    require(0 < small_const <= 1, "small_const", small_const, "above 0 and at most 1")
    beta = small_const**2 * xi / kappa
    zeta = small_const / (small_const + beta)
    return Coefficients(
        decay=zeta * (1 - beta),
        gain=zeta * lr * (small_const * xi - 1),
        direct=lr,
        through=beta / small_const,
    )
