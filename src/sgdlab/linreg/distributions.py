"""The input distributions. Sampling and the exact moments share one definition."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sgdlab.optim.coefficients import require
from sgdlab.utils.errors import format_choices

Floats = NDArray[np.float64]

# Above this condition number, convergence rates are below the rounding error of float64.
MAX_CONDITION_NUMBER = 2.0**32


@dataclass(frozen=True)
class Distribution:
    """The input a is a uniformly drawn row of `patterns`; if `normal`, each entry times N(0, 1).

    The two entries represent the stiff and the flat directions. `direction_counts` gives the number
    of independent directions of each kind.
    """

    patterns: Floats
    normal: bool
    direction_counts: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        """The simulated loss needs E[a₁a₂] = 0, and the exact one E[a₁³a₂] = E[a₁a₂³] = 0 too."""
        if self.patterns.ndim != 2 or self.patterns.shape[1] != 2 or not self.curvature.all():
            raise ValueError("a distribution needs rows of two entries, each with nonzero variance")
        a1, a2 = self.patterns.T
        terms = a1 * a2 * np.array([np.ones_like(a1), a1**2, a2**2])
        if not self.normal and (abs(terms.sum(1)) > 1e-12 * abs(terms).sum(1)).any():
            raise ValueError(
                "the distribution's two inputs are correlated, but the losses and rates hold only "
                "for a diagonal Hessian, and E[a₁³a₂] = E[a₁a₂³] = 0: give each row (x, y) a "
                "row (x, −y)"
            )

    @property
    def curvature(self) -> Floats:
        """hᵢ = E[aᵢ²], the diagonal of the Hessian."""
        return np.asarray(np.mean(self.patterns**2, axis=0))

    @property
    def fourth_moments(self) -> Floats:
        """Qᵢⱼ = E[aᵢ²aⱼ²]."""
        squares = self.patterns**2
        kurtosis = 3 if self.normal else 1
        return np.asarray(squares.T @ squares / len(squares) * (1 + (kurtosis - 1) * np.eye(2)))

    @property
    def gradient_noise(self) -> Floats:
        """N, where Var(gᵢ) = Σⱼ Nᵢⱼ·E[eⱼ²] for one sample, and eⱼ is one direction of kind j."""
        h = self.curvature
        from_other_directions = np.outer(h, h * np.subtract(self.direction_counts, 1))
        return np.asarray(self.fourth_moments - np.diag(h**2) + from_other_directions)

    @property
    def condition_number(self) -> float:
        """The condition number of the Hessian."""
        return float(self.curvature.max() / self.curvature.min())

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` inputs drawn with `rng`, one in each row."""
        rows = self.patterns[rng.integers(len(self.patterns), size=count)]
        return rows * rng.standard_normal(rows.shape) if self.normal else rows


# name: (a function from κ to `patterns`, `normal`)
DISTRIBUTIONS: dict[str, tuple[Callable[[float], list[list[float]]], bool]] = {
    "gaussian": (lambda kappa: [[1, kappa**-0.5]], True),
    "discrete": (lambda kappa: [[1, 0], [0, math.sqrt(2 / kappa)]], False),
    "discrete_printed": (lambda kappa: [[1, 0], [0, 2 / kappa]], False),
    "decoupled": (lambda kappa: [[math.sqrt(2), 0], [0, math.sqrt(2 / kappa)]], True),
}


def create_distribution(name: str, kappa: float, stiff: int = 1, flat: int = 1) -> Distribution:
    """Return the distribution `name` at `kappa`, with `stiff` and `flat` directions."""
    if name not in DISTRIBUTIONS:
        raise ValueError(f"distribution is {name!r}; {format_choices(name, DISTRIBUTIONS)}")
    if not 1 <= kappa <= MAX_CONDITION_NUMBER:
        raise ValueError(f"kappa is {kappa}, but must be from 1 to 2^32, for double precision")
    for kind, count in (("stiff", stiff), ("flat", flat)):
        require(count >= 1 and count % 1 == 0, kind, count, "an integer, at least 1")
        require(
            count == 1 or name == "gaussian", kind, count, "1 for any distribution but gaussian"
        )
    get_patterns, normal = DISTRIBUTIONS[name]
    distribution = Distribution(np.array(get_patterns(kappa), np.float64), normal, (stiff, flat))
    if distribution.condition_number > MAX_CONDITION_NUMBER * (1 + 1e-9):
        raise ValueError(
            f"{name} at kappa {kappa} has condition number "
            f"2^{math.log2(distribution.condition_number):g}, but double precision allows at most "
            "2^32"
        )
    return distribution
