"""Estimates with 95% confidence intervals, and tests of their differences."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

ALPHA = 0.05


class Estimate(NamedTuple):
    """A value with a two-sided Student's t confidence interval at level 1 − `alpha`."""

    value: float
    standard_error: float  # NaN with no degree of freedom
    degrees_of_freedom: int
    resolution: float = 0  # of the metric; a lower bound on `half_width`
    alpha: float = ALPHA

    @property
    def half_width(self) -> float:
        """Half the width of the interval, or NaN with no degree of freedom."""
        if not self.degrees_of_freedom:
            return math.nan
        quantile = float(stdtrit(self.degrees_of_freedom, 1 - self.alpha / 2))
        return max(self.resolution, quantile * self.standard_error)

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and the upper confidence limit."""
        return self.value - self.half_width, self.value + self.half_width

    def compare_to(self, threshold: float) -> int:
        """Return +1 or −1 if the whole interval lies above or below `threshold`, else 0."""
        gap = self.value - threshold
        return int(np.sign(gap)) if abs(gap) > self.half_width * (1 + 1e-6) else 0

    def is_within(self, margin: float) -> bool:
        """Return whether the whole interval lies within ±`margin`."""
        return abs(self.value) + self.half_width <= margin

    def negate(self) -> "Estimate":
        """Return the estimate of the negated quantity."""
        return self._replace(value=-self.value)


def compute_sample_std(values: Sequence[float]) -> float:
    """Return the sample standard deviation of `values`, or NaN for fewer than two."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def estimate_mean(values: Sequence[float], resolution: float = 0) -> Estimate:
    """Return the mean of `values`, which are multiples of `resolution` if that is nonzero."""
    count = len(values)
    # Counts that agree by chance have no variance, but rounding to whole samples alone gives this.
    deviation = max(compute_sample_std(values), resolution / math.sqrt(6))
    return Estimate(float(np.mean(values)), deviation / math.sqrt(count), count - 1, resolution)


def estimate_paired_difference(
    first: Sequence[float], second: Sequence[float], resolution: float = 0
) -> Estimate:
    """Return the mean of the elementwise difference `first` − `second`."""
    return estimate_mean(np.subtract(first, second).tolist(), resolution)


def compute_ratio_interval(
    numerators: Sequence[float],
    denominators: Sequence[float],
    alpha: float = ALPHA,
    resolution: float = 0,
) -> tuple[float, float]:
    """Return Fieller's 1 − `alpha` confidence interval for the ratio of two paired means.

    It holds each ratio r for which a t-test accepts a mean of 0 for numerator − r·denominator.
    It is (−inf, inf) if the denominator's interval holds 0, and NaN for a single pair.
    """
    if (count := len(numerators)) < 2:
        return math.nan, math.nan
    numerator, numerator_error, *_ = estimate_mean(numerators, resolution)
    denominator, denominator_error, *_ = estimate_mean(denominators, resolution)
    quantile = float(stdtrit(count - 1, 1 - alpha / 2))
    if abs(denominator) <= quantile * denominator_error:
        return -math.inf, math.inf
    ratio, scale = numerator / denominator, (quantile / denominator) ** 2
    covariance = float(np.cov(numerators, denominators)[0, 1]) / count
    # The coefficients of a·x² + 2b·x = c, in the offset x from `ratio`.
    a = 1 - scale * denominator_error**2
    b = scale * (covariance - ratio * denominator_error**2)
    c = scale * (numerator_error**2 - 2 * ratio * covariance + (ratio * denominator_error) ** 2)
    root, min_offset = math.sqrt(max(0, b * b + a * c)), resolution / abs(denominator)
    return ratio - max(min_offset, (root + b) / a), ratio + max(min_offset, (root - b) / a)


def apply_holm_correction[Key](
    family: Mapping[Key, Estimate], null: float = 0
) -> dict[Key, Estimate]:
    """Return `family` with intervals whose familywise rate of wrongly excluding `null` is 5%.

    The most significant of m estimates gets an alpha of 5%/m, the next 5%/(m − 1), and so on.
    Once an interval holds `null`, the rest keep its alpha.
    """

    def compute_significance(key: Key) -> float:
        estimate = family[key]._replace(alpha=ALPHA / len(family))
        return abs(estimate.value - null) / (estimate.half_width or math.ulp(0))

    corrected, remaining_count = {}, len(family)
    for key in sorted(family, key=compute_significance, reverse=True):
        corrected[key] = family[key]._replace(alpha=ALPHA / remaining_count)
        remaining_count -= abs(corrected[key].compare_to(null))
    return {key: corrected[key] for key in family}


def fit_slope(kappas: Sequence[float], rates: Sequence[float]) -> Estimate:
    """Return the least-squares slope of log(1/`rates`) on log(`kappas`)."""
    from scipy.stats import linregress  # takes half a second, and only linear regression needs it

    fit, degrees_of_freedom = linregress(np.log(kappas), -np.log(rates)), len(kappas) - 2
    standard_error = float(fit.stderr) if degrees_of_freedom else math.nan
    return Estimate(float(fit.slope), standard_error, degrees_of_freedom)
