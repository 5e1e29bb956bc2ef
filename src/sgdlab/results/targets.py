"""The step at which each run first reaches a target score, which all variants share."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from sgdlab.results.problem import ProblemResults
from sgdlab.results.statistics import estimate_mean

NOT_REACHED = "not reached"
CROSSING_COLUMNS = [
    *("variant", "optimizer", "seed", "target_metric", "target", "epochs", "steps"),
    "previous_steps",
]


def get_target(results: ProblemResults) -> float | None:
    """Return the entry's `target`, or else the median final score of the runs that learned."""
    if results.metadata.target is not None:
        return results.metadata.target
    scores = [
        run["curve"][-1][results.metadata.score]
        for cell, record in results.records.items()
        for run in compress(
            (run for run in record["runs"] if not run["diverged"]), results.get_learned_flags(*cell)
        )
    ]
    return float(np.median(scores)) if scores else None


def find_crossing(
    curve: list[dict[str, float]], column: str, target: float, sign: int = 1
) -> tuple[float, float, float]:
    """Return (epoch, steps, previous_steps) of the first evaluation at or past `target`.

    `previous_steps` is the step count of the last evaluation of `column` before it, so the
    crossing lies between the two. If no evaluation reaches `target`, the first two are NaN.
    `sign` is −1 if higher is better.
    """
    previous_steps: float = 0
    for row in (row for row in curve if column in row):
        if sign * row[column] <= sign * target:
            return row["epoch"], row["steps"], previous_steps
        previous_steps = row["steps"]
    return np.nan, np.nan, previous_steps


def build_crossing_table(results: ProblemResults, target: float | None) -> pd.DataFrame:
    """Return CROSSING_COLUMNS for each final run. One that diverged has not reached `target`."""
    rows: list[list[Any]] = []
    score = results.metadata.score
    sign = results.metadata.get_sign(score)
    for cell, record in results.records.items():
        for seed, run in enumerate(record["runs"]):
            crossing = np.nan, np.nan, np.nan
            if target is not None and not run["diverged"]:
                crossing = find_crossing(run["curve"], score, target, sign)
            rows.append([*cell, seed, score, target, *crossing])
    return pd.DataFrame(rows, columns=CROSSING_COLUMNS)


def build_steps_to_target_table(results: ProblemResults) -> pd.DataFrame:
    """Return each cell's mean steps to the target, if every seed reached it.

    The interval runs from the lower confidence limit of `previous_steps` to the upper one of
    `steps`. For a single seed it is those two step counts.
    """
    target, rows = get_target(results), []
    crossings = build_crossing_table(results, target)
    for variant, optimizer in results.records:
        runs = crossings[(crossings.variant == variant) & (crossings.optimizer == optimizer)]
        row = [variant, optimizer, target, NOT_REACHED, None, None, None, runs.steps.count()]
        if len(runs) and runs.steps.notna().all():
            earliest = estimate_mean(list(runs.previous_steps))
            latest = estimate_mean(list(runs.steps))
            low = max(0, np.floor(earliest.value - np.nan_to_num(earliest.half_width)))
            high = np.ceil(latest.value + np.nan_to_num(latest.half_width))
            row[3:7] = round(latest.value), low, high, runs.epochs.mean()
        rows.append(row)
    columns = ["variant", "optimizer", "target", "steps", "low", "high", "epochs", "seeds_there"]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(("low", "high"), "Int64"))
