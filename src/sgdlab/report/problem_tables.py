"""The tables of any problem."""

from typing import Any

import numpy as np
import pandas as pd

from sgdlab.report.export import Table
from sgdlab.results import comparison, targets
from sgdlab.results.problem import ProblemResults
from sgdlab.results.statistics import compute_sample_std
from sgdlab.results.text import (
    DIVERGED,
    PRUNED,
    format_column_name,
    format_hyperparameters,
    get_trial_outcome,
)


def compute_final_statistics(
    results: ProblemResults, cell: tuple[str, str], column: str, include_epoch_std: bool
) -> dict[str, Any]:
    """Return the final mean of `column` in the `cell` of `results`, and its deviation over seeds.

    With `include_epoch_std`, also return its deviation over the averaged epochs.
    """
    row: dict[str, Any] = {column: results.get_placeholder(*cell), f"{column}_sd_seeds": None}
    if final_values := results.get_final_values(*cell, column):
        row = {
            column: np.mean(final_values),
            f"{column}_sd_seeds": compute_sample_std(final_values),
        }
    if include_epoch_std:
        row[f"{column}_sd_epochs"] = None
        if (window := results.get_final_window(*cell, column)) is not None:
            deviations = [compute_sample_std(values[~np.isnan(values)]) for values in window]
            row[f"{column}_sd_epochs"] = np.mean(deviations)
    return row


def describe_final_values(results: ProblemResults) -> str:
    """Return the sentence that says what the final values in `results` average over."""
    has_one_seed = results.metadata.seeds == 1
    if not results.metadata.has_averaged_epochs:
        statistics = "one seed" if has_one_seed else "mean and standard deviation over seeds"
        return f"At the last epoch: {statistics}."
    variants = {name: results.metadata.variants[name] for name, _ in results.records}
    windows = ", ".join(
        f"last {variant.averaged_epochs} of {variant.epochs} in {name}"
        for name, variant in variants.items()
    )
    if has_one_seed:
        return f"One seed's mean and standard deviation over the final epochs ({windows})."
    return (
        f"Means over seeds and the final epochs ({windows}), with the standard deviation over each."
    )


def build_final_table(results: ProblemResults) -> Table:
    """Return the final value of each presented column, for each cell of `results`."""
    metadata, presentation = results.metadata, results.metadata.presentation
    has_untuned_cells = any(variant.untuned for variant in metadata.variants.values())
    columns = [column for column in presentation.curves if column != "lr"]
    rows = []
    for cell in results.records:
        variant, optimizer = cell
        row = {"variant": variant, "optimizer": optimizer}
        if has_untuned_cells:
            row["start"] = "untuned" if optimizer in metadata.variants[variant].untuned else "tuned"
        for column in columns:
            row |= compute_final_statistics(results, cell, column, metadata.has_averaged_epochs)
        rows.append(row)
    note = f"{describe_final_values(results)} {presentation.note}".strip()
    title = f"{presentation.title}: final figures"
    return Table(presentation.table, title, note, results.scale_text, pd.DataFrame(rows))


def build_ranking(results: ProblemResults) -> Table:
    """Return the ranking of `results`, with its note."""
    metadata, column = results.metadata, results.metadata.presentation.headline
    side = "below" if metadata.is_maximized(column) else "above"
    note = (
        f"The final {format_column_name(column)} with its 95% interval, and the difference from "
        "the best optimizer's on paired seeds, with Holm's correction over all pairs. Equivalent: "
        f"that interval lies within {results.margin_text}. Worse: it does not, and lies {side} 0. "
        "The intervals leave out the luck of tuning."
    )
    note = " ".join([*results.list_warnings(), note])
    title = f"{metadata.presentation.title}: ranking"
    frame = comparison.build_ranking_table(results)
    return Table("ranking", title, note, results.scale_text, frame)


def build_gains(results: ProblemResults) -> Table:
    """Return the gains in `results` over the reference optimizer, with their note."""
    metadata, column = results.metadata, results.metadata.presentation.headline
    reference = metadata.get_label(metadata.reference)
    verb = "adds" if metadata.is_maximized(column) else "takes off"
    note = (
        f"The percentage of {reference}'s final {format_column_name(column)} that each "
        f"optimizer {verb}, with Fieller's 95% interval on paired seeds and Holm's correction at "
        "each batch size. There is none where either has no final value, or where "
        f"{reference}'s cannot be told from zero. An infinite interval needs more seeds."
    )
    title = f"Gain over {reference} against the batch size"
    return Table("gain", title, note, results.scale_text, comparison.build_gain_table(results))


def build_hyperparameter_table(results: ProblemResults) -> Table:
    """Return the selected hyperparameters in `results`, with the statistics of each search."""
    rows = []
    for (variant, optimizer), record in results.records.items():
        tuning, trials = record["tuning"], record["tuning"]["trials"]
        outcomes = list(map(get_trial_outcome, trials))
        rows.append(
            {
                "variant": variant,
                "optimizer": optimizer,
                "settings": format_hyperparameters(tuning["chosen"]),
                "trials": len(trials),
                "search_steps": sum(trial["steps"] for trial in trials),
                "diverged_trials": outcomes.count(DIVERGED),
                "dropped_trials": outcomes.count(PRUNED),
                "on_the_edge": ", ".join(tuning["edges"]),
                "diverged_seeds": sum(run["diverged"] for run in record["runs"]),
                "unlearned_seeds": results.get_learned_flags(variant, optimizer).count(False),
                "ran_on": ", ".join(sorted({run["device"] for run in record["runs"]})),
            }
        )
    note = (
        "A hyperparameter is on the edge if no trial lies beyond it, so a better value may. "
        "With no trials, the values were fixed. A dropped trial was pruned for its loss. An "
        "unlearned seed ends no better than chance."
    )
    if "asgd" in results.metadata.optimizers:
        note += " Here kappa is ASGD's ratio of its long step to its short one."
    return Table(
        "settings", "Selected hyperparameters", note, results.scale_text, pd.DataFrame(rows)
    )


def build_target_table(results: ProblemResults) -> Table:
    """Return the steps that each optimizer in `results` takes to reach the target."""
    metadata = results.metadata
    target_source = "the entry's"
    if metadata.target is None:
        target_source = "the median final value of the runs that learned"
    verb = "rises" if metadata.is_maximized(metadata.score) else "falls"
    interval = "the gap" if metadata.seeds == 1 else "a 95% interval that includes the gap"
    note = (
        f"The first evaluation at which the {format_column_name(metadata.score)} {verb} to the "
        f"target, which is {target_source}: the mean over seeds, where every seed gets there. "
        f"Low and high are {interval} since the evaluation before. The command sgdlab ranking adds "
        "the seconds."
    )
    frame = targets.build_steps_to_target_table(results)
    return Table("target", "Steps to reach one target", note, results.scale_text, frame)


def build_trial_frame(results: ProblemResults) -> pd.DataFrame:
    """Return a row for each tuning trial in `results`."""
    rows = [
        {"variant": variant, "optimizer": optimizer, **trial}
        | {"settings": format_hyperparameters(trial["settings"])}
        | {"score": get_trial_outcome(trial)}
        for (variant, optimizer), record in results.records.items()
        for trial in record["tuning"]["trials"]
    ]
    columns = ["variant", "optimizer", "phase", "seed", "epochs", "settings", "score", "steps"]
    return pd.DataFrame(rows, columns=columns).assign(scale=results.scale_text)


def build_problem_tables(results: ProblemResults) -> list[Table]:
    """Return the nonempty tables of `results`, the ranking first."""
    builders = (
        build_ranking,
        build_gains,
        build_target_table,
        build_final_table,
        build_hyperparameter_table,
    )
    return [table for build in builders if len((table := build(results)).frame)]
