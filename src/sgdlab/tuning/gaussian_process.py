"""A Gaussian process over the completed trials, with expected improvement as its acquisition."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The kernel is the combination of these values with the highest marginal likelihood.
STEP_LENGTH_SCALES = (0.8, 1.6)  # along the log of the effective step size
OTHER_LENGTH_SCALES = (3, 6)
NOISE_VARIANCES = (0.002, 0.01, 0.04, 0.2)
# The correlation of two trials that differ only in their epochs or in one categorical value.
CATEGORY_CORRELATION = 0.8
# The prior mean is this many standard deviations worse than the mean of the observations.
PRIOR_MEAN_OFFSET = 0.3


class Inputs(NamedTuple):
    """The inputs of the Gaussian process for several trials."""

    points: Floats  # [trial, continuous coordinate]
    categories: NDArray[np.int64]  # [trial, categorical feature]


def concatenate_inputs(parts: list[Inputs]) -> Inputs:
    """Return the trials of all `parts`, in order."""
    return Inputs(np.vstack([p.points for p in parts]), np.vstack([p.categories for p in parts]))


def transform_scores(scores: Floats) -> Floats:
    """Return log1p of each of `scores`' scaled gap to the minimum.

    The gaps are clipped so that outliers and diverged trials do not dominate the fit.
    """
    if not (is_finite := np.isfinite(scores)).any():
        return np.ones_like(scores)
    gaps = scores - scores.min()
    positive_gaps = gaps[is_finite & (gaps > 0)]
    typical_gap = np.quantile(positive_gaps, 0.25) if len(positive_gaps) else 1
    scale = max(typical_gap, 0.05 * abs(scores.min()))
    return np.asarray(np.log1p(np.minimum(gaps / scale, 6)))


class MaternKernel(NamedTuple):
    """The Matérn 5/2 kernel, times `CATEGORY_CORRELATION` for each category that differs."""

    step_length_scale: float
    other_length_scale: float
    noise_variance: float

    def compute_cross_covariance(self, first: Inputs, second: Inputs) -> Floats:
        """Return the covariance of each trial in `first` with each in `second`."""
        other_count = first.points.shape[1] - 1
        length_scales = [self.step_length_scale, *[self.other_length_scale] * other_count]
        offsets = (first.points[:, None] - second.points) / length_scales
        distance = np.sqrt(5 * np.square(offsets).sum(2))
        mismatch_count = (first.categories[:, None] != second.categories).sum(2)
        matern = (1 + distance + distance**2 / 3) * np.exp(-distance)
        return np.asarray(matern * CATEGORY_CORRELATION**mismatch_count)

    def compute_covariance(self, inputs: Inputs) -> Floats:
        """Return the covariance matrix of noisy observations at `inputs`."""
        noise = self.noise_variance * np.eye(len(inputs.points))
        return self.compute_cross_covariance(inputs, inputs) + noise


class GaussianProcess:
    """The posterior given the observed `values` at `inputs`. Lower values are better."""

    def __init__(self, inputs: Inputs, values: Floats) -> None:
        self._inputs = inputs
        self._values = values - values.mean() - PRIOR_MEAN_OFFSET * values.std()
        combinations = product(STEP_LENGTH_SCALES, OTHER_LENGTH_SCALES, NOISE_VARIANCES)
        self._kernel = max(map(MaternKernel._make, combinations), key=self._compute_log_likelihood)
        self._precision = np.linalg.inv(self._kernel.compute_covariance(inputs))

    def _compute_log_likelihood(self, kernel: MaternKernel) -> float:
        """Return the log marginal likelihood at the optimal signal variance, up to constants."""
        covariance = kernel.compute_covariance(self._inputs)
        quadratic_form = self._values @ np.linalg.solve(covariance, self._values)
        log_determinant = float(np.linalg.slogdet(covariance)[1])
        return -len(covariance) * math.log(quadratic_form + 1e-12) - log_determinant

    def predict(self, inputs: Inputs) -> tuple[Floats, Floats]:
        """Return the posterior mean (minus the prior mean) and standard deviation at `inputs`."""
        cross_covariance = self._kernel.compute_cross_covariance(inputs, self._inputs)
        weights = cross_covariance @ self._precision
        signal_variance = self._values @ self._precision @ self._values / len(self._values)
        variance = signal_variance * (1 - (weights * cross_covariance).sum(1))
        return weights @ self._values, np.sqrt(np.maximum(variance, 1e-18))

    def compute_expected_improvement(self, candidates: Inputs, incumbents: Inputs) -> Floats:
        """Return each of `candidates`' expected improvement on the best mean of `incumbents`."""
        mean, std = self.predict(candidates)
        z_scores = (self.predict(incumbents)[0].min() - mean) / std
        cdf = np.array([math.erfc(-z / math.sqrt(2)) / 2 for z in z_scores])
        pdf = np.exp(-(z_scores**2) / 2) / math.sqrt(math.tau)
        return np.asarray(std * (z_scores * cdf + pdf))

    def add_pending(self, inputs: Inputs) -> None:
        """Observe the posterior mean at `inputs`, so that the next proposal lies elsewhere."""
        self._values = np.append(self._values, self.predict(inputs)[0])
        self._inputs = concatenate_inputs([self._inputs, inputs])
        self._precision = np.linalg.inv(self._kernel.compute_covariance(self._inputs))
