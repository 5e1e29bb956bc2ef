"""The sentences of the page for any study: its definitions of terms, and its answer."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from sgdlab.results import comparison
from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import ComparisonMetadata
from sgdlab.results.problem import ProblemResults
from sgdlab.results.text import DIVERGED, MISSING, format_column_name, join_words

KAPPA_DEFINITION = "the condition number, the highest curvature of the loss over the lowest"
TOO_FEW_SEEDS = "there are too few seeds to decide"
_DISTRIBUTION_DEFINITIONS = {
    "gaussian": "two normal inputs, of variance 1 and 1/κ",
    "discrete": "one input at a time, of size 1 or √(2/κ)",
    "discrete_printed": "one input at a time, of size 1 or 2/κ, as the two papers print it",
    "decoupled": "one normal input at a time, with heavier tails than gaussian",
}


class Sentence(NamedTuple):
    """A sentence of the answer, split into its `lead` and the `rest`."""

    lead: str  # in bold
    rest: str


def format_ratio(ratio: float) -> str:
    """Return `ratio` as text, such as 1.5× or 54×."""
    return f"{ratio:.{int(ratio < 9.95)}f}×"


def define_linear_terms(distributions: Iterable[str]) -> dict[str, str]:
    """Return the definitions of linear regression's terms, and of `distributions`."""
    return {
        "κ, or kappa": KAPPA_DEFINITION,
        "stiff, flat": "a direction of high curvature, and one of low",
        "rate": "by how much the log of the loss falls in a step",
    } | {
        name: _DISTRIBUTION_DEFINITIONS[name]
        for name in distributions
        if name in _DISTRIBUTION_DEFINITIONS
    }


def define_variant_terms(results: ProblemResults) -> dict[str, str]:
    """Return the definition of each variant in `results`. Equal definitions are merged."""
    metadata = results.metadata
    titles_by_definition: dict[str, list[str]] = {}
    for name, variant in metadata.variants.items():
        untuned, hyperparameters = results.list_untuned_optimizers(name), "tuned hyperparameters"
        if len(untuned) == len(results.list_optimizers(name)):
            hyperparameters = "fixed hyperparameters"
        elif untuned:
            labels = join_words(map(metadata.get_label, untuned))
            hyperparameters += f", but fixed ones for {labels}"
        epochs = f"{variant.epochs} epoch{'s' * (variant.epochs > 1)}"
        definition = f"{epochs} at {hyperparameters}; {variant.schedule_text}"
        titles_by_definition.setdefault(definition, []).append(metadata.get_variant_title(name))
    return {", ".join(titles): definition for definition, titles in titles_by_definition.items()}


def _describe_variants(metadata: ComparisonMetadata, variants: list[str]) -> str:
    """Name `variants` by their batch sizes if those identify them, and otherwise by title."""
    sizes = [variant.batch_size for variant in metadata.variants.values() if not variant.untuned]
    selected_variants = [metadata.variants[name] for name in variants]
    if all(
        not variant.untuned and sizes.count(variant.batch_size) == 1
        for variant in selected_variants
    ):
        return f"at batch {join_words(sorted(variant.batch_size for variant in selected_variants))}"
    return f"in {join_words(map(metadata.get_variant_title, variants))}"


def _describe_variant_outcome(results: ProblemResults, variant: str, rows: pd.DataFrame) -> str:
    """Return a clause on `rows`, the ranking of `variant`."""
    column = results.metadata.presentation.headline
    if set(rows.standing) == {DIVERGED}:
        return "every optimizer diverged"
    if (ranked_rows := rows[~rows.standing.isin([MISSING, DIVERGED])]).empty:
        return f"no optimizer has a final {format_column_name(column)}"
    if not any(any(results.get_learned_flags(variant, name)) for name in rows.optimizer):
        return "no optimizer learned"
    text = _describe_best_rows(results, ranked_rows)
    if MISSING in set(rows.standing):
        text += f", of those with a final {format_column_name(column)},"
    elif len(rows) < len(results.metadata.optimizers):  # in joined results
        text += f", of the {len(rows)} that ran,"
    return text


def _describe_best_rows(results: ProblemResults, rows: pd.DataFrame) -> str:
    """Return a clause on `rows`: one variant's ranking, without optimizers that have no value.

    The seeds are too few if an optimizer's mean trails the best by more than the margin and its
    standing is still undecided: to call it a possible best would only reflect the interval's width.
    """
    metadata, column = results.metadata, results.metadata.presentation.headline
    best, candidates = rows.iloc[0], rows[rows.standing != comparison.WORSE]
    candidate_names = set(candidates.optimizer)
    labels = [metadata.get_label(name) for name in metadata.optimizers if name in candidate_names]
    if metadata.seeds == 1:
        best_label = metadata.get_label(best.optimizer)
        return f"{best_label} ends {_get_superlative(metadata)} on the one seed"
    if len(labels) == 1:
        return f"{labels[0]} is best"
    if comparison.UNDECIDED not in set(rows.standing):
        return f"{join_words(labels)} share the lead"
    if candidates.difference.abs().max() > results.get_margin(column, best["mean"]):
        is_top_pair = list(candidates.index) == list(rows.index[:2]) and len(rows) > 2
        return f"{TOO_FEW_SEEDS} between {join_words(labels)}" if is_top_pair else TOO_FEW_SEEDS
    if len(candidates) == len(rows):
        return "no optimizer is clearly ahead"
    return f"{join_words(labels, 'or')} is best"


def _get_superlative(metadata: ComparisonMetadata) -> str:
    return "highest" if metadata.is_maximized(metadata.presentation.headline) else "lowest"


def describe_best_optimizers(results: ProblemResults) -> str:
    """Return a clause that names the optimizers of `results` that are not worse than the best.

    Untuned variants count only if there is no tuned one.
    """
    metadata, ranking = results.metadata, comparison.build_ranking_table(results)
    tuned_variants = [name for name, variant in metadata.variants.items() if not variant.untuned]
    variants_by_outcome: dict[str, list[str]] = {}
    for variant in tuned_variants or metadata.variants:
        outcome = _describe_variant_outcome(results, variant, ranking[ranking.variant == variant])
        variants_by_outcome.setdefault(outcome, []).append(variant)
    *clauses, last_clause = (
        f"{outcome} {_describe_variants(metadata, variants)}"
        for outcome, variants in variants_by_outcome.items()
    )
    return f"{', '.join(clauses)}, and {last_clause}" if clauses else last_clause


def describe_best_on_test_split(results: ProblemResults) -> str:
    """Return a clause on the test split of `results`, or "" if it agrees with the headline."""
    if not (test_results := results.select_test_headline()):
        return ""
    if (text := describe_best_optimizers(test_results)) == describe_best_optimizers(results):
        return ""
    return f"{format_column_name(test_results.metadata.presentation.headline)}, {text}"


def _describe_best_value(results: ProblemResults) -> str:
    """Return the sentences on the best final mean of the headline, or "" if no cell has one."""
    metadata, column = results.metadata, results.metadata.presentation.headline
    means = {
        cell: mean
        for cell in results.records
        if (mean := results.get_final_mean(*cell, column)) is not None
    }
    if not means:
        return ""
    variant, optimizer = min(means, key=lambda cell: metadata.get_sign(column) * means[cell])
    text = (
        f"The {_get_superlative(metadata)} {format_column_name(column)} is "
        f"{means[variant, optimizer]:#.4g}, by {metadata.get_label(optimizer)}"
    )
    if len(metadata.variants) > 1:
        text += f" {_describe_variants(metadata, [variant])}"
    reference_cell = variant, metadata.reference
    if optimizer != metadata.reference and reference_cell in results.records:
        if reference_cell in means:
            outcome = f"ends at {means[reference_cell]:#.4g}"
        else:
            outcome = DIVERGED if results.has_diverged(*reference_cell) else "has no value"
        text += f", where {metadata.get_label(metadata.reference)} {outcome}"
    if len(metadata.optimizers) > 1 and (disagreement := describe_best_on_test_split(results)):
        text += f". By {disagreement}"
    return f"{text}."


def create_problem_answer(results: ProblemResults) -> Sentence:
    """Return the sentence that names the best optimizer in `results`, and its final value."""
    presentation, best_value_text = results.metadata.presentation, _describe_best_value(results)
    lead = f"{presentation.title}:"
    if len(results.metadata.optimizers) > 1 or not best_value_text:
        if best_value_text and presentation.headline.startswith("train_"):
            lead += f" by {format_column_name(presentation.headline)},"
        lead += f" {describe_best_optimizers(results)}."
    return Sentence(lead, best_value_text)


def create_linear_answer(results: LinearResults) -> Sentence | None:
    """Return the sentence on the gains in `results` at the smallest batch size, or None."""
    metadata, distribution = results.metadata, results.metadata.exact_distributions[0]
    gains = {
        name: results.compute_gain(distribution, name)
        for name in metadata.linear_optimizers
        if name != metadata.reference
    }
    if not (batch_size := min((gain.index[0] for gain in gains.values() if len(gain)), default=0)):
        return None
    clauses = [
        f"{metadata.get_label(name)} is {format_ratio(gain[batch_size])}"
        for name, gain in gains.items()
        if batch_size in gain
    ]
    return Sentence(
        "Linear regression:",
        f"at batch {batch_size} and a condition number κ of {metadata.focus_kappa:,}, "
        f"{join_words(clauses)} as fast as {metadata.get_label(metadata.reference)}.",
    )
