"""The tests of claims about linear regression."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from sgdlab.report.page import Finding
from sgdlab.reproduction.verdicts import (
    check_presence,
    combine_signs,
    format_estimate,
    format_no_verdict,
    select_built_in,
)
from sgdlab.results.linear import SEARCHES, LinearResults
from sgdlab.results.replay import ReplayResults
from sgdlab.results.statistics import Estimate, apply_holm_correction, estimate_mean

# Halfway between the slopes of 1/rate ∝ κ and 1/rate ∝ √κ.
SLOPE_THRESHOLD = 0.75
# Below this, constant factors outweigh the difference between κ and √κ.
LARGE_KAPPA = 1024
PAPERS_DISTRIBUTIONS = ("gaussian", "discrete")
TWO_DIRECTIONS_TEXT = "one stiff and one flat direction"


def get_acceleration_threshold(kappa: int) -> float:
    """Return the gain over SGD above which an optimizer accelerates at `kappa`."""
    return float(kappa ** (1 - SLOPE_THRESHOLD))


def _check_kappas(kappas: Iterable[int]) -> str | None:
    """Return the text that replaces a verdict if too few of `kappas` are large."""
    if sum(kappa >= LARGE_KAPPA for kappa in kappas) < 3:
        return format_no_verdict(f"a slope needs three values of κ from {LARGE_KAPPA:,} up")
    return None


def _check_inputs(results: LinearResults, *required: str) -> str | None:
    """Return the text that replaces a verdict if an optimizer or distribution is absent."""
    metadata = results.metadata
    optimizers = select_built_in(metadata, metadata.linear_optimizers)
    return check_presence(required, optimizers + metadata.exact_distributions)


def _describe_slope_scale(results: LinearResults) -> str:
    kappas = results.metadata.slope_kappas
    return f"exact, at the optimum, κ from {kappas[0]:,} to {kappas[-1]:,}"


def _decide_slopes(fits: list[Estimate | None], accelerates: bool) -> str:
    """Return the verdict that all `fits` exceed SLOPE_THRESHOLD, or are below it if `accelerates`.

    A fit of None, from a run that diverged, contradicts the claim.
    """
    expected_sign = -1 if accelerates else 1
    corrected_fits = apply_holm_correction(dict(enumerate(filter(None, fits))), SLOPE_THRESHOLD)
    signs = [fit.compare_to(SLOPE_THRESHOLD) * expected_sign for fit in corrected_fits.values()]
    return combine_signs(signs + [-1] * fits.count(None))


class SlopeTest(NamedTuple):
    """`optimizer` needs steps in proportion to κ, or to √κ if it `accelerates`."""

    optimizer: str
    accelerates: bool = False

    def evaluate(self, results: LinearResults) -> Finding:
        """Return the finding from the exact slopes in `results`."""
        scale = f"{_describe_slope_scale(results)}; {TWO_DIRECTIONS_TEXT}"
        no_verdict = _check_inputs(results, self.optimizer, *PAPERS_DISTRIBUTIONS)
        if no_verdict := no_verdict or _check_kappas(results.metadata.slope_kappas):
            return Finding(no_verdict, scale)
        evidence = [
            f"{SEARCHES[search]}: "
            + ", ".join(
                f"{format_estimate(results.fit_slope(search, name, self.optimizer), '.2f')} {name}"
                for name in results.get_distributions(search)
                if name in (*PAPERS_DISTRIBUTIONS, "decoupled")
            )
            for search in ("exact", "wide", "sources")
        ]
        fits = [results.fit_slope("exact", name, self.optimizer) for name in PAPERS_DISTRIBUTIONS]
        return Finding(_decide_slopes(fits, self.accelerates), scale, evidence)

    def evaluate_replay(self, replay: ReplayResults) -> Finding:
        """Return the finding in `replay` on gaussian, for which alone slopes are published."""
        if (cell := ("gaussian", self.optimizer)) not in replay.linreg:
            return Finding(format_no_verdict(f"the replay lacks {self.optimizer} on gaussian"))
        kappas, slopes = list(replay.get_steps(*cell).columns), replay.fit_slopes(*cell)
        scale = f"{replay.linreg_scale_text}; κ from {kappas[0]:,} to {kappas[-1]:,}"
        if departures := replay.get_departures("linreg")["gaussian"][self.optimizer]:
            scale += f"; departs from their runs in: {', '.join(departures)}"
        fit = None if slopes is None else estimate_mean(list(slopes))
        no_verdict = _check_kappas(kappas) or (
            fit and not fit.degrees_of_freedom and format_no_verdict("one seed")
        )
        verdict = no_verdict or _decide_slopes([fit], self.accelerates)
        return Finding(verdict, scale, [f"gaussian: slope {format_estimate(fit, '.2f')}"])


class DirectionSlopeTest(NamedTuple):
    """`optimizer` needs steps in proportion to κ if several directions have high curvature."""

    optimizer: str

    def evaluate(self, results: LinearResults) -> Finding:
        """Return the finding from the slopes in more than two dimensions in `results`."""
        scale = f"{_describe_slope_scale(results)}; Gaussian inputs"
        fits = {
            (stiff, flat): results.fit_direction_slope(stiff, flat, optimizer)
            for stiff, flat, optimizer in results.directions
            if optimizer == self.optimizer
        }
        multi_stiff_fits = [fit for (stiff, _), fit in fits.items() if stiff > 1]
        no_verdict = _check_inputs(results, self.optimizer)
        if no_verdict := no_verdict or _check_kappas(results.metadata.slope_kappas):
            return Finding(no_verdict, scale)
        if not multi_stiff_fits:
            return Finding(format_no_verdict("exact.directions has no such case"), scale)
        evidence = [
            f"{stiff} stiff + {flat} flat: slope {format_estimate(fit, '.2f')}"
            for (stiff, flat), fit in fits.items()
        ]
        return Finding(_decide_slopes(multi_stiff_fits, accelerates=False), scale, evidence)


class GainTest(NamedTuple):
    """`optimizer` accelerates over SGD at the largest batch size, and not at batch 1."""

    optimizer: str

    def evaluate(self, results: LinearResults) -> Finding:
        """Return the finding from the exact gains in `results`."""
        metadata = results.metadata
        scale = f"exact, at the optimum, κ = {metadata.focus_kappa:,}; {TWO_DIRECTIONS_TEXT}"
        if no_verdict := _check_inputs(results, "sgd", self.optimizer, *PAPERS_DISTRIBUTIONS):
            return Finding(no_verdict, scale)
        if metadata.focus_kappa < LARGE_KAPPA:
            return Finding(format_no_verdict(f"it needs a κ of {LARGE_KAPPA:,} or more"), scale)
        # A batch of B gains at most about B, and momentum at most about √κ.
        min_batch_size = math.ceil(math.sqrt(metadata.focus_kappa))
        threshold = get_acceleration_threshold(metadata.focus_kappa)
        evidence, signs = [], []
        for name in PAPERS_DISTRIBUTIONS:
            gain = results.compute_gain(name, self.optimizer)
            if 1 not in gain or gain.index[-1] < min_batch_size:
                reason = f"it needs batch 1, and one of {min_batch_size} or more"
                return Finding(format_no_verdict(reason), scale)
            single_sample_gain, minibatch_gain = gain.iloc[0], gain.iloc[-1]
            evidence.append(
                f"{name}: {single_sample_gain:.1f}× SGD's rate at batch 1, "
                f"{minibatch_gain:.1f}× at {gain.index[-1]}"
            )
            signs.append(1 if single_sample_gain < threshold < minibatch_gain else -1)
        evidence.append(f"a gain above {threshold:.1f}× counts as acceleration")
        return Finding(combine_signs(signs), scale, evidence)
