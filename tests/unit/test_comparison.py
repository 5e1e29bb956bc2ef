"""Rankings, gains and targets, on seeded simulations of studies whose true means are known."""

import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sgdlab.results.comparison import compute_gains, rank_optimizers
from sgdlab.results.statistics import (
    apply_holm_correction,
    compute_ratio_interval,
    estimate_paired_difference,
)
from sgdlab.results.targets import find_crossing

STUDY_COUNT = 1500
# Three standard errors of a rate of 5%, over that many studies.
TOLERANCE = 3 * math.sqrt(0.05 * 0.95 / STUDY_COUNT)


def simulate_studies(true_means, seed_count, noise=0.02, study_count=STUDY_COUNT):
    """Yield final values by optimizer. A seed shifts all optimizers alike, by more than `noise`."""
    rng = np.random.default_rng(seed_count)
    for _ in range(study_count):
        shifts = rng.normal(0, 5 * noise, seed_count)
        values = shifts + rng.normal(true_means, noise, (seed_count, len(true_means))).T
        yield {str(index): list(row) for index, row in enumerate(values)}


@pytest.mark.parametrize("seed_count", [2, 5])
def test_confidence_intervals_cover_the_true_means_and_differences(seed_count):
    true_means, covers_mean, covers_difference = {"0": 4, "1": 4.02, "2": 4.5}, [], []
    for final_values in simulate_studies(list(true_means.values()), seed_count):
        best, *others = rows = rank_optimizers(final_values, 0.08)
        covers_mean += [row["low"] <= true_means[row["optimizer"]] <= row["high"] for row in rows]
        for row in others:
            difference = true_means[row["optimizer"]] - true_means[best["optimizer"]]
            covers_difference.append(row["difference_low"] <= difference <= row["difference_high"])
    assert np.mean(covers_mean) == pytest.approx(0.95, abs=TOLERANCE)
    assert np.mean(covers_difference) >= 0.95


@pytest.mark.parametrize(("optimizer_count", "seed_count"), [(2, 5), (6, 2), (6, 5)])
def test_identical_optimizers_differ_significantly_in_at_most_5_percent_of_studies(
    optimizer_count, seed_count
):
    has_false_positive = [
        any(row["difference_low"] > 0 for row in rank_optimizers(final_values, 0))
        for final_values in simulate_studies([4] * optimizer_count, seed_count)
    ]
    # With two optimizers the rate is exactly 5%, and the sample scatters around it.
    assert 0.005 < np.mean(has_false_positive) <= 0.05 + TOLERANCE * (optimizer_count == 2)


def test_the_false_positive_rate_holds_for_error_counts_on_few_samples_with_two_seeds():
    error_rates = np.random.default_rng(0).binomial(500, 0.004, (STUDY_COUNT, 2, 2)) / 500
    rankings = (
        rank_optimizers(dict(zip("ab", rates.tolist(), strict=True)), 0, 1 / 500)
        for rates in error_rates
    )
    assert np.mean([rows[1]["standing"] == "worse" for rows in rankings]) <= 0.05


def test_a_large_difference_is_worse_and_a_small_one_is_equivalent():
    studies = [
        {row["optimizer"]: row["standing"] for row in rank_optimizers(final_values, 0.08)}
        for final_values in simulate_studies([4, 4.01, 4.4, 4.4, 4.8, 5], 5, 0.01, 200)
    ]
    assert np.mean([{study[name] for name in "2345"} == {"worse"} for study in studies]) > 0.95
    assert np.mean([{study["0"], study["1"]} == {"best", "equivalent"} for study in studies]) > 0.95


def test_a_difference_beyond_the_margin_is_equivalent_in_under_5_percent_of_studies():
    rankings = (rank_optimizers(values, 0.08) for values in simulate_studies([4, 4.081], 5))
    assert np.mean([rows[1]["standing"] == "equivalent" for rows in rankings]) < 0.05


@given(seed=st.integers(0, 999), seed_count=st.integers(2, 6))
def test_corrected_intervals_exclude_zero_where_holms_test_rejects(seed, seed_count):
    values = np.random.default_rng(seed).normal([[0], [1], [3], [9]], 1, (4, seed_count))
    pairs = list(combinations(range(4), 2))
    first, second = values[np.transpose(pairs)]
    p_values = dict(zip(pairs, stats.ttest_rel(first, second, axis=1).pvalue, strict=True))
    rejected = set()
    for pair in sorted(pairs, key=p_values.get):
        if p_values[pair] > 0.05 / (len(pairs) - len(rejected)):
            break
        rejected.add(pair)
    corrected = apply_holm_correction(
        {pair: estimate_paired_difference(*values[list(pair)]) for pair in pairs}
    )
    assert {pair for pair, estimate in corrected.items() if estimate.compare_to(0)} == rejected


@pytest.mark.parametrize(
    ("ratio", "seed_count", "sign"), [(2, 3, 1), (2, 10, -1), (0.5, 5, 1), (1, 2, 1)]
)
def test_the_gain_interval_covers_the_true_gain(ratio, seed_count, sign):
    true_gain = 100 * sign * (1 - ratio)
    gains = [
        compute_gains(final_values, "0", sign=sign)["1"]
        for final_values in simulate_studies([4, 4 * ratio], seed_count)
    ]
    coverage = np.mean([low <= true_gain <= high for _, low, high in gains])
    assert coverage == pytest.approx(0.95, abs=TOLERANCE)


def test_gain_intervals_keep_holms_correction():
    families = (compute_gains(values, "0") for values in simulate_studies([4] * 5, 5))
    rejected = [any(low > 0 or high < 0 for _, low, high in gains.values()) for gains in families]
    assert 0.02 < np.mean(rejected) <= 0.05


def test_a_ratio_interval_ends_where_the_t_test_rejects():
    numerators, denominators = np.random.default_rng(0).normal([[9], [4]], 1, (2, 6))
    for limit in compute_ratio_interval(numerators, denominators):
        assert stats.ttest_rel(numerators, limit * denominators).pvalue == pytest.approx(0.05)
    assert compute_ratio_interval([1, 1], [1, 2]) == (-math.inf, math.inf)
    assert compute_ratio_interval([0.1] * 99, [0.5] * 99, resolution=0.01) == pytest.approx(
        (0.18, 0.22)
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("values", "target", "expected"),
    [
        ([16, 8, 2, 1], 4, (2, 20, 10)),
        ([16, 8, 2, 9], 2, (2, 20, 10)),
        ([3, 4], 3, (0, 0, 0)),
        ([None, 2], 3, (1, 10, 0)),
        ([9, 8, None, 2], 3, (3, 30, 10)),
        ([16, 8], 4, (math.nan, math.nan, 10)),
    ],
)
def test_the_target_is_reached_at_an_evaluation(values, target, expected, sign):
    curve = [
        {"epoch": epoch, "steps": 10 * epoch} | ({} if value is None else {"score": sign * value})
        for epoch, value in enumerate(values)
    ]
    crossing = find_crossing(curve, "score", sign * target, sign)
    assert crossing == pytest.approx(expected, nan_ok=True)
