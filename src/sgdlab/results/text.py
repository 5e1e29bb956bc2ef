"""Placeholders for absent values, and the formatting that tables and warnings share."""

from collections.abc import Iterable
from typing import Any

DIVERGED = "diverged"
PRUNED = "dropped"  # replaces the score of a pruned trial
MISSING = "missing"  # replaces a metric that was not finite in a run that did not diverge
MIXED_VERSIONS = "the runs were computed with different library versions"


def join_words(items: Iterable[object], conjunction: str = "and") -> str:
    """Return `items` as "a, b and c", with `conjunction` before the last."""
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def format_hyperparameters(hyperparameters: dict[str, Any] | None) -> str:
    """Return "name value, …" with six significant digits, or DIVERGED if there are none."""
    if not hyperparameters:
        return DIVERGED
    return ", ".join(
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in hyperparameters.items()
    )


def format_column_name(column: str) -> str:
    """Return the prose form of `column`, such as "training loss" for `train_loss`."""
    return column.replace("_", " ").replace("train ", "training ", 1)


def get_trial_outcome(trial: dict[str, Any]) -> Any:
    """Return the score of `trial`, or PRUNED or DIVERGED if it has none."""
    if trial["score"] is None:
        return PRUNED if trial.get("dropped") else DIVERGED
    return trial["score"]


def round_headline(value: float | None, placeholder: str = DIVERGED) -> float | str:
    """Return `value` to six significant digits, or `placeholder` if it is None."""
    return placeholder if value is None else float(f"{value:.6g}")
