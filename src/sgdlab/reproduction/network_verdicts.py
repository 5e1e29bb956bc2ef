"""The tests of claims about the two networks. They select variants by property, not by name."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from sgdlab.report.page import Finding
from sgdlab.reproduction.verdicts import (
    CONTRADICTED,
    check_presence,
    combine_signs,
    format_estimate,
    format_no_verdict,
    select_built_in,
)
from sgdlab.results import targets
from sgdlab.results.comparison import FinalValues, Pair, estimate_differences
from sgdlab.results.metadata import VariantMetadata
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.results.problem import ProblemResults
from sgdlab.results.replay import ReplayResults, list_distinct_departures
from sgdlab.results.statistics import Estimate, apply_holm_correction, estimate_paired_difference
from sgdlab.results.text import DIVERGED, format_column_name

STEPS_COLUMN = "steps to the target"  # a pseudo-column, with which OrderTest compares speed
Relation = Literal["lower", "not lower", "equivalent"]
_get_label = OptimizerStyles().get_label  # the built-in labels, which the claims use


class Network(NamedTuple):
    """The data and the schedule that the papers' claims about an `experiment` refer to."""

    experiment: str
    data: str  # the data set's display name
    sources: tuple[str, ...]  # the values of `source` that load it, or a subset of it
    schedule: str  # the `VariantMetadata.schedule` of the authors' runs


AUTOENCODER = Network("autoencoder", "MNIST", ("mnist", "digits"), "constant")
RESNET = Network("resnet", "CIFAR-10", ("cifar10",), "decay")


def _find_variant(
    results: ProblemResults, batch_size: int, predicate: Callable[[VariantMetadata], bool]
) -> str | None:
    """Return the first variant of `results` with `batch_size` that satisfies `predicate`."""
    for name, variant in results.metadata.variants.items():
        if variant.batch_size == batch_size and predicate(variant):
            return name
    return None


def _check_optimizers(results: ProblemResults, variant: str, names: Iterable[str]) -> str | None:
    """Return the text that replaces a verdict unless the built-in `names` ran on `variant`."""
    available = select_built_in(results.metadata, results.list_optimizers(variant))
    return check_presence(names, available)


def _get_relation_sign(difference: Estimate, relation: Relation, margin: float) -> int:
    """Return +1 if `difference` (first − second) supports `relation`, −1 if it refutes it, or 0."""
    if relation == "lower":
        return -difference.compare_to(0)
    if relation == "not lower":
        return difference.compare_to(-margin)
    if difference.is_within(margin):
        return 1
    return -1 if difference.compare_to(-margin) < 0 or difference.compare_to(margin) > 0 else 0


def _compare_diverged(
    first_diverged: bool, second_diverged: bool, relation: Relation = "lower"
) -> tuple[int, str]:
    """Return the sign and the evidence of a pair in which at least one optimizer diverged."""
    if first_diverged and second_diverged:
        return 0, f"both {DIVERGED}"
    supported_relation = "not lower" if first_diverged else "lower"
    subject = "the first" if first_diverged else "the second"
    return (1 if relation == supported_relation else -1), f"{subject} {DIVERGED}"


def _compare_pairs(
    final_values: FinalValues,
    pairs: Sequence[Pair],
    relation: Relation = "lower",
    get_margin: Callable[[float], float] = lambda level: 0,
    resolution: float = 0,
) -> tuple[dict[Pair, int], list[str]]:
    """Return each pair's sign, and the evidence. A diverged optimizer counts as higher."""
    differences = estimate_differences(final_values, pairs, resolution)
    signs, evidence = {}, []
    for first, second in pairs:
        first_values, second_values = final_values[first], final_values[second]
        if first_values and second_values:
            difference = differences[first, second]
            margin = get_margin(min(fmean(first_values), fmean(second_values)))
            sign = _get_relation_sign(difference, relation, margin)
            text = format_estimate(difference, "+.3f" if abs(first_values[0]) < 100 else "+.0f")
            if relation != "lower":
                text += f" (margin {margin:.3f})"
        else:
            sign, text = _compare_diverged(not first_values, not second_values, relation)
        signs[first, second] = sign
        evidence.append(f"{_get_label(first)} − {_get_label(second)}: {text}")
    return signs, evidence


def _create_finding(
    results: ProblemResults, network: Network, variant: str, verdict: str, evidence: list[str]
) -> Finding:
    """Return a finding on `variant`, with `verdict` only for `network.data` and several seeds."""
    metadata = results.metadata
    batch_size, epochs = metadata.variants[variant].batch_size, metadata.variants[variant].epochs
    if metadata.data_source not in network.sources:
        verdict = format_no_verdict(f"it needs {network.data}")
    elif metadata.seeds < 2:
        verdict = format_no_verdict("one seed")
    scale = f"{results.scale_text}; batch {batch_size}, {epochs} epochs"
    return Finding(verdict, scale, evidence)


def _add_departures(
    finding: Finding, replay: ReplayResults, network: Network, *variants: str
) -> Finding:
    """Return `finding` with the departures of `variants` appended to its scale, if it has one."""
    departures = replay.get_departures(network.experiment)
    names = list_distinct_departures({variant: departures[variant] for variant in variants})
    if not (names and finding.scale):
        return finding
    scale = f"{finding.scale}; departs from their runs in: {', '.join(names)}"
    return finding._replace(scale=scale)


def _bound_step_difference(first: pd.DataFrame, second: pd.DataFrame) -> list[Estimate | None]:
    """Return a lower and an upper bound of first − second, given their crossing tables.

    A bound is None if it is infinite, because a seed did not reach the target.
    """
    return [
        estimate_paired_difference(list(minuend), list(subtrahend), resolution=1)
        if minuend.notna().all() and subtrahend.notna().all()
        else None
        for minuend, subtrahend in (
            (first.previous_steps, second.steps),
            (first.steps, second.previous_steps),
        )
    ]


def _select_decisive_bound(lower: Estimate | None, upper: Estimate | None) -> Estimate:
    """Return the bound that can exclude 0, or an estimate of 0 if the bounds enclose it."""
    if upper and upper.value < 0:
        return upper
    return lower if lower and lower.value > 0 else Estimate(0, 0, 1)


def _describe_steps(runs: pd.DataFrame) -> str:
    if unreached_count := runs.steps.isna().sum():
        return f"{targets.NOT_REACHED} on {unreached_count} of {len(runs)} seeds"
    return f"{runs.previous_steps.mean():.0f} to {runs.steps.mean():.0f}"


def _compare_steps(
    results: ProblemResults, variant: str, names: list[str], pairs: Sequence[Pair]
) -> tuple[dict[Pair, int], list[str]]:
    """Return, for each pair, +1 if the first reaches the target sooner; and the evidence."""
    target = targets.get_target(results)
    crossings = targets.build_crossing_table(results, target)
    runs = {
        name: crossings[(crossings.variant == variant) & (crossings.optimizer == name)]
        for name in names
        if not results.has_diverged(variant, name)
    }
    bounds = {
        (first, second): _bound_step_difference(runs[first], runs[second])
        for first, second in pairs
        if first in runs and second in runs
    }
    differences = apply_holm_correction(
        {pair: _select_decisive_bound(*limits) for pair, limits in bounds.items()}
    )
    step_texts = ", ".join(
        f"{_get_label(name)} {_describe_steps(runs[name]) if name in runs else DIVERGED}"
        for name in names
    )
    target_text = "no target"
    if target is not None:
        target_text = f"a {format_column_name(results.metadata.score)} of {target:.4g}"
    signs, evidence = {}, [f"steps to {target_text}: {step_texts}"]
    for first, second in pairs:
        if difference := differences.get((first, second)):
            lower, upper = (
                bound and bound._replace(alpha=difference.alpha) for bound in bounds[first, second]
            )
            low = lower.value - np.nan_to_num(lower.half_width) if lower else -math.inf
            high = upper.value + np.nan_to_num(upper.half_width) if upper else math.inf
            signs[first, second] = -difference.compare_to(0)
            text = f"{low:+.0f} to {high:+.0f}".replace("inf", "∞") if lower or upper else "unknown"
        else:
            signs[first, second], text = _compare_diverged(first not in runs, second not in runs)
        evidence.append(f"{_get_label(first)} − {_get_label(second)}: {text}")
    return signs, evidence


class OrderTest(NamedTuple):
    """In each of `pairs`, the first optimizer's `column` is in `relation` to the second's."""

    network: Network
    batch_size: int
    column: str
    pairs: Sequence[Pair]
    relation: Relation = "lower"

    @property
    def optimizers(self) -> list[str]:
        """The optimizers in `pairs`."""
        return list(dict.fromkeys(name for pair in self.pairs for name in pair))

    def evaluate(self, results: ProblemResults) -> Finding:
        """Return the finding in the tuned and annealed variant of `results`."""
        variant = _find_variant(results, self.batch_size, lambda v: v.anneals and not v.untuned)
        if not variant:
            reason = f"no variant is tuned and annealed at batch {self.batch_size}"
            return Finding(format_no_verdict(reason))
        finding = self.evaluate_variant(results, variant)
        untuned = [
            name for name in self.optimizers if name in results.list_untuned_optimizers(variant)
        ]
        if finding.evidence and untuned:
            reason = f"{', '.join(map(_get_label, untuned))} ran at fixed hyperparameters"
            return finding._replace(verdict=format_no_verdict(reason))
        return finding

    def evaluate_replay(self, replay: ReplayResults) -> Finding:
        """Return the finding in the variant of `replay` that has the authors' schedule."""
        results, schedule = replay.networks[self.network.experiment], self.network.schedule
        variant = _find_variant(results, self.batch_size, lambda v: v.schedule == schedule)
        if not variant:
            reason = f"not run at batch {self.batch_size} with a {schedule} schedule"
            return Finding(format_no_verdict(reason))
        finding = self.evaluate_variant(results, variant)
        return _add_departures(finding, replay, self.network, variant)

    def evaluate_variant(self, results: ProblemResults, variant: str) -> Finding:
        """Return the finding in `variant` of `results`.

        For a training column, the evidence also gives the test split's verdict if that differs.
        """
        if no_verdict := _check_optimizers(results, variant, self.optimizers):
            return Finding(no_verdict)
        if self.column == STEPS_COLUMN:
            signs, evidence = _compare_steps(results, variant, self.optimizers, self.pairs)
        elif comparison := self._compare_final_values(results, variant):
            signs, evidence = comparison
        else:
            reason = f"a run has no final {format_column_name(self.column)}"
            return Finding(format_no_verdict(reason))
        unlearned_pairs = [
            pair
            for pair in self.pairs
            if not any(any(results.get_learned_flags(variant, name)) for name in pair)
        ]
        verdict = combine_signs((signs | dict.fromkeys(unlearned_pairs, 0)).values())
        if unlearned_pairs and verdict != CONTRADICTED:
            labels = dict.fromkeys(_get_label(name) for pair in unlearned_pairs for name in pair)
            verdict = format_no_verdict(f"{', '.join(labels)} did not learn")
        finding = _create_finding(results, self.network, variant, verdict, evidence)
        if test_column := results.get_test_column(self.column):
            test_finding = self._replace(column=test_column).evaluate_variant(results, variant)
            if not test_finding.reason and test_finding.verdict != finding.verdict:
                disagreement = f"{test_finding.verdict} by {test_finding.evidence[0]}"
                return finding._replace(evidence=[*evidence, disagreement])
        return finding

    def _compare_final_values(
        self, results: ProblemResults, variant: str
    ) -> tuple[dict[Pair, int], list[str]] | None:
        """Return each pair's sign and the evidence, or None if a run's final value is missing."""
        final_values: dict[str, list[float] | None] = {}
        mean_texts = []
        for name in self.optimizers:
            final_values[name] = values = results.get_final_values(variant, name, self.column)
            if not (values or results.has_diverged(variant, name)):
                return None
            mean_text = f"{fmean(values):.4g}" if values else DIVERGED
            mean_texts.append(f"{_get_label(name)} {mean_text}")
        get_margin = partial(results.get_margin, self.column)
        resolution = results.get_resolution(self.column)
        signs, evidence = _compare_pairs(
            final_values, self.pairs, self.relation, get_margin, resolution
        )
        return signs, [f"{format_column_name(self.column)}: {', '.join(mean_texts)}", *evidence]


def _compute_roughness(
    results: ProblemResults, variant: str, optimizer: str, epochs: int
) -> list[float] | None:
    """Return each seed's mean absolute change of the log validation loss, or None if one diverged.

    The mean is over the second half of the first `epochs` epochs.
    """
    losses = results.get_epoch_values(variant, optimizer, "validation_loss")
    if losses is None:
        return None
    changes = np.abs(np.diff(np.log(np.maximum(losses[:, :epochs], 1e-12))))
    return list(changes[:, changes.shape[1] // 2 :].mean(axis=1))


class SmoothnessTest(NamedTuple):
    """The validation loss of `optimizers` varies less with the schedule "decay" than "ladder"."""

    network: Network
    batch_size: int
    optimizers: tuple[str, ...]

    def evaluate(self, _results: ProblemResults) -> Finding:
        """Return no verdict, since the fair protocol has one schedule."""
        return Finding(format_no_verdict("the fair protocol has a single schedule"))

    def evaluate_replay(self, replay: ReplayResults) -> Finding:
        """Return the finding from the two schedules in `replay`."""
        results = replay.networks[self.network.experiment]
        decayed = _find_variant(results, self.batch_size, lambda v: v.schedule == "decay")
        fixed = _find_variant(results, self.batch_size, lambda v: v.schedule == "ladder")
        if not (decayed and fixed):
            reason = f"it needs a decay and a ladder at batch {self.batch_size}"
            return Finding(format_no_verdict(reason))
        variants = {"decayed": decayed, "fixed": fixed}
        for variant in variants.values():
            if no_verdict := _check_optimizers(results, variant, self.optimizers):
                return Finding(no_verdict)
        # Late epochs vary less under any schedule, so the longer run is truncated to the shorter.
        shorter = min(decayed, fixed, key=lambda name: results.metadata.variants[name].epochs)
        if (epochs := results.metadata.variants[shorter].epochs) < 2:
            return Finding(format_no_verdict("one epoch"))
        roughness = {
            f"{_get_label(name)}, {kind}": _compute_roughness(results, variant, name, epochs)
            for name in self.optimizers
            for kind, variant in variants.items()
        }
        if any(np.isnan(values).any() for values in roughness.values() if values):
            return Finding(format_no_verdict("an epoch has no validation loss"))
        labels = list(roughness)
        pairs = list(zip(labels[::2], labels[1::2], strict=True))  # (decayed, fixed) by optimizer
        signs, evidence = _compare_pairs(roughness, pairs)
        verdict = combine_signs(signs.values())
        for name in self.optimizers:
            if not any(any(results.get_learned_flags(v, name)) for v in variants.values()):
                verdict = format_no_verdict(f"{_get_label(name)} did not learn")
        description = (
            f"mean jump of log validation loss between epochs {(epochs + 1) // 2} and {epochs}"
        )
        finding = _create_finding(results, self.network, shorter, verdict, [description, *evidence])
        return _add_departures(finding, replay, self.network, decayed, fixed)
