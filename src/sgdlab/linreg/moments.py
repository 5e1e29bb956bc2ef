"""The linear map M that advances the second moments of (e, s) by one step, where e = w − w*.

docs/linear-regression.md derives it.
"""

import numpy as np

from sgdlab.linreg.distributions import Distribution, Floats
from sgdlab.optim.coefficients import require


def compute_moment_increment(
    coefficients: Floats, distribution: Distribution, batch_size: float
) -> Floats:
    """Return M − I for each row of `coefficients`, on `distribution` at `batch_size`.

    M acts on (e₁², e₁s₁, s₁², e₂², e₂s₂, s₂²). Low convergence rates are far below 1, so the
    identity is subtracted analytically, before any rounding.
    """
    require(batch_size >= 1, "batch_size", batch_size, "at least 1")
    decay, gain, direct, through = coefficients.T
    curvature = distribution.curvature
    noise = distribution.gradient_noise / batch_size
    # A gradient g changes (e, s) by (−step_size·g, gain·g).
    step_size = direct + through * gain
    noise_response = np.stack([step_size**2, -step_size * gain, gain**2], axis=-1)
    increment = np.zeros((len(coefficients), 6, 6))
    for i, h in enumerate(curvature):
        # The mean step is (e, s) ← (e, s) + (p·e + q·s, r·e + t·s).
        p, q, r, t = -step_size * h, -through * decay, gain * h, decay - 1
        block = [
            [p * (2 + p), 2 * (1 + p) * q, q**2],
            [(1 + p) * r, p + t + p * t + q * r, q * (1 + t)],
            [r**2, 2 * r * (1 + t), t * (2 + t)],
        ]
        rows = slice(3 * i, 3 * i + 3)
        increment[:, rows, rows] = np.moveaxis(np.array(block), -1, 0)
        increment[:, rows, ::3] += noise_response[:, :, None] * noise[i]
    return increment


def compute_rates(
    coefficients: Floats, distribution: Distribution, batch_size: float = 1
) -> Floats:
    """Return the convergence rate of each row of `coefficients`, on `distribution` at `batch_size`.

    The rate is −log of the spectral radius of M.
    """
    shifts = np.linalg.eigvals(compute_moment_increment(coefficients, distribution, batch_size))
    growth = (2 * shifts.real + np.abs(shifts) ** 2).max(axis=-1)  # |1 + shift|² − 1
    with np.errstate(divide="ignore"):
        return np.asarray(-np.log1p(np.maximum(growth, -1)) / 2)
