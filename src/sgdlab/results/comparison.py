"""Rankings and gains of the optimizers of one problem, from differences on paired seeds."""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from sgdlab.results.problem import ProblemResults
from sgdlab.results.statistics import (
    Estimate,
    apply_holm_correction,
    compute_ratio_interval,
    estimate_mean,
    estimate_paired_difference,
)
from sgdlab.results.text import DIVERGED, MISSING

GAIN_COLUMNS = [
    *("variant", "batch_size", "epochs", "optimizer", "gain_percent", "low", "high", "both_learned")
]
_RANK_COLUMNS = [
    *("optimizer", "rank", "mean", "low", "high"),
    *("difference", "difference_low", "difference_high", "standing"),
]
RANKING_COLUMNS = ["variant", *_RANK_COLUMNS, "unlearned_seeds", "metric", "mixed_versions"]
BEST, EQUIVALENT, WORSE, UNDECIDED = "best", "equivalent", "worse", "undecided"

Pair = tuple[str, str]
FinalValues = Mapping[str, list[float] | None]  # by optimizer, then by seed; None has no value


def estimate_differences(
    final_values: FinalValues, pairs: Iterable[Pair], resolution: float = 0
) -> dict[Pair, Estimate]:
    """Return first − second for each of `pairs` with both values, corrected as one family."""
    return apply_holm_correction(
        {
            (first, second): estimate_paired_difference(first_values, second_values, resolution)
            for first, second in pairs
            if (first_values := final_values[first]) and (second_values := final_values[second])
        }
    )


def rank_optimizers(
    final_values: FinalValues,
    margin: float,
    resolution: float = 0,
    sign: int = 1,
    missing: Collection[str] = (),
) -> list[dict[str, Any]]:
    """Return a row for each optimizer, best first, with its difference from the best.

    The correction covers every pair, since any optimizer could have been the best. `margin` is
    the equivalence margin, and `sign` is −1 if higher is better. The optimizers in `missing` have
    no value but did not diverge: they get no rank, and precede those that diverged.
    """
    means = {
        name: sign * np.mean(values) if values else math.inf
        for name, values in final_values.items()
    }
    order = sorted(final_values, key=lambda name: (means[name], name not in missing))
    differences, rows = estimate_differences(final_values, combinations(order, 2), resolution), []
    for name in order:
        rank = 1 + sum(mean < means[name] for mean in means.values())
        row: list[Any] = [name, rank + len(missing), DIVERGED, *[None] * 5, DIVERGED]
        if name in missing:
            row[1:] = None, MISSING, *[None] * 5, MISSING
        elif values := final_values[name]:
            mean = estimate_mean(values, resolution)
            row[1:] = rank, mean.value, *mean.interval, 0, 0, 0, BEST
        if final_values[name] and name != order[0]:
            difference = differences[order[0], name].negate()
            row[5:] = difference.value, *difference.interval, _get_standing(difference, margin)
        rows.append(dict(zip(_RANK_COLUMNS, row, strict=True)))
    return rows


def _get_standing(difference: Estimate, margin: float) -> str:
    if difference.is_within(margin):
        return EQUIVALENT
    return WORSE if difference.compare_to(0) else UNDECIDED


def build_ranking_table(results: ProblemResults) -> pd.DataFrame:
    """Return RANKING_COLUMNS for each cell of `results`, by the headline column."""
    rows, column = [], results.metadata.presentation.headline
    sign, resolution = results.metadata.get_sign(column), results.get_resolution(column)
    for variant in results.metadata.variants:
        final_values = results.get_final_values_by_optimizer(variant, column)
        means = [sign * float(np.mean(values)) for values in final_values.values() if values]
        margin = results.get_margin(column, sign * min(means, default=0))
        missing = [
            name
            for name, values in final_values.items()
            if not (values or results.has_diverged(variant, name))
        ]
        mixed_versions = results.find_mixed_versions(variant)
        for row in rank_optimizers(final_values, margin, resolution, sign, missing):
            optimizer = row["optimizer"]
            row["unlearned_seeds"] = results.get_learned_flags(variant, optimizer).count(False)
            row["mixed_versions"] = ", ".join(
                f"{library} {version}"
                for library, versions in mixed_versions.items()
                for version, optimizers in versions.items()
                if optimizer in optimizers
            )
            rows.append({"variant": variant, **row, "metric": column})
    return pd.DataFrame(rows, columns=RANKING_COLUMNS)


def compute_gains(
    final_values: FinalValues, reference: str, resolution: float = 0, sign: int = 1
) -> dict[str, tuple[float, float, float]]:
    """Return each optimizer's (gain, low, high), in percent of the mean of `reference`.

    `sign` is −1 if higher is better. The intervals are Fieller's, at the levels that Holm's
    procedure gives the paired differences.
    """
    reference_values = final_values.get(reference)
    if not reference_values or not (magnitude := _compute_magnitude(reference_values)):
        return {}
    denominators = (np.sign(np.mean(reference_values)) * np.array(reference_values)).tolist()
    pairs = [(reference, name) for name in final_values if name != reference]
    percentages = {}
    for (_, name), difference in estimate_differences(final_values, pairs, resolution).items():
        gaps = (sign * (np.array(reference_values) - np.array(final_values[name]))).tolist()
        low, high = compute_ratio_interval(gaps, denominators, difference.alpha, resolution)
        percentages[name] = 100 * float(np.mean(gaps)) / magnitude, 100 * low, 100 * high
    return percentages


def build_gain_table(results: ProblemResults) -> pd.DataFrame:
    """Return GAIN_COLUMNS: each optimizer's improvement on the reference, at each batch size."""
    metadata, rows = results.metadata, []
    column, reference = metadata.presentation.headline, metadata.reference
    resolution, sign = results.get_resolution(column), metadata.get_sign(column)
    for variant in _select_batch_size_series(results):
        final_values = results.get_final_values_by_optimizer(variant, column)
        percentages = compute_gains(final_values, reference, resolution, sign)
        sizes = metadata.variants[variant].batch_size, metadata.variants[variant].epochs
        for name in (name for name in final_values if name != reference):
            both_learned = all(results.has_learned(variant, each) for each in (name, reference))
            rows.append([variant, *sizes, name, *percentages.get(name, [None] * 3), both_learned])
    return pd.DataFrame(rows, columns=GAIN_COLUMNS).astype(dict.fromkeys(GAIN_COLUMNS[4:7], float))


def _compute_magnitude(values: list[float]) -> float:
    """Return |mean|, or 0 if it is within two standard errors of 0 and so cannot be a divisor."""
    mean = estimate_mean(values)
    return 0 if abs(mean.value) <= 2 * mean.standard_error else abs(mean.value)


def _select_batch_size_series(results: ProblemResults) -> list[str]:
    """Return the largest set of tuned variants that differ only in batch size, if it has two."""
    groups: dict[str, dict[int, str]] = {}
    for name, variant in results.metadata.variants.items():
        if not variant.untuned and (name, results.metadata.reference) in results.records:
            groups.setdefault(variant.training_digest, {}).setdefault(variant.batch_size, name)
    largest = max(groups.values(), key=len, default={})
    return [largest[size] for size in sorted(largest)] if len(largest) > 1 else []
