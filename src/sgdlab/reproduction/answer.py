"""The three sentences at the top of the page, on the batch sizes at which momentum helps."""

import math
from collections.abc import Iterator

import pandas as pd

from sgdlab.report.summary_text import (
    Sentence,
    create_linear_answer,
    describe_best_on_test_split,
    describe_best_optimizers,
    format_ratio,
)
from sgdlab.reproduction.linear_verdicts import LARGE_KAPPA, get_acceleration_threshold
from sgdlab.reproduction.verdicts import SUBJECTS, Experiments
from sgdlab.results import comparison
from sgdlab.results.linear import LinearResults
from sgdlab.results.problem import ProblemResults
from sgdlab.results.text import format_column_name, join_words

MOMENTUM_OPTIMIZERS = ("hb", "nag")


def create_answer(experiments: Experiments) -> list[Sentence]:
    """Return the sentences on linear regression, momentum and the best optimizer.

    A sentence is omitted if `experiments` lacks the results for it.
    """
    linear = [results for results in experiments.values() if isinstance(results, LinearResults)]
    networks = [results for results in experiments.values() if isinstance(results, ProblemResults)]
    sentences = [
        *map(_describe_linear_results, linear),
        _describe_momentum(networks),
        _describe_best(networks),
    ]
    return list(filter(None, sentences))


def _describe_helping_sizes(gains: pd.DataFrame, all_sizes: list[int]) -> str:
    """Return a clause on the batch sizes, out of `all_sizes`, at which an optimizer helps.

    `gains` are that optimizer's rows of `_build_momentum_gains`.
    """
    helping_sizes = list(gains.batch_size[gains.helps])
    comparable_sizes = list(gains.batch_size[gains.is_comparable])
    is_complete = comparable_sizes == all_sizes
    if not helping_sizes:
        text = "shows no clear gain" + (" beyond the margin" if gains.is_small.any() else "")
        return text if is_complete else f"{text} at batch {join_words(comparable_sizes)}"
    if helping_sizes == all_sizes:
        return "helps at every batch size tried"
    if is_complete and len(helping_sizes) > 1 and helping_sizes == all_sizes[-len(helping_sizes) :]:
        return f"helps from batch {helping_sizes[0]:,} up"
    verb = "clearly helps only" if is_complete else "helps"
    return f"{verb} at batch {join_words(helping_sizes)}"


def _describe_linear_results(results: LinearResults) -> Sentence | None:
    """Return the sentence on heavy ball's exact gain at the smallest and largest batch size."""
    metadata, distribution = results.metadata, results.metadata.exact_distributions[0]
    gain = results.compute_gain(distribution, "hb")
    if len(gain) < 2 or metadata.focus_kappa < LARGE_KAPPA:
        return create_linear_answer(results)
    min_size, max_size = gain.index[[0, -1]]
    accelerates = gain > get_acceleration_threshold(metadata.focus_kappa)
    outcome = "needs minibatches" if accelerates[max_size] else "gains little"
    if accelerates[min_size]:
        outcome = f"helps even at batch {min_size}"
    text = (
        f"it is {format_ratio(gain[min_size])} as fast as {metadata.get_label('sgd')} at batch "
        f"{min_size} and {format_ratio(gain[max_size])} at batch {max_size:,}"
    )
    if clauses := list(_iterate_small_batch_clauses(results, distribution, min_size)):
        text += f"; at batch {min_size} " + ", and ".join(clauses)
    lead = f"{SUBJECTS['linreg']}, {metadata.get_label('hb')} momentum {outcome}:"
    return Sentence(lead, f"{text}.")


def _iterate_small_batch_clauses(
    results: LinearResults, distribution: str, batch_size: int
) -> Iterator[str]:
    """Yield the clauses on the gains of ASGD and Nesterov at `batch_size`, if they ran."""
    get_label, kappa = results.metadata.get_label, results.metadata.focus_kappa
    if batch_size in (gain := results.compute_gain(distribution, "asgd")):
        yield f"Accelerated SGD ({get_label('asgd')}) is {format_ratio(gain[batch_size])} as fast"
    if batch_size in (gain := results.compute_gain(distribution, "nag")):
        text = f"{get_label('nag')}'s momentum is {format_ratio(gain[batch_size])} as fast"
        has_directions = {(2, 1, "nag"), (2, 1, "sgd")} <= results.directions.keys()
        if (distribution, batch_size) == ("gaussian", 1) and has_directions:
            nag, sgd = (results.directions[2, 1, name].rate[kappa] for name in ("nag", "sgd"))
            yield f"{text}, or {format_ratio(nag / sgd)} once a second direction has high curvature"
        else:
            yield f"{text} where a single direction has high curvature"


def _build_momentum_gains(results: ProblemResults) -> pd.DataFrame:
    """Return the momentum optimizers' rows of the gain table, with three Boolean columns.

    `is_comparable`: the optimizer and SGD were tuned and learned, and the gain has an interval.
    `helps`: that whole interval exceeds the margin. `is_small`: it exceeds 0, but not the margin.
    """
    frame, column = comparison.build_gain_table(results), results.metadata.presentation.headline
    frame = frame[frame.optimizer.isin(MOMENTUM_OPTIMIZERS)]
    sgd_means = [results.get_final_mean(variant, "sgd", column) or 1 for variant in frame.variant]
    margin_percentages = [100 * results.get_margin(column, mean) / abs(mean) for mean in sgd_means]
    both_tuned = [
        {"sgd", optimizer}.isdisjoint(results.list_untuned_optimizers(variant))
        for variant, optimizer in zip(frame.variant, frame.optimizer, strict=True)
    ]
    is_comparable = (
        frame.both_learned & frame.low.notna() & pd.Series(both_tuned, frame.index, bool)
    )
    helps = is_comparable & (frame.low > margin_percentages)
    is_small = is_comparable & ~helps & (frame.low > 0)
    return frame.assign(is_comparable=is_comparable, helps=helps, is_small=is_small)


def _format_headline(results: ProblemResults) -> str:
    return format_column_name(results.metadata.presentation.headline)


def _describe_momentum(networks: list[ProblemResults]) -> Sentence | None:
    """Return the sentence on momentum's gains, which gives most detail on the first network."""
    comparable_networks = [
        (results, gains)
        for results in networks
        if (gains := _build_momentum_gains(results)).is_comparable.any()
    ]
    if not comparable_networks:
        return None
    (results, gains), *other_networks = comparable_networks
    lead = f"{_describe_scope(results)}, {_describe_outcome(results, gains)}:"
    clauses = [_describe_gains(results, gains[gains.is_comparable])]
    clauses += _list_test_disagreement(results)
    for results, gains in other_networks:
        clause = f"{_describe_scope(results)}, {_describe_outcome(results, gains)}"
        if gains.is_small.any():
            clause += f": {_describe_gains(results, gains[gains.is_small])}"
        clauses += [_lowercase_first(clause), *_list_test_disagreement(results)]
    return Sentence(lead, f"{'; '.join(clauses)}.")


def _describe_scope(results: ProblemResults) -> str:
    metadata, image_count = (
        results.metadata,
        next(iter(results.records.values()))["images"]["train"],
    )
    data = f"{image_count:,} images of {metadata.presentation.data}"
    return f"{SUBJECTS[metadata.name]} ({data}), by {_format_headline(results)}"


def _list_test_disagreement(results: ProblemResults) -> list[str]:
    """Return one clause if the test split's outcome differs from a training headline's."""
    if not (test_results := results.select_test_headline()):
        return []
    test_gains = _build_momentum_gains(test_results)
    if not test_gains.is_comparable.any():
        return []
    if test_gains.helps.equals(_build_momentum_gains(results).helps):
        return []
    return [f"by {_format_headline(test_results)}, {_describe_outcome(test_results, test_gains)}"]


def _describe_gains(results: ProblemResults, gains: pd.DataFrame) -> str:
    """Return a clause with the `gains` at the extreme batch sizes, and with every small gain."""
    metadata, parts = results.metadata, list[str]()
    for name, rows in gains.groupby("optimizer", sort=False):
        rows = rows[rows.is_small | rows.index.isin(rows.index[[0, -1]])]
        noun = "" if parts else f" gain over {metadata.get_label('sgd')}"
        values = join_words(_describe_gain(row) for _, row in rows.iterrows())
        parts.append(f"{metadata.get_label(str(name))}'s{noun} is {values}")
    return ", and ".join(parts)


def _describe_gain(row: pd.Series) -> str:
    """Return the gain in `row`, with its interval unless it counts as helping."""
    text = _format_percent(row.gain_percent)
    if not row.helps:
        interval = "unbounded"
        if math.isfinite(row.low):
            interval = f"{_format_percent(row.low)} to {_format_percent(row.high)}"
        text += f" (95% interval {interval})"
    return f"{text} at batch {row.batch_size}"


def _describe_outcome(results: ProblemResults, gains: pd.DataFrame) -> str:
    """Return a clause for each optimizer in `gains`, or one on momentum if theirs are equal."""
    all_sizes = list(dict.fromkeys(gains.batch_size))
    outcomes = {
        results.metadata.get_label(str(name)): _describe_helping_sizes(rows, all_sizes)
        for name, rows in gains.groupby("optimizer", sort=False)
        if rows.is_comparable.any()
    }
    distinct_outcomes = set(outcomes.values())
    if len(outcomes) == len(MOMENTUM_OPTIMIZERS) and len(distinct_outcomes) == 1:
        return f"momentum {distinct_outcomes.pop()}"
    return ", and ".join(f"{label} {outcome}" for label, outcome in outcomes.items())


def _describe_best(networks: list[ProblemResults]) -> Sentence | None:
    """Return the sentence on the best optimizers of `networks`. The first network's is its lead."""
    if not networks:
        return None
    first, clauses = networks[0], []
    for results in networks:
        subject = _lowercase_first(SUBJECTS[results.metadata.name])
        clause = f"{subject}, by {_format_headline(results)}"
        if results is not first:
            clause += f", {describe_best_optimizers(results)}"
        clauses.append(clause)
        if disagreement := describe_best_on_test_split(results):
            clauses.append(f"by {disagreement}")
    lead = f"Of all {len(first.metadata.optimizers)} optimizers, {describe_best_optimizers(first)}"
    return Sentence(lead, f"{'; '.join(clauses)}.")


def _format_percent(value: float) -> str:
    return f"{value:z.{int(abs(value) < 9.95)}f}%".replace("-", "−")


def _lowercase_first(text: str) -> str:
    return text[0].lower() + text[1:]
